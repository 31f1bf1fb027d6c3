"""torch's own Adam refuses sparse gradients, so the peer is TensorFlow's."""

from harness import compare
from suites.tensorflow_steps import Original, sparse_step
from suites.torch_steps import Adam, table_step


def rows():
    peer = "TF, tf.function"
    yield from compare("torch", "sparse table", table_step(Adam), {peer: sparse_step(Original)}, {peer: 4})
