import pytest

np = pytest.importorskip("numpy")


@pytest.fixture(autouse=True)
def numpy_is_quiet():
    with np.errstate(all="ignore"):
        yield
