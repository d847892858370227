"""Watch mode for the `Trainer` of Transformers.

Its callbacks never get the batch, so this stands around `training_step`: the forward and backward
pass of one micro-batch. The check comes before clipping, which would spread a NaN everywhere.
"""

import functools
import math
from typing import Any

import torch

from ..backends.torch.watch import TrainingStep, Watcher

_SKIPPED = object()


def attach(trainer: Any, watcher: Watcher) -> None:
    training_step = getattr(trainer.training_step, "unwatched", trainer.training_step)

    @functools.wraps(training_step)
    def watched(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def step(batch: Any) -> Any:
            return training_step(model, batch, *args, **kwargs)

        optimizers = [] if trainer.optimizer is None else [trainer.optimizer]
        loss = watcher.call(TrainingStep(step, (inputs,), {}, [model], optimizers), _SKIPPED)
        if loss is not _SKIPPED:
            return loss
        # With its filter on, the trainer logs the running mean in place of a NaN.
        stand_in = math.nan if trainer.args.logging_nan_inf_filter else 0.0
        return torch.tensor(stand_in, device=trainer.args.device)

    vars(watched)["unwatched"] = training_step
    trainer.training_step = watched
