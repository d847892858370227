"""What a release wrote must still be read. Commit d200998 wrote the files in this folder.

The kept dump is in `tests/dumps`.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_blames, report_of, write

import gradpdb

HERE = Path(__file__).parent
REPORTED_PROGRAM = """
    import torch

    w = torch.ones(2, requires_grad=True)
    for t in range(4):
        (w * (3 - t)).sqrt().sum().backward()
"""
#: Their wording is no part of the format, and nor are the time and the folder.
FREE_TEXT = {"summary", "what", "hint", "remarks", "created", "file"}


def assert_keeps(old, new, key=""):
    if key in FREE_TEXT:
        assert type(new) is type(old), key
    elif isinstance(old, dict):
        for name, value in old.items():
            assert_keeps(value, new[name], name)
    elif isinstance(old, list):
        for pair in zip(old, new, strict=True):
            assert_keeps(*pair, key)
    else:
        assert new == old, key


def test_a_report_has_every_key_and_value_of_format_1(tmp_path):
    _, report = report_of(write(tmp_path, REPORTED_PROGRAM), tmp_path)
    assert_keeps(json.loads((HERE / "report1.json").read_text()), report)


def watched_step(epsilon, **settings):
    model = torch.nn.Linear(2, 1, bias=False)

    @gradpdb.watch(model, **settings)
    def step(batch, scales, label):
        noise = torch.rand(())
        scaled = model(batch["x"]) * torch.from_numpy(scales)
        (scaled.square() + epsilon).sqrt().sum().backward()  # culprit
        return model.weight.tolist(), batch["x"].tolist(), scales.tolist(), label, noise.item()

    return model, step


def test_a_saved_step_of_format_1_fails_again_and_passes_with_a_fix():
    with pytest.raises(gradpdb.NonFiniteGradientError) as caught:
        watched_step(0.0)[1].retry(HERE / "step1.safetensors")
    assert_blames(gradpdb.diagnose(caught.value), "backward-nonfinite", label="seven")
    noise = torch.rand((), generator=torch.Generator().manual_seed(7)).item()
    returned = watched_step(1e-6)[1].retry(HERE / "step1.safetensors")
    assert returned == (
        [[2, -1]],
        [[1, 2], [3, 4]],
        np.float32([[1], [2]]).tolist(),
        "seven",
        noise,
    )
