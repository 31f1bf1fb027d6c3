"""Train a network on scikit-learn's digits with tfadam, while TensorFlow follows on the same gradients."""

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tfadam

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split((images / 16).astype(np.float32), labels, random_state=0)

random = np.random.default_rng(0)
shapes = {"w1": (64, 64), "b1": (64,), "w2": (64, 10), "b2": (10,)}
params = {name: random.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}


def forward(x):
    hidden = np.maximum(x @ params["w1"] + params["b1"], 0)
    return hidden, hidden @ params["w2"] + params["b2"]


def gradients(x, y):
    hidden, logits = forward(x)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    d_logits = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10, dtype=np.float32)[y]) / len(x)
    d_hidden = d_logits @ params["w2"].T * (hidden > 0)
    return {"w1": x.T @ d_hidden, "b1": d_hidden.sum(0), "w2": hidden.T @ d_logits, "b2": d_logits.sum(0)}


optimizer = tfadam.Adam(params, learning_rate=0.003)
follower = tf.compat.v1.train.AdamOptimizer(learning_rate=0.003)
variables = {name: tf.Variable(value.copy()) for name, value in params.items()}

for _ in range(1000):
    batch = random.choice(len(x_train), 64)
    grads = gradients(x_train[batch], y_train[batch])
    optimizer.step(grads)
    follower.apply_gradients([(grads[name], variables[name]) for name in params])

state = optimizer.export_state()
pairs = [(params[name], w) for name, w in variables.items()]
pairs += [(getattr(state, slot)[name], follower.get_slot(w, slot)) for slot in "mv" for name, w in variables.items()]
differing = sum(np.bitwise_count(a.view(np.uint32) ^ b.numpy().view(np.uint32)).sum() for a, b in pairs)
print(f"test accuracy: {np.mean(forward(x_test)[1].argmax(axis=1) == y_test):.1%}")
print(f"bits that differ from TensorFlow's in w, m and v: {differing} of {sum(32 * a.size for a, _ in pairs):,}")
