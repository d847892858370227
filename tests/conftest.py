import os

import pytest

# A fault inside gradpdb is contained for users and raised under test.
os.environ.setdefault("GRADPDB_STRICT", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# xdist passes these on to its workers, where they would override each test terminal's own size.
for name in ("COLUMNS", "LINES"):
    os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def recording_is_left_off():
    from gradpdb import session

    yield
    left_open = list(session._scopes)
    for scope in reversed(left_open):
        scope.close()
    assert not left_open, "the test left recording on"
