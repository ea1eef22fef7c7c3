"""The callbacks in a Lightning Trainer: python examples/lightning_trainer.py"""

import tempfile
from pathlib import Path

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from memwarden.lightning import GarbageCollectionCallback, MemoryWarningCallback


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 1)

    def training_step(self, batch):
        return (self.layer(batch) - batch.mean(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


with tempfile.TemporaryDirectory() as folder:
    logger = CSVLogger(folder)
    callbacks = [MemoryWarningCallback(), GarbageCollectionCallback(gc_steps=50)]
    trainer = lightning.Trainer(max_epochs=1, devices=1, logger=logger, callbacks=callbacks)
    trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(3200, 64), batch_size=32))
    print(Path(logger.log_dir, "metrics.csv").read_text())
