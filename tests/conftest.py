import os
import signal
import threading

import pytest

# A fault inside gradpdb is contained for users and raised under test.
os.environ.setdefault("GRADPDB_STRICT", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# xdist passes these on to its workers, where they would override each test terminal's own size.
for name in ("COLUMNS", "LINES"):
    os.environ.pop(name, None)
# A shell's background job ignores Ctrl-C, and so would every process that the tests start.
in_main_thread = threading.current_thread() is threading.main_thread()
if in_main_thread and signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def recording_is_left_off():
    from gradpdb.runtime import session

    yield
    left_open = list(session._scopes)
    for scope in reversed(left_open):
        scope.close()
    assert not left_open, "the test left recording on"
