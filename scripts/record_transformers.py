"""Records runs of transformers' TensorFlow models under its `create_optimizer`.

Only transformers 4 has those, so run it in an environment of its own, with transformers==4.49.0 and tf-keras.
"""

import os
from pathlib import Path

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
import transformers

FOLDER = Path(__file__).parent.parent / "tests/fixtures/transformers"
STOP = 10
COMMON = {"vocab_size": 11, "pad_token_id": None}
MODELS = {
    "BertForSequenceClassification": transformers.BertConfig(
        hidden_size=4, num_hidden_layers=2, num_attention_heads=2, intermediate_size=4, max_position_embeddings=5,
        hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, initializer_range=0.3, **COMMON,
    ),
    "DistilBertForSequenceClassification": transformers.DistilBertConfig(
        dim=4, n_layers=2, n_heads=2, hidden_dim=4, max_position_embeddings=5, dropout=0.0, attention_dropout=0.0,
        seq_classif_dropout=0.0, initializer_range=0.3, **COMMON,
    ),
    "GPT2LMHeadModel": transformers.GPT2Config(
        n_embd=4, n_layer=2, n_head=2, n_positions=5, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0,
        initializer_range=0.3, bos_token_id=0, eos_token_id=0, **COMMON,
    ),
}  # fmt: skip


def record(name, config):
    tf.keras.utils.set_random_seed(0)
    model = getattr(transformers, f"TF{name}")(config)
    optimizer, _ = transformers.create_optimizer(
        init_lr=0.01, num_train_steps=30, num_warmup_steps=12, weight_decay_rate=0.1, adam_epsilon=1e-5,
        adam_global_clipnorm=2.0,
    )  # fmt: skip
    random = np.random.default_rng(0)
    words = random.integers(0, 11, (2 * STOP, 4, 5))
    labels = words if name.endswith("LMHeadModel") else random.integers(0, 2, (2 * STOP, 4))
    losses = []
    for step in range(2 * STOP):
        if step == STOP:
            tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(FOLDER / name / "ckpt"))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(tf.constant(words[step]), labels=tf.constant(labels[step]), training=True).loss)
        gradients = map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_variables))
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        losses.append(float(loss))
    config.save_pretrained(FOLDER / name)
    np.savez(FOLDER / name / "run.npz", words=words[STOP:], labels=labels[STOP:], losses=losses[STOP:])


def record_a_whole_model():
    """A Keras model that stores the optimizer's configuration."""
    tf.keras.utils.set_random_seed(0)
    layers = [tf.keras.layers.Dense(4), tf.keras.layers.LayerNormalization(epsilon=1e-5), tf.keras.layers.Dense(4)]
    model = tf.keras.Sequential([tf.keras.Input((4,)), *layers])
    model.compile(transformers.create_optimizer(0.01, 30, 12, weight_decay_rate=0.5)[0], "mse")
    x, y = np.random.default_rng(0).standard_normal((2, 2 * STOP, 8, 4), np.float32)
    for batch in zip(x[:STOP], y[:STOP]):
        model.train_on_batch(*batch)
    model.save(FOLDER / "whole.h5")
    np.savez(FOLDER / "whole.npz", x=x[STOP:], y=y[STOP:], losses=list(map(model.train_on_batch, x[STOP:], y[STOP:])))


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.49.")
    for each in MODELS.items():
        record(*each)
    record_a_whole_model()
