"""Train a convolutional network with an embedding in TensorFlow, and resume it in PyTorch."""

import tempfile

import numpy as np
import tensorflow.compat.v1 as tf
import torch
from torch import nn

import tfadam

random = np.random.default_rng(0)
sentences = random.integers(0, 200, (100, 32, 12))  # 100 batches of 32 sentences of 12 words
labels = (sentences % 7 == 0).any(axis=-1).astype(np.int64)


def train_in_tensorflow(prefix):
    """Saves after 50 steps, and returns the losses of the next 50."""
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        words, label = tf.placeholder(tf.int64, (None, 12)), tf.placeholder(tf.int64, (None,))
        x = tf.nn.embedding_lookup(tf.get_variable("embedding", (200, 8)), words)
        x = tf.nn.conv1d(x, tf.get_variable("conv/kernel", (3, 8, 16)), 1, "VALID")
        x = tf.reduce_mean(tf.tanh(x + tf.get_variable("conv/bias", (16,))), axis=1)
        logits = x @ tf.get_variable("dense/kernel", (16, 2)) + tf.get_variable("dense/bias", (2,))
        loss = tf.losses.sparse_softmax_cross_entropy(label, logits)
        train = tf.train.AdamOptimizer(0.01).minimize(loss)
        session.run(tf.global_variables_initializer())
        losses = []
        for step in range(100):
            if step == 50:
                tf.train.Saver().save(session, prefix)
            losses.append(session.run([loss, train], {words: sentences[step], label: labels[step]})[0])
        return np.array(losses[50:])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(200, 8, sparse=True)
        self.conv = nn.Conv1d(8, 16, 3)
        self.dense = nn.Linear(16, 2)

    def forward(self, words):
        return self.dense(self.conv(self.embedding(words).transpose(1, 2)).tanh().mean(dim=2))


def resume_in_torch(prefix, keep_state):
    model = Network()
    optimizer = tfadam.torch.Adam(model.parameters(), lr=0.01)
    names = {"embedding": "embedding.weight", "conv/kernel": "conv.weight", "conv/bias": "conv.bias"}
    names |= {"dense/kernel": "dense.weight", "dense/bias": "dense.bias"}
    tfadam.torch.restore(model, optimizer if keep_state else None, tfadam.checkpoint.read(prefix), names)

    losses = []
    for words, label in zip(torch.tensor(sentences[50:]), torch.tensor(labels[50:])):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(words), label)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


with tempfile.TemporaryDirectory() as folder:
    expected = train_in_tensorflow(f"{folder}/model")
    print("Largest gap to TensorFlow's own losses over steps 51 to 100")
    for title, keep_state in ("with the state", True), ("with a fresh optimizer", False):
        print(f"  {title}: {np.abs(resume_in_torch(f'{folder}/model', keep_state) - expected).max():.1e}")
