import pytest

jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def no_tracer_leaks():
    with jax.checking_leaks():
        yield
