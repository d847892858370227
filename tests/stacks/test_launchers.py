"""The runner follows the processes that the program starts to train."""

import json
import sys

import pexpect
import pytest
from support import python, write

SPAWNING = """
    import torch, torch.multiprocessing as mp
    def work(rank, bad):
        w = torch.full((2,), float(rank not in bad), requires_grad=True)
        w.sqrt().sum().backward()
        print("done", rank)
    if __name__ == "__main__":
        mp.{start}
"""


def reports_in(folder):
    return {path.name: json.loads(path.read_text()) for path in folder.glob("r*.json")}


def run_in(folder, *words):
    return python(
        "-m", "gradpdb", "--report", "r.json", *words, cwd=folder, env={"GLOO_SOCKET_IFNAME": "lo"}
    )


@pytest.mark.parametrize(
    "start", ["spawn(work, ([1],), 2)", "start_processes(work, ([1],), 2, start_method='fork')"]
)
def test_a_spawned_process_reports_for_itself(start, tmp_path):
    run = run_in(tmp_path, write(tmp_path, SPAWNING.format(start=start)))
    (report,) = reports_in(tmp_path).items()
    assert (run.returncode, report[0], report[1]["culprit"]["line"]) == (1, "r.rank1.json", 4)
    assert "ProcessRaisedException" in run.stderr


def test_spawned_processes_open_one_prompt_between_them(tmp_path):
    script = write(tmp_path, SPAWNING.format(start="spawn(work, ([1],), 2)"))
    child = pexpect.spawn(
        sys.executable, ["-m", "gradpdb", str(script)], encoding="utf-8", timeout=120
    )
    child.expect_exact("(gradpdb)")
    child.sendline("p 1000 + rank")
    child.expect_exact("1001")
    child.sendline("quit")
    child.expect_exact("ProcessRaisedException")
    assert child.expect_exact([pexpect.EOF, "(gradpdb)"]) == 0


def test_the_rank_that_lightning_starts_has_the_cause(tmp_path):
    source = """
        import lightning, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.w = torch.nn.Parameter(torch.ones(1))
            def training_step(self, batch, index):
                return (self.w * (index != 2 or self.global_rank == 0)).sqrt().sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, **quiet)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8)))
    """
    run = run_in(tmp_path, write(tmp_path, source))
    reports = reports_in(tmp_path)
    assert reports["r.rank1.json"]["culprit"]["line"] == 7, run.stderr
    assert "born on rank 1" in reports["r.rank0.json"]["summary"]


def test_the_process_that_accelerate_launches(tmp_path):
    script = write(tmp_path, "import torch\ntorch.zeros(1, requires_grad=True).sqrt().backward()")
    run = run_in(tmp_path, "-m", "accelerate.commands.launch", "--cpu", script)
    assert reports_in(tmp_path)["r.json"]["culprit"]["line"] == 2, run.stderr


def test_a_rank_that_cannot_be_followed_is_named_and_a_helper_is_left_alone(tmp_path):
    source = """
        import os, subprocess, sys
        subprocess.run([sys.executable, "-c", "pass"], check=True)
        subprocess.run(["true"], env={**os.environ, "LOCAL_RANK": "1"}, check=True)
    """
    run = run_in(tmp_path, write(tmp_path, source))
    assert run.stderr == "gradpdb: cannot follow the process true, so it runs unrecorded.\n"
