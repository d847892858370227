import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from gradpdb.model import Failure, Frame, Site, Stop
from gradpdb.report import dump


@pytest.fixture
def path(tmp_path):
    return tmp_path / "failure.dump"


@pytest.fixture
def reopen(path):
    """Save a failure whose culprit has these locals, and give the locals of the dump."""

    def reopen(**variables):
        site = Site((Frame("model.py", 1, "step", source=["y = f(x)\n"], locals=variables),))
        trail = [Stop("f", "f failed", site)]
        failure = Failure.build("torch", "filter", "it failed", culprit=site, trail=trail)
        dump.save(failure, path)
        return dump.load(path).culprit.stack[-1].locals

    return reopen


@pytest.fixture
def rewrite(path):
    """Copy a dump to `path`, with a change to its document or its tensors."""

    def rewrite(original, change):
        with safetensors.safe_open(original, "numpy") as file:
            document = json.loads(file.metadata()["gradpdb"])
            tensors = {name: np.array(file.get_tensor(name)) for name in list(file.keys())}
        change(document, tensors)
        text = json.dumps(document, separators=(",", ":"))
        path.write_bytes(safetensors.numpy.save(tensors, metadata={"gradpdb": text}))
        return path

    return rewrite
