"""The smallest real Trainer. As a script, it is one rank of a job."""

import os
import sys

import memwarden
import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(x)[:, 0] - labels).square().mean()}


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 800

    def __getitem__(self, index):
        return {"x": torch.full((4,), index / 800), "labels": 1.0}


def trainer(folder, callbacks, rows=None, **settings):
    torch.manual_seed(0)
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "save_strategy": "no"}
    arguments = TrainingArguments(str(folder), **{**quiet, **settings})
    evaluation = torch.utils.data.Subset(Rows(), range(8))
    return Trainer(Model(), arguments, train_dataset=rows or Rows(), eval_dataset=evaluation, callbacks=callbacks)


if __name__ == "__main__":
    callback = memwarden.MemoryWarningCallback(1e-9, repeat_warning_steps=1)
    trainer(sys.argv[1], [callback], max_steps=12, ddp_backend="gloo").train()
    # The process group knows better than the environment.
    os.environ["RANK"] = "0"
    memwarden.print_cpu_memory_info()
    torch.distributed.destroy_process_group()
