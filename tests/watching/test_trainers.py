"""The Trainers of Transformers and Lightning: in watch mode, and unchanged under the runner."""

import importlib
import io
import logging
import math
import pickle
import runpy
from types import SimpleNamespace

import pytest
import torch
from support import EXAMPLES, assert_blames, diagnosis_of, line_at, report_of, write
from torch.utils.checkpoint import checkpoint
from watch_support import assert_same, batches, diagnosis_from, loss_of, network, seed, state_of

import gradpdb

pytestmark = pytest.mark.filterwarnings("ignore")


def hf_trainer(folder, data, **settings):
    transformers = pytest.importorskip("transformers")

    class Penalised(transformers.Trainer):
        def compute_loss(self, model, inputs, num_items_in_batch=None):
            number, weight = int(inputs.pop("number")), inputs.pop("weight")
            outputs = model(**inputs)
            penalty = (outputs.logits.square() * weight).mean().sqrt()  # culprit
            return outputs.loss + penalty / number

    seed()
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    rows = [(number, (x[:, 0] * 9).long(), float(x.min() > 0)) for number, x in data]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        remove_unused_columns=False,
        lr_scheduler_type="constant",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        **{"gradient_accumulation_steps": 2, "max_grad_norm": 0.1, **settings},
    )
    dataset = [{"number": n, "input_ids": ids, "labels": ids, "weight": w} for n, ids, w in rows]
    return Penalised(transformers.GPT2LMHeadModel(config), arguments, train_dataset=dataset)


def hf_state(trainer):
    trainer.train()
    return state_of(trainer.model, trainer.optimizer)


CHECKPOINTING = [
    {},
    *(
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": each}}
        for each in (False, True)
    ),
]


@pytest.mark.parametrize("settings", CHECKPOINTING)
def test_transformers_healthy(tmp_path, settings):
    plain = hf_state(hf_trainer(tmp_path, batches(4), **settings))
    assert_same(hf_state(gradpdb.watch(hf_trainer(tmp_path, batches(4), **settings))), plain)
    with gradpdb.record():
        assert_same(hf_state(hf_trainer(tmp_path, batches(4), **settings)), plain)


@pytest.mark.parametrize("settings", CHECKPOINTING)
def test_transformers_fault(tmp_path, settings):
    trainer = gradpdb.watch(hf_trainer(tmp_path, batches(6, bad=[4]), **settings))
    assert_blames(diagnosis_from(trainer.train), "backward-nonfinite", number=4)
    two_batches = hf_trainer(tmp_path, batches(2), **settings)
    assert_same(state_of(trainer.model, trainer.optimizer)[0], hf_state(two_batches)[0])
    recorded = hf_trainer(tmp_path, batches(6, bad=[4]), **settings)
    assert_blames(diagnosis_of(recorded.train), "backward-nonfinite", number=4)


def test_transformers_skip(tmp_path):
    def trainer(data):
        return hf_trainer(tmp_path, data, gradient_accumulation_steps=1)

    skipping = gradpdb.watch(trainer(batches(4, bad=[2])), on_failure="skip")
    skipped = hf_state(skipping)
    assert_same(skipped, hf_state(trainer([each for each in batches(4) if each[0] != 2])))
    assert math.isfinite(skipping.state.log_history[-1]["train_loss"])


def test_a_trainers_saved_step_is_its_batch(tmp_path):
    trainer = hf_trainer(tmp_path, batches(2, bad=[2]))
    diagnosis_from(gradpdb.watch(trainer, save=tmp_path / "bad").train)
    fresh = hf_trainer(tmp_path, batches(2))
    step = gradpdb.watch(fresh.model)(lambda b: fresh.compute_loss(fresh.model, b).backward())
    assert_blames(diagnosis_from(step.retry, tmp_path / "bad"), "backward-nonfinite", number=2)
    with pytest.raises(TypeError, match="its own optimizers"):
        gradpdb.watch(trainer, "skip")


def test_the_distilgpt2_example(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    example = runpy.run_path(str(EXAMPLES / "trainer_distilgpt2.py"))
    try:
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            hub.hf_hub_download(example["NAME"], name)
    except Exception as error:
        pytest.skip(f"cannot download {example['NAME']}: {error}")
    monkeypatch.setattr("gradpdb.prompt.has_input", lambda: False)
    diagnosis = diagnosis_from(example["main"], tmp_path)
    assert_blames(diagnosis, "forward-nonfinite")
    assert diagnosis.summary.startswith("in step 4, ")


@pytest.fixture
def pl(request, caplog):
    pytest.importorskip(request.param)
    caplog.set_level(logging.ERROR, request.param)
    return importlib.import_module(request.param)


def fit(pl, data, manual=False, watch=None, **settings):
    """Returns a function that trains, and one that gives the state of training."""

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = network(), not manual

        def training_step(self, batch, batch_idx):
            number, x = batch
            loss = loss_of(lambda z: checkpoint(self.net, z, use_reentrant=False), number, x)
            self.log("batches", 1.0, on_epoch=True, on_step=False, reduce_fx="sum", batch_size=1)
            if not manual:
                return loss
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            return None

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, **dict.fromkeys(quiet, False), **settings)
    if watch:
        gradpdb.watch(trainer, on_failure=watch)
    module = Module()

    def state():
        return state_of(module, *trainer.optimizers)

    return lambda: trainer.fit(module, iter(list(data))) or trainer, state


def fitted(*args, **settings):
    train, state = fit(*args, **settings)
    train()
    return state()


LIGHTNING = [
    {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1},
    {"precision": "bf16-mixed"},
    {"manual": True},
]
#: The two packages have the same code under two names, so each setting is tried on one.
PACKAGES = ["pytorch_lightning", "lightning.pytorch", "pytorch_lightning"]
each_setting = pytest.mark.parametrize(
    ("pl", "settings"), list(zip(PACKAGES, LIGHTNING, strict=True)), indirect=["pl"]
)


@each_setting
def test_lightning_healthy(pl, settings):
    plain = fitted(pl, batches(4), **settings)
    assert_same(fitted(pl, batches(4), watch="raise", **settings), plain)
    with gradpdb.record():
        assert_same(fitted(pl, batches(4), **settings), plain)


@each_setting
def test_lightning_fault(pl, settings):
    train, state = fit(pl, batches(6, bad=[3]), watch="raise", **settings)
    assert_blames(diagnosis_from(train), "backward-nonfinite", number=3)
    assert_same(state()[0], fitted(pl, batches(2), **settings)[0])
    train, _ = fit(pl, batches(6, bad=[3]), **settings)
    assert_blames(diagnosis_of(train), "backward-nonfinite", number=3)


@each_setting
def test_lightning_skip(pl, settings):
    train, state = fit(pl, batches(6, bad=[3, 4]), watch="skip", **settings)
    assert train().callback_metrics["batches"] == 6  # replays log nothing
    skipped = state()
    without = [each for each in batches(6) if each[0] not in (3, 4)]
    assert_same(skipped, fitted(pl, without, **settings))


@pytest.mark.parametrize("pl", PACKAGES[:2], indirect=True)
def test_a_watched_lightning_trainer_can_be_sent_to_a_new_process(pl):
    trainer = pickle.loads(pickle.dumps(gradpdb.watch(pl.Trainer(logger=False))))
    assert "advance" in vars(trainer.fit_loop.epoch_loop.manual_optimization)


def test_the_lightning_example(capsys, tmp_path, monkeypatch):
    pytest.importorskip("pytorch_lightning")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "lightning_angles.py"), run_name="__main__")
    out, err = capsys.readouterr()
    assert "finite weights: True" in out
    assert "cosine.acos()" in err and "skipped step 6" in err


UNCHANGED = """
    import sys
    sys.path[:0] = {path!r}
    from test_trainers import *

    for train in both_trainers({folder!r}):
        print("digest", digest(train(batches(24))), flush=True)
        try:
            train(batches(8, bad=[6]))
        except gradpdb.NonFiniteGradientError as error:
            assert_blames(gradpdb.diagnose(error), "backward-nonfinite", number=6)
            print("blamed", "--watch ran lines" in str(gradpdb.diagnose(error).remarks))
            last = error
    raise last
"""


def both_trainers(folder):
    pl = pytest.importorskip("pytorch_lightning")
    yield lambda data: hf_state(hf_trainer(folder, data, gradient_checkpointing=True))
    yield lambda data: fitted(pl, data, **LIGHTNING[0])


def digest(state):
    return [each.tolist() for each in state[0][0].values()]


@pytest.mark.parametrize("options", [(), ("--watch",)])
def test_the_runner_on_an_unchanged_script(tmp_path, options):
    plain = [digest(train(batches(24))) for train in both_trainers(tmp_path)]
    tests = EXAMPLES.parent / "tests"
    source = UNCHANGED.format(path=[str(tests), str(tests / "watching")], folder=str(tmp_path))
    run, report = report_of(write(tmp_path, source), tmp_path, *options)
    assert all(f"digest {each}" in run.stdout for each in plain), run.stderr
    assert run.stdout.count(f"blamed {bool(options)}") == 2, run.stderr
    assert run.returncode == 1 and report, run.stderr
    assert "# culprit" in line_at(SimpleNamespace(**report["culprit"]))
    assert report["culprit"]["locals"]["number"] == "6"


def typing(monkeypatch, *lines):
    monkeypatch.setattr("gradpdb.prompt.has_input", lambda: True)
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{each}\n" for each in lines)))


def test_transformers_retry(tmp_path, monkeypatch):
    typing(monkeypatch, "weight = torch.ones_like(weight)", "retry", "continue")
    trainer = gradpdb.watch(hf_trainer(tmp_path, batches(4, bad=[2])), on_failure="prompt")
    mended = hf_state(trainer)
    plain = hf_trainer(tmp_path, batches(4, bad=[2]))
    plain.train_dataset[1]["weight"] = 1.0
    assert_same(mended, hf_state(plain))


@each_setting
def test_lightning_retry_and_skip(pl, settings, monkeypatch):
    typing(monkeypatch, "x = x.where(x > 0, 0.5)", "retry", "c", "skip", "c", "skip", "c")
    mended = fitted(pl, batches(8, bad=[2, 5, 6]), watch="prompt", **settings)
    data = [(n, x.where(x > 0, 0.5)) for n, x in batches(8, bad=[2]) if n not in (5, 6)]
    assert_same(mended, fitted(pl, data, **settings))
