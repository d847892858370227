"""Each folder under `backends/` gives all that the protocol states, and is found by being there."""

import importlib
import inspect
import pkgutil

import pytest

import gradpdb.backends
from gradpdb.model import Backend
from gradpdb.runtime import backends

FRAMEWORKS = [each.name for each in pkgutil.iter_modules(gradpdb.backends.__path__)]
MEMBERS = {name: value for name, value in vars(Backend).items() if not name.startswith("_")}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_backend_has_every_member_of_the_protocol(framework):
    importlib.import_module(framework)
    assert framework in backends.imported()
    backend = backends.load(framework)
    assert [name for name in MEMBERS if not hasattr(backend, name)] == []
    for name, stated in MEMBERS.items():
        if inspect.isfunction(stated):
            wanted = list(inspect.signature(stated).parameters)[1:]
            assert list(inspect.signature(getattr(backend, name)).parameters) == wanted, name
