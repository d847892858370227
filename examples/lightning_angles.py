"""A Lightning model whose loss is an angle. In one batch the target is exactly the prediction.

    python examples/lightning_angles.py

Watch mode reports that batch and skips it, and training goes on.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradpdb

try:
    import lightning.pytorch as pl
except ImportError:
    import pytorch_lightning as pl


class Heading(pl.LightningModule):
    """Predicts how a heading changes, given a control. With no control, it does not change."""

    def __init__(self):
        super().__init__()
        self.turn = nn.Sequential(nn.Linear(2, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 2))

    def training_step(self, batch, batch_idx):
        heading, control, target = batch
        predicted = nn.functional.normalize(heading + control * self.turn(heading), dim=-1)
        cosine = (predicted * target).sum(-1)
        angle = cosine.acos()  # culprit
        self.log("angle", angle.mean())
        return angle.mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def data():
    angles = torch.rand(64) * 6
    heading = torch.stack([angles.cos(), angles.sin()], -1)
    target, control = -heading, torch.ones(64, 1)
    heading[42] = target[42] = torch.tensor([1.0, 0.0])
    control[42] = 0
    return DataLoader(TensorDataset(heading, control, target), batch_size=8)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Heading()
    trainer = pl.Trainer(
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    gradpdb.watch(trainer, on_failure="skip")
    trainer.fit(model, data())
    print("finite weights:", all(each.isfinite().all() for each in model.parameters()))
