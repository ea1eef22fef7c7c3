"""Fine-tunes distilgpt2 with the Hugging Face Trainer, with an ordinary leak in it.

    memwarden run --limit 3G -- python examples/finetune_distilgpt2.py

The script knows nothing of memwarden. It needs torch, transformers and accelerate.
"""

import argparse
import pydoc_data.topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

MODEL = "distilbert/distilgpt2"
BLOCK = 64


class AnalysingTrainer(Trainer):
    """Keeps each batch's predictions for an error analysis after training."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.predictions: list[torch.Tensor] = []

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
        self.predictions.append(outputs.logits.detach().cpu())
        return (loss, outputs) if return_outputs else loss


def python_manual() -> list[dict[str, torch.Tensor]]:
    """The language reference that ships with Python, as blocks of tokens."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer("\n".join(pydoc_data.topics.topics.values())[:200_000], verbose=False).input_ids)
    return [{"input_ids": block, "labels": block} for block in tokens.split(BLOCK)[:-1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", default="distilgpt2-python-manual")
    options = parser.parse_args()
    set_seed(0)
    arguments = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=1,
        logging_steps=20,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    trainer = AnalysingTrainer(model=model, args=arguments, train_dataset=python_manual())
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
