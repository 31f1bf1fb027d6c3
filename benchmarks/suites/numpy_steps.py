"""`tfadam.Adam` against TensorFlow's optimizer, and against the memory limit."""

import tensorflow as tf
from harness import SHAPES, TABLE, arrays, batches, compare, cycling, memory_limit
from suites.tensorflow_steps import dense_step, sparse_step

import tfadam

Original = tf.compat.v1.train.AdamOptimizer


def step(shapes):
    optimizer, gradients = tfadam.Adam(arrays(shapes)), arrays(shapes, 1)
    return lambda: optimizer.step(gradients)


def table_step(rows=TABLE[0], **options):
    optimizer = tfadam.Adam(arrays([(rows, TABLE[1])]), **options)
    return cycling(lambda *batch: optimizer.step([tfadam.IndexedSlices(*batch)]), batches(rows))


def rows():
    for work, floor in ("small network", 10), ("GPT-2", 1.1):
        shapes = SHAPES[work]
        peers = {
            "TF, tf.function": dense_step(Original, shapes),
            "TF, jit_compile": dense_step(Original, shapes, "xla"),
        }
        floors = {"TF, tf.function": floor}
        if work == "GPT-2":
            peers["memory limit"] = memory_limit(shapes, tfadam.get_num_threads())
            floors |= {"TF, jit_compile": 0.95, "memory limit": 0.9}
        yield from compare("NumPy", work, step(shapes), peers, floors)
        del peers
    peer = "TF, tf.function"
    yield from compare("NumPy", "sparse table", table_step(), {peer: sparse_step(Original)}, {peer: 4})
    smaller = {"itself, on 1% of the table": table_step(TABLE[0] // 100, lazy=True)}
    yield from compare("NumPy", "lazy table", table_step(lazy=True), smaller, is_like_for_like=False)
