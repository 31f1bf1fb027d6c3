"""Train a convolutional network with an embedding in TensorFlow, and resume it in PyTorch.

With a file name as its argument, it also draws the losses: `python examples/resume_in_torch.py docs/resume.png`.
"""

import sys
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
    def __init__(self, sparse):
        super().__init__()
        self.embedding = nn.Embedding(200, 8, sparse=sparse)
        self.conv = nn.Conv1d(8, 16, 3)
        self.dense = nn.Linear(16, 2)

    def forward(self, words):
        return self.dense(self.conv(self.embedding(words).transpose(1, 2)).tanh().mean(dim=2))


def with_tfadam(prefix):
    model = Network(sparse=True)
    optimizer = tfadam.torch.resume(model, prefix, example=torch.tensor(sentences[0]))
    return train(model, optimizer)


def with_torchs_adam(prefix, keep_moments):
    """For comparison, the usual port. It starts from the same weights."""
    model = Network(sparse=False)
    resumed = tfadam.torch.resume(model, prefix, example=torch.tensor(sentences[0]))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    if keep_moments:
        for param in model.parameters():
            optimizer.state[param] = {"step": torch.tensor(50.0), **resumed.state[param]}
    return train(model, optimizer)


def train(model, optimizer):
    losses = []
    for words, label in zip(torch.tensor(sentences[50:]), torch.tensor(labels[50:])):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(words), label)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def draw(expected, runs, file):
    import matplotlib.pyplot as plt

    steps = np.arange(51, 101)
    figure, (losses, gaps) = plt.subplots(1, 2, figsize=(10, 3), layout="constrained")
    losses.plot(steps, expected, color="0.8", linewidth=6, label="TensorFlow, not stopped")
    for (title, run), dashes in zip(runs.items(), ["-", ":", "--"]):
        losses.plot(steps, run, dashes, linewidth=1.3, label=title)
        gaps.semilogy(steps, np.maximum.accumulate(np.abs(run - expected)).clip(1e-8), dashes)
    losses.set(xlabel="step", title="Loss, after resuming in PyTorch at step 50")
    gaps.set(xlabel="step", title="Largest gap to TensorFlow's loss so far")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(file, dpi=100)


with tempfile.TemporaryDirectory() as folder:
    expected = train_in_tensorflow(f"{folder}/model")
    runs = {
        "tfadam": with_tfadam(f"{folder}/model"),
        "torch's Adam, moments copied": with_torchs_adam(f"{folder}/model", keep_moments=True),
        "torch's Adam, weights only": with_torchs_adam(f"{folder}/model", keep_moments=False),
    }
print("Largest gap to TensorFlow's own losses over steps 51 to 100")
for title, run in runs.items():
    print(f"  {title}: {np.abs(run - expected).max():.1e}")
if len(sys.argv) > 1:
    draw(expected, runs, sys.argv[1])
