"""The examples fail where they say they do, and a real model trains unchanged."""

import gc
import runpy

import pytest
import torch
from support import EXAMPLES, line_at, report_of

import gradpdb


@pytest.mark.parametrize(
    ("name", "kind", "text", "variables"),
    [
        ("recurrent_sqrt", "backward-nonfinite", ".sqrt()", {"d": "float32[8, 32]"}),
        ("nested_grad", "backward-nonfinite", "z = a / b", {"y": "float32[]"}),
        ("custom_function", "backward-error", "Quantize.apply", {"bits": "2"}),
        ("gpt2_penalty", "backward-nonfinite", ".sqrt()", {"layer": "2"}),
    ],
)
def test_under_the_runner(name, kind, text, variables, tmp_path):
    run, report = report_of(EXAMPLES / f"{name}.py", tmp_path)
    culprit = report["culprit"]
    assert (run.returncode, report["kind"]) == (1, kind), run.stderr
    assert text in (EXAMPLES / f"{name}.py").read_text().splitlines()[culprit["line"] - 1]
    assert culprit["locals"].items() >= variables.items()


@pytest.fixture(scope="module")
def train():
    return runpy.run_path(str(EXAMPLES / "gpt2_penalty.py"))["train"]


def bytes_in_tensors():
    gc.collect()
    objects = gc.get_objects()
    storages = [each.untyped_storage() for each in objects if type(each) is torch.Tensor]
    storages += [each for each in objects if type(each) is torch.UntypedStorage]
    return sum({id(each): each.nbytes() for each in storages}.values())


def test_ten_steps_of_gpt2_keep_their_bits_and_do_not_grow(train):
    plain = list(train([1e-6] * 4))
    recorded, sizes = [], []
    with gradpdb.record():
        for step, result in enumerate(train([1e-6] * 4)):
            recorded.append(result)
            sizes += [bytes_in_tensors()] if step in (5, 9) else []
    assert [loss for _, loss in recorded] == [loss for _, loss in plain]
    assert all(map(torch.equal, recorded[-1][0].parameters(), plain[-1][0].parameters()))
    assert sizes[1] <= sizes[0]


def test_a_fault_inside_transformers_names_the_module_and_the_users_line(train):
    model, _ = next(train([1e-6] * 4))
    with pytest.raises(gradpdb.NonFiniteGradientError) as caught, gradpdb.record():
        model.transformer.h[1].mlp.c_proj.weight.data.fill_(3e38)
        model(torch.arange(8)[None]).logits.sum().backward()
    found = gradpdb.diagnose(caught.value)
    assert found.culprit.module.startswith("model.transformer.h.")
    assert "transformers" in found.culprit.file
    assert line_at(found.culprit).strip()
    assert "your own code is tests/pytorch/test_examples.py" in found.summary
