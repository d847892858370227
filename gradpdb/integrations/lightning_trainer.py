"""Watch mode for the `Trainer` of `lightning.pytorch` and of `pytorch_lightning`.

No callback can run a step again, so this stands around the loops' own units of work. Every name
of Lightning's that is not public is in this module.
"""

import operator
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..backends.torch.watch import TrainingStep, Watcher
from ..runtime.faults import say_once
from ..runtime.patching import patch


def attach(trainer: Any, watcher: Watcher) -> None:
    try:
        loop = operator.attrgetter("fit_loop.epoch_loop")(trainer)
        automatic, manual = loop.automatic_optimization, loop.manual_optimization
        make_closure, advance = type(automatic)._make_closure, type(manual).advance
        progress = manual.optim_step_progress
    except AttributeError as error:
        say_once(f"this Lightning cannot be watched, so training goes on unwatched: {error}")
        return
    # Objects, not closures: Lightning pickles the trainer to spawn its ranks.
    automatic._make_closure = partial(_watched_closure, watcher, make_closure, automatic)
    manual.advance = partial(_watched_advance, watcher, advance, manual, progress)


def _step(loop: Any, function: Any, batch: Any, state: list[Any]) -> TrainingStep:
    trainer = loop.trainer
    # The strategy's model is the LightningModule, or its wrapper for several ranks.
    step = TrainingStep(function, (batch,), {}, [trainer.strategy.model], trainer.optimizers)
    step.state, step.machinery = state, (trainer, loop)
    step.around_replay = partial(_silence_logging, trainer)
    return step


def _watched_closure(
    watcher: Watcher, make_closure: Any, loop: Any, kwargs: Any, *args: Any, **named: Any
) -> Any:
    """The closure is `training_step`, `zero_grad` and `backward`; the optimizer calls it."""
    closure = make_closure(loop, kwargs, *args, **named)
    run = partial(type(closure).closure, closure)
    batch = next(iter(kwargs.values()), None)

    def watched() -> Any:
        # To Lightning, a skipped batch is one whose `training_step` returned None.
        skipped = loop.output_result_cls.from_training_step_output(None)
        return watcher.call(
            _step(loop, lambda batch: _run_on(kwargs, run, batch), batch, []), skipped
        )

    # A second closure object, so that neither is in a cycle that would hold the batch.
    outer = make_closure(loop, kwargs, *args, **named)
    outer.closure = watched
    return outer


def _watched_advance(watcher: Watcher, advance: Any, loop: Any, progress: Any, kwargs: Any) -> None:
    """Under manual optimization, `training_step` does everything itself."""
    batch = next(iter(kwargs.values()), None)
    counters = [progress.total, progress.current]
    run = partial(advance, loop, kwargs)
    watcher.call(_step(loop, lambda batch: _run_on(kwargs, run, batch), batch, counters))


def _run_on(kwargs: Any, run: Any, batch: Any) -> Any:
    """The batch may have been corrected at the prompt."""
    kwargs.update(dict.fromkeys(list(kwargs)[:1], batch))
    return run()


def _silence_logging(trainer: Any, undo: ExitStack) -> None:
    for name in ("log", "log_dict"):
        patch(undo, trainer.lightning_module, name, lambda *args, **kwargs: None)
