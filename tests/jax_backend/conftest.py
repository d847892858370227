import gc

import pytest

jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def no_progress_however_slow_the_machine(monkeypatch):
    monkeypatch.setattr("gradpdb.backends.jax.progress.FIRST_AFTER", 3600)


@pytest.fixture(autouse=True)
def old_objects_out_of_the_collectors_sight():
    """Tracing sets off many collections, and the check for leaks searches the whole heap."""
    gc.freeze()


@pytest.fixture(autouse=True)
def no_tracer_leaks():
    with jax.checking_leaks():
        yield
