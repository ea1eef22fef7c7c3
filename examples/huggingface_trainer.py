"""The callbacks in a Hugging Face Trainer: python examples/huggingface_trainer.py"""

import tempfile

import torch
from memwarden import GarbageCollectionCallback, MemoryWarningCallback
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

config = GPT2Config(vocab_size=256, n_layer=1, n_head=2, n_embd=32, bos_token_id=0, eos_token_id=0)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(256, (320, 32))]

with tempfile.TemporaryDirectory() as folder:
    Trainer(
        GPT2LMHeadModel(config),
        TrainingArguments(folder, max_steps=40, logging_steps=20, report_to="none"),
        train_dataset=rows,
        callbacks=[MemoryWarningCallback(), GarbageCollectionCallback(gc_steps=20, disable_auto_gc=True)],
    ).train()
