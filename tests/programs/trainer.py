"""Hugging Face's Trainer with tfadam: a resumed run must end where an uninterrupted one does."""

import sys

import torch
import transformers

import tfadam.torch


def train(resume=None):
    torch.manual_seed(0)
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2, **dropout)
    tokens = torch.arange(8)
    arguments = transformers.TrainingArguments(
        sys.argv[1], max_steps=8, save_steps=4, logging_steps=1, warmup_steps=2, weight_decay=0.01,
        per_device_train_batch_size=2, use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        arguments,
        train_dataset=[{"input_ids": tokens, "labels": tokens}] * 16,
        optimizer_cls_and_kwargs=(tfadam.torch.Adam, {"lr": 0.05, "variant": "transformers"}),
    )
    trainer.train(resume)
    return trainer


whole, resumed = train(), train(f"{sys.argv[1]}/checkpoint-4")
losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
assert losses[-1] < 0.9 * losses[0]
assert [group["step"] for group in resumed.optimizer.param_groups] == [8, 8]
torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
print("resumed exactly")
