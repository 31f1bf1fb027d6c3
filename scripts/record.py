"""Record what the real optimizers compute, for the tests and `tfadam verify`.

None of tfadam's arithmetic takes part. Run each group in an environment that has its packages:

    python scripts/record.py tensorflow2    # tensorflow 2.22, keras 3, tf-keras
    python scripts/record.py demo           # tensorflow 2.22
    python scripts/record.py tensorflow1    # Python 3.7, tensorflow 1.15.5, protobuf<3.21, bert-tensorflow
    python scripts/record.py addons         # Python 3.9, tensorflow-cpu 2.11.1, tensorflow-addons 0.19, typeguard<3
    python scripts/record.py transformers   # torch, transformers 4.49.0
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
SHIPPED = ROOT / "src" / "tfadam" / "_cli" / "verify" / "recordings"  # `tfadam verify` replays all that are here
FOR_TESTS = ROOT / "tests" / "recordings"
SHIPPED_OF_CONTRIB = ("contrib-lazy-sparse-float32", "contrib-nadam-sparse-float32", "contrib-adamw-dense-float32")
STEPS = 40
DENSE = {"kernel": (5, 7), "bias": (3,)}


class Run:
    """Seeded inputs, from ordinary gradients down to ones whose squares are subnormal."""

    def __init__(self, name, shapes, dtype="float32", sparse=False, tiny=True, folder=SHIPPED, **settings):
        random = np.random.RandomState(0)
        self.name = name
        self.folder = folder
        self.settings = dict(settings, learning_rate=0.01)
        self.initial = {key: random.randn(*shape).astype(dtype) for key, shape in shapes.items()}
        self.indices = {key: random.randint(0, shapes[key][0], (STEPS, 3)) for key in shapes if sparse}
        sizes = [1.0, 1e-3, 1e-6, 1e-8] + ([1e-20, 0.0] if tiny else [])
        self.gradients = {}
        for key, shape in shapes.items():
            shape = (3, *shape[1:]) if sparse else shape
            self.gradients[key] = (random.randn(STEPS, *shape) * np.resize(sizes, shape)).astype(dtype)

    def tf_gradient(self, tf, key, step):
        values = tf.constant(self.gradients[key])[step]
        if key not in self.indices:
            return values
        return tf.IndexedSlices(values, tf.constant(self.indices[key])[step], tf.constant(self.initial[key].shape))

    def save(self, source, path, powers=None, **slots):
        about = {"source": source, "settings": self.settings, "steps": STEPS}
        weights = {key: np.stack([step[key] for step in path]) for key in self.initial}
        groups = dict(slots, initial=self.initial, g=self.gradients, indices=self.indices, w=weights)
        arrays = {f"{group}/{key}": np.array(groups[group][key]) for group in groups for key in groups[group]}
        if powers is not None:
            arrays["powers"] = np.array(powers)
        np.savez_compressed(str(self.folder / self.name), about=json.dumps(about), **arrays)


def record_eagerly(tf, run, optimizer, source):
    variables = {key: tf.Variable(value, name=key) for key, value in run.initial.items()}
    path = []
    for step in range(STEPS):
        optimizer.apply_gradients([(run.tf_gradient(tf, key, step), w) for key, w in variables.items()])
        path.append({key: w.numpy() for key, w in variables.items()})
    if hasattr(optimizer, "_momentums"):
        lists = {"m": optimizer._momentums, "v": optimizer._velocities}
        if optimizer.amsgrad:
            lists["vhat"] = optimizer._velocity_hats
        slots = {slot: {key: x.numpy() for key, x in zip(variables, lists[slot])} for slot in lists}
    else:
        slots = {slot: {key: optimizer.get_slot(w, slot).numpy() for key, w in variables.items()} for slot in "mv"}
    if hasattr(optimizer, "_get_beta_accumulators"):
        slots["powers"] = [power.numpy() for power in optimizer._get_beta_accumulators()]
    run.save(source, path, **slots)


def tensorflow2():
    import keras
    import tensorflow as tf
    import tf_keras

    table, v1 = {"table": (9, 6)}, tf.compat.v1.train.AdamOptimizer
    for run in Run("tf1", DENSE), Run("tf1-float64", DENSE, "float64"), Run("tf1-sparse", table, sparse=True):
        record_eagerly(tf, run, v1(0.01), f"tensorflow {tf.__version__}")
    source = f"keras {keras.__version__}"
    record_eagerly(tf, Run("keras", DENSE, variant="keras"), keras.optimizers.Adam(0.01), source)
    options = {"weight_decay": 0.004, "amsgrad": True, "clipvalue": 0.5}
    run = Run("keras-options", DENSE, variant="keras", **options)
    record_eagerly(tf, run, keras.optimizers.AdamW(0.01, **options), source)
    source = f"tf-keras {tf_keras.__version__}"
    run = Run("keras-sparse", table, sparse=True, variant="keras")
    record_eagerly(tf, run, tf_keras.optimizers.Adam(0.01, jit_compile=False), source)
    run = Run("keras-legacy", DENSE, variant="keras-legacy")
    record_eagerly(tf, run, tf_keras.optimizers.legacy.Adam(0.01), source)


def demo():
    import tensorflow as tf

    from tfadam._cli.demo import with_tensorflow  # the problem, under TensorFlow's own optimizer

    steps = [step._asdict() for step in with_tensorflow()]
    (SHIPPED / "demo.json").write_text(json.dumps({"version": tf.__version__, "steps": steps}, indent=1) + "\n")


def record_in_session(tf, run, make_optimizer, source, slot_names=("Adam", "Adam_1")):
    """Eager TF 1.15 keeps subnormals, unlike its sessions. Grappler would regroup the sparse update."""
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        variables = {key: tf.get_variable(key, initializer=value) for key, value in run.initial.items()}
        step = tf.placeholder(tf.int32, ())
        pairs = [(run.tf_gradient(tf, key, step), w) for key, w in variables.items()]
        train = make_optimizer().apply_gradients(pairs)
        session.run(tf.global_variables_initializer())
        path = []
        for count in range(STEPS):
            session.run(train, {step: count})
            path.append({key: value.copy() for key, value in session.run(variables).items()})
        stored = session.run({variable.op.name: variable for variable in tf.global_variables()})
    m, v = ({key: stored[f"{key}/{slot}"] for key in variables} for slot in slot_names)
    powers = [stored["beta1_power"], stored["beta2_power"]] if "beta1_power" in stored else None
    run.save(source, path, powers, m=m, v=v)


def tensorflow1():
    import pkg_resources
    import tensorflow as tf
    from bert.optimization import AdamWeightDecayOptimizer

    source, contrib = f"tensorflow {tf.__version__}", tf.contrib.opt
    run = Run("tf1.15", {"kernel": (8, 8)}, folder=FOR_TESTS)
    record_in_session(tf, run, partial(tf.train.AdamOptimizer, 0.01), source)
    # TF 1's float32 root is approximate in groups of 8 elements, so these tables are smaller than that.
    for dtype, shapes in ("float32", {"table": (3, 2), "vector": (7,)}), ("float64", {"table": (9, 6)}):
        for sparse in False, True:
            for name, optimizer, settings in (
                ("lazy", contrib.LazyAdamOptimizer, {"lazy": True}),
                ("nadam", contrib.NadamOptimizer, {"nesterov": True}),
                ("adamw", partial(contrib.AdamWOptimizer, 0.003), {"weight_decay": 0.003}),
            ):
                name = f"contrib-{name}-{'sparse' if sparse else 'dense'}-{dtype}"
                folder = SHIPPED if name in SHIPPED_OF_CONTRIB else FOR_TESTS
                run = Run(name, shapes, dtype, sparse, folder=folder, **settings)
                record_in_session(tf, run, partial(optimizer, 0.01, name="Adam"), source)

    source += f", bert-tensorflow {pkg_resources.get_distribution('bert-tensorflow').version}"
    for name, decay in ("bert", 0.0), ("bert-decay", 0.1):
        run = Run(name, {"kernel": (7,), "bias": (3,)}, tiny=False, variant="bert", weight_decay=decay)
        record_in_session(tf, run, partial(AdamWeightDecayOptimizer, 0.01, decay), source, ("adam_m", "adam_v"))


def addons():
    import tensorflow as tf
    import tensorflow_addons as tfa

    source = f"tensorflow {tf.__version__}, tensorflow-addons {tfa.__version__}"
    # TensorFlow 2.11's float32 root is approximate in groups of 8 elements, so these tables are smaller than that.
    small = partial(Run, shapes={"table": (3, 2), "vector": (7,)}, variant="keras-legacy", folder=FOR_TESTS)
    for sparse in False, True:
        run = small(f"addons-adamw-{'sparse' if sparse else 'dense'}", sparse=sparse, weight_decay=0.003)
        record_eagerly(tf, run, tfa.optimizers.AdamW(0.003, 0.01), source)
    run = small("addons-lazy-sparse", sparse=True, lazy=True, folder=SHIPPED)
    record_eagerly(tf, run, tfa.optimizers.LazyAdam(0.01), source)
    run = small("addons-lazy-ignores-amsgrad", sparse=True, lazy=True)
    record_eagerly(tf, run, tfa.optimizers.LazyAdam(0.01, amsgrad=True), source)


def transformers():
    import torch
    import transformers

    for name, decay in ("transformers", 0.0), ("transformers-decay", 0.1):
        run = Run(name, DENSE, tiny=False, variant="transformers", weight_decay=decay)
        params = {key: torch.tensor(value, requires_grad=True) for key, value in run.initial.items()}
        optimizer = transformers.AdamW(params.values(), 0.01, weight_decay=decay, no_deprecation_warning=True)
        path = []
        for step in range(STEPS):
            for key, p in params.items():
                p.grad = torch.tensor(run.gradients[key][step])
            optimizer.step()
            path.append({key: p.detach().numpy().copy() for key, p in params.items()})
        m, v = ({key: optimizer.state[p][s].numpy() for key, p in params.items()} for s in ("exp_avg", "exp_avg_sq"))
        run.save(f"transformers {transformers.__version__}, torch {torch.__version__}", path, m=m, v=v)


if __name__ == "__main__":
    groups = {group.__name__: group for group in (tensorflow2, demo, tensorflow1, addons, transformers)}
    groups[sys.argv[1]]()
