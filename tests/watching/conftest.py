import builtins
import importlib
import queue
import runpy
import sys
import textwrap
from contextlib import ExitStack

import pytest
import torch
from support import write
from watch_support import state_of

from gradpdb.backends.torch.compat import autodiff
from gradpdb.backends.torch.watch import script as watching
from gradpdb.cli.watching import watch
from gradpdb.runtime import faults, reloading
from gradpdb.runtime.options import Options

START = """
import torch
from torch import nn
from gradpdb.runtime.session import recording
from watch_support import batches, loss_of, network

model, other = network(), network()
optimizer = torch.optim.Adam(model.parameters())
data = batches(10, BAD)
"""


@pytest.fixture(autouse=True)
def nothing_is_left_patched():
    def patchable():
        scaler = torch.amp.GradScaler
        return (
            getattr(*autodiff.RUN_BACKWARD),
            scaler.scale,
            scaler.step,
            scaler.update,
            builtins.next,
            queue.Queue.get,
            torch.utils.data.dataloader._BaseDataLoaderIter.__next__,
            {**sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks},
        )

    before = patchable()
    yield
    assert patchable() == before


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "RECORDED_CALLS", 3)
    monkeypatch.setattr(faults, "_said", set())
    for name in ("jax", "autograd"):  # other tests may have loaded them
        monkeypatch.delitem(
            sys.modules,
            importlib.import_module(f"gradpdb.backends.{name}").MARKER_MODULE,
            raising=False,
        )
    monkeypatch.setattr(reloading, "_loaded", {})
    monkeypatch.setattr(reloading, "_reloaded", {})
    tracer = sys.gettrace()
    sys.settrace(None)

    def run(source, bad=(), watched=True, stop=None, **options):
        path = write(tmp_path, START + textwrap.dedent(source))
        run.log = []

        def edit(old, new):
            assert old in path.read_text()
            path.write_text(path.read_text().replace(old, new))

        with ExitStack() as undo:
            if watched:
                watch(undo, Options(**options), stop)
            variables = runpy.run_path(str(path), {"BAD": bad, "LOG": run.log, "EDIT": edit})
        assert sys.gettrace() is None
        return state_of(*(variables[name] for name in ("model", "other", "optimizer")))

    yield run
    sys.settrace(tracer)
