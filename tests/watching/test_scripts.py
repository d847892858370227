"""`--watch` on unchanged scripts."""

import runpy
import textwrap
from types import SimpleNamespace

import pytest
import torch
from support import EXAMPLES, assert_blames, line_at, python, report_of, write
from watch_support import assert_same

import gradpdb
from gradpdb.runtime import session

SCRIPTS = {
    "module level": """
        for number, x in data:
            shifted = x * (1 + torch.rand(()))
            optimizer.zero_grad()
            loss = ((model(x).abs() + 1) * shifted).sqrt().mean()  # culprit
            loss.backward()
            optimizer.step()
            LOG.append(recording())
    """,
    "in a function": """
        total = 0

        def main():
            global total
            scale = 2.0
            for _ in range(10):
                number, x = next(data)
                x -= 1
                with torch.autocast("cpu"):
                    loss = loss_of(lambda z: model(z) * scale, number, x + 1)
                total += 1
                if loss > 100:
                    continue
                loss.backward()
                if number % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                LOG.append(recording())
                assert total == number and scale == 2.0

        main()
    """,
    "a method for each step": """
        class Job:
            def step(self, number, x):
                optimizer.zero_grad()
                loss_of(model, number, x).backward()
                optimizer.step()
                return recording()

        for batch in data:
            LOG.append(Job().step(*batch))
    """,
    "semicolons": """
        for number, x in data:
            loss = loss_of(model, number, x)
            optimizer.zero_grad(); loss.backward(); optimizer.step()
            LOG.append(recording())
    """,
    "closure": """
        for number, x in data:
            def closure():
                optimizer.zero_grad()
                loss = loss_of(model, number, x)
                loss.backward()
                return loss

            optimizer.step(closure)
            LOG.append(recording())
    """,
    "gan": """
        critic_optimizer = torch.optim.Adam(other.parameters())
        for number, x in data:
            fake = model(x)
            critic_optimizer.zero_grad()
            other(fake.detach()).square().mean().backward()
            critic_optimizer.step()
            optimizer.zero_grad()
            loss_of(lambda z: other(fake), number, x).backward()
            optimizer.step()
            LOG.append(recording())
    """,
    "second order, no module": """
        weight = torch.ones(4, requires_grad=True)
        for number, x in data:
            x.requires_grad_()
            height = (x * x * weight).sum()
            (slope,) = torch.autograd.grad(height, x, create_graph=True)
            loss = slope.sqrt().mean()  # culprit
            (gradient,) = torch.autograd.grad(loss, weight)
            weight.data -= 0.01 * gradient
            LOG.append(recording())
    """,
    "scaled": """
        scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
        for number, x in data:
            optimizer.zero_grad()
            scaler.scale(loss_of(model, number, x)).backward()
            scaler.step(optimizer)
            scaler.update()
            LOG.append(recording())
    """,
}


def diagnosis_from(run, *args, error=gradpdb.NonFiniteGradientError, **kwargs):
    with pytest.raises(error) as caught:
        run(*args, **kwargs)
    return gradpdb.diagnose(caught.value)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_healthy_script_has_the_same_bits_and_stops_being_recorded(run, name):
    plain = run(SCRIPTS[name], watched=False)
    assert_same(run(SCRIPTS[name]), plain)
    assert run.log[0] and not any(run.log[4:])


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("bad", [2, 8])
def test_a_bad_batch_early_or_late(run, name, bad):
    assert_blames(diagnosis_from(run, SCRIPTS[name], [bad]), "backward-nonfinite", number=bad)
    assert len(run.log) == bad - 1


def test_the_stack_is_that_of_the_first_run(run):
    with pytest.raises(gradpdb.NonFiniteGradientError) as caught:
        run(SCRIPTS["a method for each step"], [8])
    stack = session.failure_of(caught.value).culprit.stack
    *_, loop, step, loss = (frame for frame in stack if frame.owner == "user")
    assert (loop.function, step.function, loss.function) == ("<module>", "step", "loss_of")
    assert loop.locals["batch"][0] == step.locals["number"] == 8


def test_a_nan_born_while_the_batch_is_prepared(run):
    source = """
        for number, x in data:
            features = (x - 0.25).log()  # culprit
            print(number)
            model(features).sum().backward()
    """
    assert_blames(diagnosis_from(run, source, [8]), "forward-nonfinite", number=8)


def test_a_late_exception_of_the_frameworks(run):
    source = """
        for number, x in data:
            gate = model(x).sigmoid()
            if number == 8:
                gate += 1  # culprit
            gate.sum().backward()
    """
    assert_blames(diagnosis_from(run, source, error=RuntimeError), "inplace", number=8)


def test_keep_going_leaves_the_program_unchanged(run):
    source = """
        for number, x in data:
            optimizer.zero_grad()
            loss = loss_of(model, number, x)
            LOG.append(number)
            loss.backward()
            for each in model.parameters():
                each.grad.nan_to_num_(0, 0, 0)
            optimizer.step()
            LOG.append(loss.item())
    """
    plain, log, kept = run(source, [5, 10], watched=False), run.log, []
    assert_same(run(source, [5, 10], keep_going=True, on_kept=kept.append), plain)
    assert run.log == log
    (failure,) = kept
    assert_blames(failure.diagnosis, "backward-nonfinite", number=5)


def test_the_check_option_and_overflows_hold(run):
    run(SCRIPTS["a method for each step"], [8], check="none")
    run(SCRIPTS["scaled"].replace("1.0", "64.0"), [8])
    assert len(run.log) == 10 and not run.log[-1]


LATER_PHASE = """
    for number, x in batches(6):
        loss_of(model, number, x).backward()
    for number, x in data:
        loss = loss_of(model, number, x)
        loss.backward()
        LOG.append(recording())
"""


def test_a_new_loop_is_recorded_and_then_learned(run):
    assert_blames(diagnosis_from(run, LATER_PHASE, [2]), "backward-nonfinite", number=2)
    assert_blames(diagnosis_from(run, LATER_PHASE, [9]), "backward-nonfinite", number=9)
    assert run.log[0] and not run.log[-1]


def test_the_first_step_of_a_new_loop_gets_no_guess(run):
    diagnosis = diagnosis_from(run, LATER_PHASE, [1])
    assert diagnosis.culprit is None and "had not seen this backward call" in diagnosis.summary


def test_a_model_that_has_failed_does_not_alarm_the_training_of_the_next(run):
    source = """
        for net, rows in ((model, data), (other, batches(10))):
            optimizer = torch.optim.Adam(net.parameters())
            LOG.append(optimizer)
            try:
                for number, x in rows:
                    optimizer.zero_grad()
                    loss_of(net, number, x).backward()
                    optimizer.step()
            except RuntimeError:
                assert net is model
        assert not recording()
    """
    run(source, [6])


def test_a_closure_that_the_program_keeps_is_not_taken_for_the_next_one(run):
    run("kept = []" + textwrap.dedent(SCRIPTS["closure"]) + "    kept.append(closure)")
    assert run.log[0] and not any(run.log[4:])


def test_a_step_that_cannot_be_run_apart_stays_recorded(run, capsys):
    source = """
        def steps():
            for number, x in data:
                loss = loss_of(model, number, x)
                yield
                loss.backward()

        for _ in steps():
            LOG.append(recording())
    """
    assert_blames(diagnosis_from(run, source, [9]), "backward-nonfinite", number=9)
    assert all(run.log)
    assert capsys.readouterr().err.count("records every step in full") == 1


def test_another_tracer_is_left_in_place(run, capsys):
    source = """
        import sys
        tracer = lambda *_: None
        for number, x in data:
            if number == 6:
                sys.settrace(tracer)
            loss_of(model, number, x).backward()
            LOG.append(recording())
        assert sys.gettrace() is tracer
        sys.settrace(None)
    """
    run(source)
    assert not run.log[4] and run.log[-1]
    assert "is tracing the program" in capsys.readouterr().err


def test_a_forked_worker_is_not_traced(run):
    source = """
        import os, sys
        for number, x in data:
            loss_of(model, number, x).backward()
        assert sys.gettrace() is not None
        if not os.fork():
            os._exit(sys.gettrace() is not None)
        LOG.append(os.wait()[1])
    """
    run(source)
    assert run.log == [0]


def test_the_example_under_the_real_runner(tmp_path, capsys):
    example = EXAMPLES / "watch_unchanged.py"
    commands = ["-c", "p int(exposure.argmin()), step", "-c", "p model[0].weight.isfinite().all()"]
    process, report = report_of(example, tmp_path, "--watch", *commands)
    assert process.returncode == 1
    assert "# culprit" in line_at(SimpleNamespace(**report["culprit"]))
    assert (report["kind"], report["culprit"]["locals"]["step"]) == ("forward-nonfinite", "300")
    assert "(5, 300)" in process.stdout and "tensor(True)" in process.stdout
    runpy.run_path(str(example))
    assert process.stdout.splitlines()[:2] == capsys.readouterr().out.splitlines()[:2]


def test_other_frameworks_are_recorded_as_usual(tmp_path):
    source = """
        import autograd, autograd.numpy as np

        def size(x):
            return np.sqrt(x * x)  # culprit

        for number in range(40, -1, -1):
            autograd.grad(size)(float(number))
    """
    _, report = report_of(write(tmp_path, source), tmp_path, "--watch")
    assert "# culprit" in line_at(SimpleNamespace(**report["culprit"]))


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_ranks_skip_a_batch_together(tmp_path):
    source = """
        import contextlib, io, sys
        sys.path.insert(0, TESTS)
        import torch, torch.distributed as dist, gradpdb
        from watch_support import batches, loss_of, network

        dist.init_process_group("gloo")
        rank = dist.get_rank()

        def train(data, loss_of, on_failure="skip"):
            model = torch.nn.parallel.DistributedDataParallel(network())
            optimizer = torch.optim.Adam(model.parameters())

            @gradpdb.watch(model, optimizer, on_failure)
            def step(number, x):
                optimizer.zero_grad()
                loss_of(model, number, x * (1 + rank)).backward()
                optimizer.step()

            for batch in data:
                step(*batch)
            return torch.cat([each.flatten() for each in model.parameters()])

        def only_the_loss_is_bad(model, number, x):
            return model(x).square().mean() + x.log().sum()

        for loss in (loss_of, only_the_loss_is_bad):
            skipped = train(batches(5, [3] if rank else []), loss)
            assert torch.equal(skipped, train([b for b in batches(5) if b[0] != 3], loss))
        gradpdb.prompt.has_input = lambda: True
        sys.stdin = io.StringIO("retry\\nskip\\nq\\n")
        with contextlib.suppress(gradpdb.NonFiniteGradientError):
            train(batches(2, [2] if rank else []), lambda *given: loss_of(*given), "prompt")
        dist.destroy_process_group()
    """
    script = write(tmp_path, source.replace("TESTS", repr(str(EXAMPLES.parent / "tests"))))
    launch = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--local-addr", "127.0.0.1")
    process = python(*launch, "--standalone", script)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("skipped step 3") == 4
    assert process.stderr.count("# culprit") == 2
    for command in ("retry", "skip"):
        assert f"cannot {command}: this job has several ranks" in process.stdout
