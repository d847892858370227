"""Saving a bad step, and trying a fix on it."""

import dataclasses
import json
import os
from collections import UserDict
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_blames
from torch import nn
from watch_support import assert_same, batches, diagnosis_from, loss_of, network, seed

import gradpdb


def job(loss_of=loss_of, model=None, scale=None, **settings):
    model = model or network()
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=scale is not None)

    @gradpdb.watch(model, optimizer, **settings)
    def step(number, x, extra=None):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, number, x)).backward()
        scaler.step(optimizer)
        scaler.update()
        return extra

    return step


def fixed(model, number, x):
    return model(x).square().mean()


def save_a_step(path, scale=None, **extra):
    step = job(save=path, scale=scale)
    *good, bad = batches(3, bad=[3])
    for batch in good:
        step(*batch)
    return diagnosis_from(step, *bad, **extra)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bad.safetensors"


def test_a_new_model_fails_the_same_way_and_a_fix_passes(path):
    first = save_a_step(path, extra="kept")
    assert str(path) in " ".join(first.remarks)
    step = job()
    seed(99)
    again = diagnosis_from(step.retry, path)
    assert_blames(again, "backward-nonfinite", number=3)
    assert (again.summary, again.culprit) == (first.summary, first.culprit)
    assert job(fixed).retry(path) == "kept"


def test_the_weights_are_those_from_before_the_step(path):
    model, seen = network(), []
    step = job(model=model, save=path)
    (_, good), (_, bad) = batches(2, bad=[2])
    step(1, good)
    model[2].eval()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    diagnosis_from(step, 2, bad)

    def looking(model, number, x):
        assert_same(dict(model.state_dict()), before)
        seen.append([each.training for each in model])
        return fixed(model, number, x)

    job(looking).retry(path)
    assert seen == [[True, True, False, True, True]]


def test_a_fresh_scaler_does_not_pass_the_failure_off_as_an_overflow(path):
    save_a_step(path, scale=1.0)
    assert_blames(diagnosis_from(job(scale=65536.0).retry, path), "backward-nonfinite")


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


def test_arguments_keep_their_shape(path):
    ids = torch.arange(6).reshape(2, 3).t()
    words = UserDict(ids=ids)
    extra = {1: [Pair(np.eye(2), np.float32(2)), Box((None, "é", float("inf")))], "words": words}
    save_a_step(path, extra=extra)
    back = job(fixed).retry(path)
    pair, box = back[1]
    assert type(pair) is Pair and (pair.left == np.eye(2)).all() and pair.right == np.float32(2)
    assert box == extra[1][1]
    assert torch.equal(back["words"].to("cpu").ids, ids)


def test_an_argument_that_cannot_be_saved_is_asked_for(path):
    save_a_step(path, extra=object())
    with pytest.raises(TypeError, match=r"retry\(path, extra=\.\.\.\)"):
        job(fixed).retry(path)
    assert job(fixed).retry(path, extra=7) == 7


def test_each_skipped_step_can_have_its_own_file(tmp_path):
    step = job(save=tmp_path / "step{step}.safetensors", on_failure="skip")
    for batch in batches(4, bad=[2, 4]):
        step(*batch)
    assert sorted(os.listdir(tmp_path)) == ["step2.safetensors", "step4.safetensors"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this machine has no /dev/full")
def test_a_full_disk_does_not_cost_the_diagnosis():
    diagnosis = save_a_step("/dev/full")
    assert_blames(diagnosis, "backward-nonfinite")
    assert "No space left" in " ".join(diagnosis.remarks)


def test_files_that_do_not_fit(path, tmp_path):
    save_a_step(path)
    with pytest.raises(ValueError, match=r"0.weight has the shape \[8, 4\]"):
        job(model=nn.Sequential(nn.Linear(4, 4))).retry(path)
    with pytest.raises(ValueError, match="which this model lacks"):
        job(model=nn.Linear(4, 4)).retry(path)
    with pytest.raises(TypeError, match="do not fit this step"):
        gradpdb.watch(network())(lambda: None).retry(path)
    with pytest.raises(FileNotFoundError):
        job().retry(tmp_path / "absent")
    newer = safetensors.torch.save({}, {"gradpdb.step": json.dumps({"format": 3})})
    foreign = safetensors.torch.save({"w": torch.ones(1)})
    for content, message in [
        (path.read_bytes()[:-9], "damaged"),
        (b"", "damaged"),
        (foreign, "no step"),
        (newer, "format 3"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            job().retry(path)


def test_a_large_array_stays_out_of_the_header(path):
    images = np.arange(2**18, dtype=">f4").reshape(4, -1).T
    save_a_step(path, extra=images)
    assert int.from_bytes(path.read_bytes()[:8], "little") < 2**16
    back = job(fixed).retry(path)
    assert back.dtype == images.dtype and (back == images).all()
