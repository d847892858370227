"""DDP and FSDP2 on two real gloo ranks, which talk over the loopback interface."""

import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pexpect
import pytest
from support import EXAMPLES, python, write

from gradpdb.report import dump
from gradpdb.runtime import ranks

SCENARIOS = Path(__file__).with_name("rank_scenarios.py")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
PROMPT = "(gradpdb) "

TRAINING = """
    import contextlib, sys
    import torch
    import torch.distributed as dist
    import gradpdb

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    class Fragile(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            raise ValueError("not today")

    def train(fault):
        for step in range(5):
            h = model(torch.ones(2))
            if rank == 1 and step >= 2 and fault == "raise":
                h = Fragile.apply(h)  # raise
            if rank == 1 and step >= 2 and fault == "nan":
                h = (h * 0).sqrt()  # nan
            optimizer.zero_grad()
            h.sum().backward()
            optimizer.step()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*args):
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [
        str(each) for each in ("-m", "torch.distributed.run", "--nproc-per-node", 2, *place, *args)
    ]


def on_a_terminal(folder, *args):
    env = {**os.environ, **LOOPBACK, "NO_COLOR": "1", "TERM": "dumb"}
    return pexpect.spawn(
        sys.executable,
        torchrun(*args),
        cwd=folder,
        env=env,
        encoding="utf-8",
        timeout=200,
        dimensions=(50, 250),
    )


def script_of(folder, ending):
    return write(folder, TRAINING + ending)


def reports_in(folder):
    assert not (folder / "report.json").exists()
    return [json.loads((folder / f"report.rank{rank}.json").read_text()) for rank in (0, 1)]


def assert_born(report, rank, marker, step=2):
    culprit = report["culprit"]
    line = Path(culprit["file"]).read_text().splitlines()[culprit["line"] - 1]
    assert line.endswith(f"# {marker}"), report
    assert report["summary"].startswith(f"on rank {rank}, ")
    assert culprit["locals"].get("step", str(step)) == str(step)


def assert_names(report, rank):
    assert report["culprit"] is None, report
    assert f"rank {rank}" in report["summary"] and f"rank {1 - rank}" not in report["summary"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run = python(*torchrun(SCENARIOS, folder), env=LOOPBACK)
    assert run.returncode == 0, run.stderr
    both = [json.loads((folder / f"results{rank}.json").read_text()) for rank in (0, 1)]
    return {name: [each[name] for each in both] for name in both[0]}


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_healthy_run_has_the_same_bits_and_no_more_traffic(results, wrapper):
    assert results[f"{wrapper} healthy"] == [{"same": True, "added": 0, "store": False}] * 2


@pytest.mark.parametrize(
    ("scenario", "rank", "marker", "kind"),
    [
        ("ddp forward", 1, "forward", "forward"),
        ("ddp backward", 0, "backward", "backward"),
        ("ddp compiled", 1, "backward", "backward"),
        ("ddp scaler", 1, "backward", "backward"),
        ("no_sync", 1, "backward", "backward"),
        ("gather forward", 1, "loss", "forward"),
        ("gather backward", 1, "gathered", "backward"),
        ("fsdp forward", 1, "forward", "forward"),
        ("fsdp backward", 1, "backward", "backward"),
        ("fsdp other shard", 0, "corner", "backward"),
    ],
)
def test_one_rank_has_the_cause_and_the_other_names_it(results, scenario, rank, marker, kind):
    born, other = results[scenario][rank], results[scenario][1 - rank]
    assert_born(born, rank, marker)
    assert born["kind"] == f"{kind}-nonfinite"
    assert born["culprit"]["locals"].get("fault", repr(marker)) == repr(marker)
    assert_names(other, rank)


def test_faults_on_both_ranks_are_both_told(results):
    assert_born(results["ddp both"][0], 0, "other")
    assert_born(results["ddp both"][1], 1, "backward")


@pytest.mark.parametrize(
    ("scenario", "marker"), [("ddp loss", "loss"), ("fsdp own shard", "corner")]
)
def test_a_rank_that_the_nan_does_not_reach_raises_nothing(results, scenario, marker):
    assert results[scenario][0] is None
    assert_born(results[scenario][1], 1, marker)


def test_an_overflow_that_the_scaler_skips_is_healthy(results):
    assert results["ddp overflow"] == [None, None]


def test_sharded_parameters_have_their_names(results):
    for report in results["fsdp other shard"]:
        assert report["trail"][-1]["what"] == "the NaN reached model.last.bias.grad"


def test_one_prompt_opens_after_every_rank_has_written_its_files(tmp_path):
    options = ["--report", "report.json", "--dump", "failure.dump"]
    with on_a_terminal(tmp_path, "-m", "gradpdb", *options, EXAMPLES / "ddp_sqrt.py") as job:
        job.expect_exact(PROMPT)
        shown = job.before
        other, born = reports_in(tmp_path)
        dumps = [dump.load(tmp_path / f"failure.rank{rank}.dump") for rank in (0, 1)]
        for command, answer in [("p d[5].tolist()", "[0.0, 0.0]"), ("up", "main()")] + [
            (f"p rank * 1000 + step + {n}", str(1003 + n)) for n in range(4)
        ]:
            job.sendline(command)
            job.expect_exact(PROMPT)
            assert answer in job.before
        job.sendline("q")
        job.expect(pexpect.EOF)
        assert PROMPT not in job.before
    assert job.exitstatus == 1
    assert_born(born, 1, "culprit")
    assert_names(other, 1)
    assert [each.diagnosis.summary for each in dumps] == [other["summary"], born["summary"]]
    # Each rank's text is in one piece.
    for rank, report in enumerate((other, born)):
        text = shown.partition(f"gradpdb: {report['summary']}")[2]
        text = text.partition(f"gradpdb: wrote the report to report.rank{rank}.json")[0]
        assert text and "gradpdb: " not in text and "Traceback" not in text


def test_a_rank_that_is_blocked_in_a_collective_still_reports_and_waits(tmp_path):
    script = script_of(tmp_path, "    train('raise')")
    with on_a_terminal(tmp_path, "-m", "gradpdb", "--report", "report.json", script) as job:
        job.expect_exact(PROMPT)
        assert job.before.count("Traceback") == 1
        other, born = reports_in(tmp_path)
        job.sendline("p rank + 41")
        job.expect_exact("42")
        job.sendline("q")
        job.expect(pexpect.EOF)
        assert PROMPT not in job.before.partition("q\r\n")[2] and "gloo" not in job.before
    assert_born(born, 1, "raise")
    assert_names(other, 1)
    assert other["kind"] == born["kind"] == "backward-error"


def test_keep_going_lets_every_rank_finish(tmp_path):
    ending = """
    train("nan")
    if rank == 0:  # the other rank's exit status must not cut this short
        torch.save(model.state_dict(), "last.pt")
        dist.destroy_process_group()
        import time
        time.sleep(2)
        print("finished")
    """
    options = ["--keep-going", "--report", "report.json"]
    command = torchrun("-m", "gradpdb", *options, script_of(tmp_path, ending))
    run = python(*command, env=LOOPBACK, cwd=tmp_path)
    assert (run.returncode, run.stdout) == (1, "finished\n"), run.stderr
    other, born = reports_in(tmp_path)
    assert_born(born, 1, "nan")
    assert_names(other, 1)
    assert run.stderr.count("gradpdb: on rank 0") == 0
    assert run.stderr.count("was born on rank 1") == 1


def test_ranks_that_another_launcher_started(tmp_path):
    script = script_of(tmp_path, "    train('nan')")
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def start(rank):
        command = ["-m", "gradpdb", "--report", "report.json", "-c", "p rank + 41", script]
        return python(*command, env={**LOOPBACK, **job, "RANK": rank}, cwd=tmp_path)

    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(start, "01"))
    assert [run.returncode for run in runs] == [1, 1]
    assert runs[0].stdout == "" and runs[1].stdout.endswith("\n42\n")
    assert not any("cannot reach" in run.stderr for run in runs)
    other, born = reports_in(tmp_path)
    assert_born(born, 1, "nan")
    assert_names(other, 1)


def test_debug_in_the_script_and_then_an_ordinary_error(tmp_path):
    ending = """
    with contextlib.suppress(gradpdb.NonFiniteGradientError), gradpdb.debug():
        train("nan")
    dist.barrier()
    sys.stdout.write(f"rank {rank} goes on\\n")
    dist.barrier()
    raise KeyError(rank)
    """
    with on_a_terminal(tmp_path, "-m", "gradpdb", script_of(tmp_path, ending)) as job:
        job.expect_exact(PROMPT)
        assert "was born on rank 1" in job.before and "goes on" not in job.before
        job.sendline("p rank * 100 + step")
        job.expect_exact("102")
        job.expect_exact(PROMPT)
        job.sendline("c")
        job.expect_exact(PROMPT)
        assert job.before.count("goes on") == 2 and "KeyError" in job.before
        job.sendline("q")
        job.expect(pexpect.EOF)
        assert PROMPT not in job.before


@pytest.mark.parametrize(
    ("size", "name", "own"),
    [
        ("4", "out/report.json", "out/report.rank3.json"),
        ("4", "crash", "crash.rank3"),
        ("1", "r.json", "r.json"),
    ],
)
def test_each_rank_has_its_own_file(monkeypatch, size, name, own):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", size)
    assert ranks.own_file(name) == own
    assert ranks.own_file(os.devnull) == os.devnull
