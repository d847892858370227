import gc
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


@pytest.fixture(autouse=True, scope="module")
def collections_stay_short():
    """A worker ends up with every library imported, and each collection would walk them all."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def recording_is_left_off():
    from gradpdb.runtime import session

    yield
    left_open = list(session._scopes)
    for scope in reversed(left_open):
        scope.close()
    assert not left_open, "the test left recording on"


def _fail_for_skip(report):
    """In CI, only the hardware or the system is a reason to skip; anything else is bad set-up."""
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and os.environ.get("GRADPDB_NO_SKIPS") and "this machine" not in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", f"not set up: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_for_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_for_skip((yield))


@pytest.fixture
def validating_distributions(monkeypatch):
    """As in a new process: compiling anything switches this off for good."""
    monkeypatch.setattr("torch.distributions.Distribution._validate_args", True)
