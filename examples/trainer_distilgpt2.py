"""Fine-tune distilgpt2 with the Transformers `Trainer`, in watch mode.

    python examples/trainer_distilgpt2.py

The loss is averaged over each example's answer. One answer is cut off by `MAX_LENGTH`, so that
average is 0 / 0. The first run downloads the weights, about 350 MB.
"""

import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import gradpdb

NAME = "distilbert/distilgpt2"
MAX_LENGTH = 12
PAIRS = [
    ("Two and two make", " four."),
    ("The sky is", " blue."),
    ("A week has", " seven days."),
    ("If you count all the legs of one cat and of one hen, you get", " six."),
]


def encode(tokenizer, question, answer):
    asked, answered = tokenizer(question).input_ids, tokenizer(answer).input_ids
    labels = [-100] * len(asked) + answered
    return {"input_ids": (asked + answered)[:MAX_LENGTH], "labels": labels[:MAX_LENGTH]}


def loss_per_answer(outputs, labels, num_items_in_batch=None):
    logits, targets = outputs.logits[:, :-1], labels[:, 1:]
    losses = torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none")
    answer_tokens = (targets != -100).sum(-1)
    return (losses.sum(-1) / answer_tokens).mean()  # culprit


def main(folder):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME)
    model.transformer.wte.requires_grad_(False)
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        optim="sgd",
        save_strategy="no",
        disable_tqdm=True,
    )
    data = [encode(tokenizer, *pair) for pair in PAIRS]
    trainer = Trainer(model, arguments, train_dataset=data, compute_loss_func=loss_per_answer)
    gradpdb.watch(trainer, on_failure="prompt")
    trainer.train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
