"""`--check all` in real libraries: silent where they are healthy, and right where they are not."""

import pytest
import torch
from support import assert_blames, diagnosis_of, python, write
from torch import nn

import gradpdb


def language_model(adapted):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8, "vocab_size": 50}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).train()
    if adapted:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=2, target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True)
        model = get_peft_model(model, config)
    return model


def trained(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(25):
        tokens = torch.randint(50, (2, 8))
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [*model.parameters(), torch.rand(1)]


@pytest.mark.parametrize("adapted", [False, True], ids=["gpt2", "lora"])
def test_healthy_training_is_silent_and_has_the_same_bits(adapted, capsys):
    plain = trained(language_model(adapted))
    with gradpdb.record(check="all"):
        checked = trained(language_model(adapted))
    assert all(torch.equal(a, b) for a, b in zip(plain, checked, strict=True))
    assert "gradpdb" not in capsys.readouterr().err


def test_t5_may_cast_the_log_of_zero_and_a_program_may_not():
    from transformers import T5Config, T5EncoderModel

    sizes = {"vocab_size": 50, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = T5EncoderModel(T5Config(**sizes))

    def program():
        hidden = model(torch.randint(50, (2, 8))).last_hidden_state
        return (hidden * 0).log().long()  # culprit

    assert_blames(diagnosis_of(program, check="all"), "forward-nonfinite")


def test_embeddings_that_are_replaced_after_the_optimizer_was_built():
    def program():
        model = language_model(False)
        optimizer = torch.optim.AdamW(model.parameters())
        model.transformer.wpe = nn.Embedding(8, 16)  # culprit
        for _ in range(2):
            tokens = torch.randint(50, (2, 8))
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()

    found = diagnosis_of(program, check="all")
    assert_blames(found, "no-gradient")
    assert found.parameters == ["model.transformer.wpe.weight"]


def test_ddps_complaint_gets_names_and_a_line_by_default(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.cut, self.head, self.spare = (nn.Linear(2, 2) for _ in range(3))

        def forward(self, x):
            return self.head(self.cut(x).detach())  # culprit

    def program():
        model = nn.parallel.DistributedDataParallel(Net())
        for _ in range(2):
            model(torch.ones(2)).sum().backward()

    store = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    try:
        found = diagnosis_of(program)
    finally:
        torch.distributed.destroy_process_group()
    assert_blames(found, "no-gradient")
    assert found.parameters == ["cut.weight", "cut.bias", "spare.weight", "spare.bias"]


SHORT_RUN = """
    import torch

    def test_one_step(cut=True):
        weight, bias = (torch.ones(1, requires_grad=True) for _ in range(2))
        optimizer = torch.optim.SGD([weight, bias], lr=0.1)
        (bias + (weight.detach() if cut else weight)).backward()
        optimizer.step()

    def test_healthy():
        test_one_step(cut=False)

    if __name__ == "__main__":
        test_one_step()
        raise SystemExit(0)
"""


def test_a_short_run_fails_at_the_end_of_the_script_or_the_test(tmp_path):
    write(tmp_path, SHORT_RUN, "test_it.py")
    run = python("-m", "gradpdb", "--check", "all", "test_it.py", cwd=tmp_path)
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert "weight had no gradient at SGD's only update" in run.stderr
    run = python("-m", "pytest", "--gradpdb-check", "no-gradient", cwd=tmp_path)
    assert "1 failed, 1 passed" in run.stdout
    assert "test_it.py:6 in test_one_step" in run.stdout.partition("- gradpdb -")[2]


def test_pytest_refuses_an_unknown_check(tmp_path):
    run = python("-m", "pytest", "--gradpdb-check", "spikes", cwd=tmp_path)
    assert run.returncode == 4 and "not 'spikes'" in run.stderr
