"""BERT, from its own names into transformers."""

import numpy as np
import pytest
from resuming import assert_same_losses, torch_losses
from support import ROOT

import tfadam


def test_bert_from_its_own_names_into_transformers():
    """`scripts/record_bert.py` made the run, with BERT's own model and optimizer."""
    import transformers

    folder = ROOT / "tests/fixtures/bert"
    recorded = np.load(folder / "run.npz")
    config = transformers.BertConfig(
        vocab_size=11,
        hidden_size=4,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=4,
        max_position_embeddings=5,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        hidden_act="gelu_new",
        pad_token_id=None,
        num_labels=4,
    )
    model = transformers.BertForSequenceClassification(config)
    rate = lambda step: 0.01 * (step / 12 if step < 12 else 1 - step / 30)
    resume = lambda accept: tfadam.torch.resume(
        model, folder / "model.ckpt", lr=rate, weight_decay=0.01, global_clipnorm=1.0, accept=accept
    )
    with pytest.raises(ValueError, match=r"Give 'bert\.embeddings\.word_embeddings' sparse=True"):
        resume(accept="assumed")
    optimizer = resume(accept=["unchecked", "assumed", "gradients"])  # this run looked words up by one-hot rows
    losses = torch_losses(lambda x: model(x).logits, optimizer, list(zip(recorded["words"], recorded["targets"])))
    assert_same_losses(losses, recorded["losses"])
