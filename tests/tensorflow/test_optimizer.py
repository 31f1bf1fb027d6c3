"""`tfadam.tensorflow.AdamOptimizer` in programs written for TensorFlow's class."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import keras
import ml_dtypes
import numpy as np
import pytest
import scenarios
import tensorflow as tf
import tf_keras
from support import assert_same_bits, assert_same_outcome

from tfadam import IndexedSlices
from tfadam._backends.tensorflow import OPS
from tfadam._cli.verify.drivers import run_tensorflow
from tfadam.tensorflow import AdamOptimizer

v1 = tf.compat.v1
Original = v1.train.AdamOptimizer
both_kinds = pytest.mark.parametrize("resource", [False, True], ids=["reference", "resource"])


def assert_runs_the_same(program):
    """`program(optimizer class)` returns arrays by name."""
    ours, theirs = program(AdamOptimizer), program(Original)
    assert list(ours) == list(theirs)
    assert ours
    for name in theirs:
        assert_same_bits(np.asarray(ours[name], float), np.asarray(theirs[name], float))


@contextlib.contextmanager
def session():
    with tf.Graph().as_default(), v1.Session() as opened:
        yield opened


def all_values(sess):
    return sess.run({variable.name: variable for variable in v1.global_variables()})


def train(sess, op, steps=5):
    sess.run(v1.global_variables_initializer())
    for _ in range(steps):
        sess.run(op)
    return all_values(sess)


def variable(name, resource, **options):
    return v1.get_variable(name, initializer=np.linspace(1, 2, 9, dtype="f"), use_resource=resource, **options)


@both_kinds
def test_reference_problem(resource):
    x = np.random.RandomState(42).randn(20)
    with session() as sess:
        w, b = (v1.Variable(value, name=name, use_resource=resource) for name, value in (("w", 0.1), ("b", 0.0)))
        loss = tf.reduce_sum(tf.square(w * x.astype("f") + b - (2 * x + 3).astype("f")))
        optimizer = AdamOptimizer(1.0, 0.5, 0.5)
        pairs = optimizer.compute_gradients(loss)
        assert len(v1.global_variables()) == 2
        step = optimizer.apply_gradients(pairs)
        names = [variable.op.name for variable in v1.global_variables()[2:]]
        assert names == ["beta1_power", "beta2_power", "w/Adam", "w/Adam_1", "b/Adam", "b/Adam_1"]
        assert (step.name, v1.get_collection("train_op")) == ("Adam", [step])
        sess.run(v1.global_variables_initializer())
        for count, published in enumerate([206.278793, 82.326126, 20.670351, 3.0989499, 7.3794937]):
            assert sess.run(loss) == pytest.approx(published, rel=1e-5)
            sess.run(step)
            assert sess.run(v1.global_variables()[2:4]) == [0.25 / 2**count] * 2


@both_kinds
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_session_equals_eager_tensorflow(resource, dtype, sparse):
    steps = 1000 if dtype == "float32" else 50
    problem = scenarios.problem({"t": (23, 5)}, dtype, steps, sparse={"t"} if sparse else (), epsilon=1e-3)
    expected = run_tensorflow(problem, optimizer_class=Original)
    with session() as sess:
        table = v1.get_variable("t", initializer=problem.weights["t"], use_resource=resource)
        values, indices = v1.placeholder(dtype, (None, 5)), v1.placeholder(tf.int64, (None,))
        gradient = tf.IndexedSlices(values, indices) if sparse else values
        step = AdamOptimizer(**problem.settings).apply_gradients([(gradient, table)])
        sess.run(v1.global_variables_initializer())
        for g in (gradients["t"] for gradients in problem.gradients):
            sess.run(step, {values: g.values, indices: g.indices} if sparse else {values: g})
        actual = all_values(sess)
    names = {"t:0": "w[t]", "t/Adam:0": "m[t]", "t/Adam_1:0": "v[t]", "beta2_power:0": "beta2_power"}
    for name, key in names.items():
        assert_same_bits(actual[name], expected.arrays()[key])


@pytest.mark.parametrize("mode", ["eager", "jit_compile"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_arithmetic_is_tensorflows(dtype, mode):
    problem = scenarios.problem(scenarios.TABLES, dtype, 60, sparse={"table"}, epsilon=1e-3, beta2=0.99)
    assert_same_outcome(run_tensorflow(problem, mode), run_tensorflow(problem, optimizer_class=Original))


@pytest.mark.parametrize(("dtype", "lost"), [(np.float16, "epsilon"), (ml_dtypes.bfloat16, "beta2")])
def test_warns_where_16_bits_lose_a_setting(dtype, lost):
    problem = scenarios.problem({"w": (40,)}, dtype, 5)
    with pytest.warns(UserWarning, match=f"{lost}=.* rounds to"):
        ours = run_tensorflow(problem)
    assert_same_outcome(ours, run_tensorflow(problem, optimizer_class=Original))


def test_xla_would_fuse_products_without_the_guard():
    a, b, c = np.random.default_rng(0).standard_normal((3, 1000), np.float32)
    guarded = tf.function(lambda a, b, c: OPS.guard(a * b) + c, jit_compile=True)
    bare = tf.function(lambda a, b, c: a * b + c, jit_compile=True)
    assert_same_bits(guarded(a, b, c), a * b + c)
    assert (bare(a, b, c).numpy() != a * b + c).any()


@both_kinds
@pytest.mark.parametrize("fused", [None, False])
def test_which_ops_each_path_puts_in_the_graph(resource, fused):
    def graph_of(make_loss):
        with session() as sess:
            AdamOptimizer(fused=fused).minimize(tf.reduce_sum(make_loss() ** 2))
            return str(sess.graph.as_graph_def())

    dense = graph_of(lambda: variable("w", resource))
    sparse = graph_of(lambda: tf.gather(v1.get_variable("table", (5000, 64), use_resource=resource), [1, 2]))
    assert ("ApplyAdam" in dense) == (fused is None)
    assert ("_XlaMustCompile" in sparse) == (fused is None and resource)
    assert "_XlaMustCompile" not in dense
    assert "ApplyAdam" not in sparse


@both_kinds
def test_names_scopes_schedule_and_constraint(resource):
    def program(cls):
        with session() as sess:
            clipped = variable("a/w", resource, constraint=lambda w: tf.clip_by_value(w, 0, 1.5))
            free, unused = variable("u", resource), variable("unused", resource)
            clock = v1.train.get_or_create_global_step()
            rate = v1.train.exponential_decay(0.1, clock, 2, 0.5)
            first = cls(rate, epsilon=tf.constant(1e-3))
            with v1.variable_scope("s"):
                step = first.minimize(tf.reduce_sum(clipped**2) + tf.reduce_sum(free**3), clock)
            cls(name="Other", use_own_namescope_for_non_slot_vars=True).minimize(tf.reduce_sum(free))
            cls().minimize(tf.reduce_sum(free))
            assert (first.get_slot_names(), first.get_slot(unused, "m")) == (["m", "v"], None)
            listing = {f"{i} {variable.name}": 0 for i, variable in enumerate(first.variables())}
            return train(sess, step) | listing | {step.name: 0}

    assert_runs_the_same(program)


@both_kinds
def test_a_variable_listed_twice_is_updated_twice(resource):
    g = np.linspace(-1, 1, 9, dtype="f")
    pairs = lambda w: [(tf.constant(g), w), (tf.IndexedSlices(tf.constant(g[:2]), tf.constant([3, 3])), w)] * 2
    expected = tf.Variable(np.linspace(1, 2, 9, dtype="f"))
    Original(0.1).apply_gradients(pairs(expected))
    with session() as sess:
        actual = train(sess, AdamOptimizer(0.1).apply_gradients(pairs(variable("w", resource))), steps=1)
    assert_same_bits(actual["w:0"], expected)


def test_eager_minimize_with_callables_and_lists():
    def program(cls):
        w, clock = tf.Variable([1.0, 2.0]), tf.Variable(0)
        optimizer = cls(lambda: 0.1 / (1 + int(clock)), beta1=lambda: 0.8)
        for _ in range(3):
            assert optimizer.minimize(lambda: tf.reduce_sum(w**3), var_list=[w]) is None
            optimizer.apply_gradients(iter([([0.5, -1.0], w)]), clock)
        return {"w": w, "clock": clock}

    assert_runs_the_same(program)


def test_complex_variables_follow_tensorflow():
    ours, theirs = tf.Variable([1 + 2j], dtype=tf.complex64), tf.Variable([1 + 2j], dtype=tf.complex64)
    for cls, w in (AdamOptimizer, ours), (Original, theirs):
        cls(0.1).apply_gradients([(tf.constant([0.5 - 1j], tf.complex64), w)])
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-6)


@both_kinds
@pytest.mark.parametrize("order", [(AdamOptimizer, Original), (Original, AdamOptimizer)])
def test_saver_checkpoints_move_both_ways(resource, order, tmp_path):
    def run(cls, steps, restore=False):
        with session() as sess:
            step = cls(0.1).minimize(tf.reduce_sum(variable("w", resource) ** 3))
            sess.run(v1.global_variables_initializer())
            if restore:
                v1.train.Saver().restore(sess, str(tmp_path / "model"))
            for _ in range(steps):
                sess.run(step)
            v1.train.Saver().save(sess, str(tmp_path / "model"))
            return all_values(sess)

    expected, _, actual = run(Original, 8), run(order[0], 4), run(order[1], 4, restore=True)
    for name in expected:
        assert_same_bits(actual[name], expected[name])


@pytest.mark.parametrize("order", [(AdamOptimizer, Original), (Original, AdamOptimizer)])
def test_object_checkpoints_move_both_ways_before_the_first_step(order, tmp_path):
    def run(cls, steps, restore=False):
        root = tf.train.Checkpoint(w=tf.Variable([1.0, 2.0]), o=cls(0.1))
        status = root.read(str(tmp_path / "model")) if restore else None
        for _ in range(steps):
            root.o.minimize(lambda: tf.reduce_sum(root.w**3), var_list=[root.w])
        if status:
            status.assert_consumed()
        return root.w, tf.train.list_variables(root.write(str(tmp_path / "model")))

    expected, _, actual = run(Original, 8), run(order[0], 4), run(order[1], 4, restore=True)
    assert_same_bits(actual[0], expected[0])
    assert actual[1] == expected[1]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "function"])
def test_mirrored_strategy(compiled):
    # The default, collective ops, keeps state across a process, and would tie these tests to each other.
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())

    def program(cls):
        with strategy.scope():
            w, table, optimizer = tf.Variable([1.0, 2.0]), tf.Variable(tf.ones((4, 2))), cls(0.1, beta2=0.5)

        def step():
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            rows = lambda: tf.gather(table, [replica]) * (w + tf.cast(replica, tf.float32))
            optimizer.minimize(lambda: tf.reduce_sum(rows() ** 2), var_list=[w, table])

        run = tf.function(lambda: strategy.run(step)) if compiled else lambda: strategy.run(step)
        for _ in range(4):
            run()
        variables = [w, table, *optimizer._get_beta_accumulators(), optimizer.get_slot(w, "v")]
        copies = [copy for variable in variables for copy in strategy.experimental_local_results(variable)]
        assert len(strategy.experimental_local_results(w)) == 2
        return dict(enumerate(copies))

    assert_runs_the_same(program)


def test_keras_3_variables():
    ours = keras.Variable([1.0, 2.0])
    ours.constraint = lambda w: tf.maximum(w, 0.85)
    theirs = tf.Variable([1.0, 2.0], constraint=ours.constraint)
    optimizer, original = AdamOptimizer(0.1), Original(0.1)
    for _ in range(3):
        optimizer.minimize(lambda: tf.reduce_sum(ours**3), var_list=[ours])
        original.minimize(lambda: tf.reduce_sum(theirs**3), var_list=[theirs])
    assert_same_bits(ours.numpy(), theirs)
    assert_same_bits(optimizer.get_slot(ours, "v"), original.get_slot(theirs, "v"))
    assert optimizer.compute_gradients(lambda: ours[0], [ours])[0][1] is ours


def test_slots_of_keras_3_variables_move_through_object_checkpoints(tmp_path):
    def root():
        return tf.train.Checkpoint(m=keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]), o=AdamOptimizer())

    def step(root):
        root.o.minimize(lambda: tf.reduce_sum(root.m(tf.ones((1, 2))) ** 2), var_list=root.m.trainable_variables)
        return root.m.get_weights()[0]

    step(first := root())
    (second := root()).read(first.write(str(tmp_path / "ck")))
    assert_same_bits(step(second), step(first))


@both_kinds
def test_inside_tensorflow_1s_cond(resource):
    def program(cls):
        with session() as sess:
            w, optimizer = variable("w", resource), cls(0.1)
            update = lambda: optimizer.minimize(tf.reduce_sum(w**2))
            return train(sess, [tf.cond(tf.constant(taken), update, tf.no_op) for taken in (True, False)])

    v1.disable_control_flow_v2()
    try:
        assert_runs_the_same(program)
    finally:
        v1.enable_control_flow_v2()


def test_tf_keras_fit():
    def program(cls):
        model = tf_keras.Sequential([tf_keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(cls(0.1), "mse")
        model.fit(np.eye(4), np.arange(4.0), epochs=3, shuffle=False, verbose=0)
        return dict(enumerate(model.get_weights()))

    assert_runs_the_same(program)


@pytest.mark.parametrize(
    ("gradient", "error"),
    [
        (np.ones((3, 2), np.float64), TypeError),
        (np.ones((1, 2), np.float32), ValueError),
        (IndexedSlices(np.ones((1, 2), np.float32), [3]), tf.errors.InvalidArgumentError),
        (IndexedSlices(np.ones((1, 2), np.float32), [-1]), tf.errors.InvalidArgumentError),
        (IndexedSlices(np.ones((1, 1), np.float32), [0]), ValueError),
        (object(), TypeError),
    ],
)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "function"])
def test_a_bad_last_gradient_changes_nothing(gradient, error, compiled):
    first, last, optimizer = tf.Variable([1.0]), tf.Variable(tf.ones((3, 2)), name="last"), AdamOptimizer()
    optimizer.apply_gradients([([1.0], first), (tf.ones((3, 2)), last)])
    before = [variable.numpy() for variable in (first, last, *optimizer.variables())]
    if isinstance(gradient, IndexedSlices):
        gradient = tf.IndexedSlices(tf.constant(gradient.values), tf.constant(gradient.indices))

    def step():
        optimizer.apply_gradients([([1.0], first), (gradient, last)])

    with pytest.raises(error, match="last"):
        (tf.function(step, autograph=False) if compiled else step)()
    for variable, value in zip((first, last, *optimizer.variables()), before):
        assert_same_bits(variable, value)


def test_shapes_are_never_broadcast():
    with pytest.raises(ValueError, match="learning_rate has shape"):
        AdamOptimizer([0.1, 0.2]).apply_gradients([([1.0, 1.0], tf.Variable([1.0, 1.0]))])
    with session() as sess:
        fed = v1.placeholder(tf.float32)
        step = AdamOptimizer().apply_gradients([(fed, variable("w", resource=True))])
        sess.run(v1.global_variables_initializer())
        with pytest.raises(tf.errors.InvalidArgumentError):
            sess.run(step, {fed: [1.0]})


both_paths = pytest.mark.parametrize("fused", [None, False], ids=["default", "ordinary ops"])


def assert_runs_alike(program, fused, rtol=0):
    """`program(optimizer class)` returns arrays by name. Grappler regroups TensorFlow's own sparse step."""

    class Ours(AdamOptimizer):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, fused=fused, **options)

    ours, theirs = program(Ours), program(Original)
    assert ours.keys() == theirs.keys()
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=rtol, atol=0)


@contextlib.contextmanager
def session_with_two_devices():
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as opened:
        yield opened


def large_table(name, resource):
    return v1.get_variable(name, initializer=tf.ones((2000, 64)), use_resource=resource)


@both_paths
@both_kinds
def test_sparse_constrained_and_colocated_variables_on_a_second_device(resource, fused):
    def program(cls):
        with session_with_two_devices() as sess:
            with tf.device("CPU:0"):
                first = variable("a", resource)
            with tf.device("CPU:1"):
                table = large_table("table", resource)
                constrained = variable("constrained", resource, constraint=lambda w: tf.minimum(w, 1.5))
            with v1.colocate_with(table):
                beside, table_beside = variable("beside", resource), large_table("table_beside", resource)
            terms = [first, constrained, beside, tf.gather(table, [1, 1, 7]), tf.gather(table_beside, [2])]
            return train(sess, cls(0.1).minimize(sum(tf.reduce_sum(term**2) for term in terms)))

    assert_runs_alike(program, fused, rtol=1e-6)


@both_paths
@both_kinds
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_inside_tensorflow_1s_while_loop(resource, fused, sparse):
    def program(cls):
        with session() as sess:
            w, optimizer = large_table("w", resource), cls(0.1)

            def body(count):
                rows = tf.fill((2, 64), tf.cast(count + 1, tf.float32))
                gradient = tf.IndexedSlices(rows, tf.constant([3, 5]), tf.constant([2000, 64]))
                with tf.control_dependencies(
                    [optimizer.apply_gradients([(gradient if sparse else tf.convert_to_tensor(gradient), w)])]
                ):
                    return count + 1

            return train(sess, v1.while_loop(lambda count: count < 3, body, [0], parallel_iterations=1), steps=1)

    v1.disable_control_flow_v2()
    try:
        assert_runs_alike(program, fused, rtol=1e-6 if sparse else 0)
    finally:
        v1.enable_control_flow_v2()


@both_paths
@pytest.mark.parametrize("mode", ["eager", "session"])
def test_a_subclass_that_waits_for_a_hooks_result(fused, mode):
    def program(cls):
        class Halving(cls):
            def _resource_apply_dense(self, grad, var):
                with tf.control_dependencies([super()._resource_apply_dense(grad, var)]):
                    return var.assign(var.read_value() / 2)

        if mode == "eager":
            w = tf.Variable([1.0, 2.0])
            Halving(0.1).apply_gradients([([1.0, -1.0], w)])
            return {"w": w.numpy()}
        with session() as sess:
            return train(sess, Halving(0.1).minimize(tf.reduce_sum(variable("w", resource=True) ** 2)))

    assert_runs_alike(program, fused)


def test_a_subclass_with_its_own_sparse_rule_keeps_it():
    def program(cls):
        class Descending(cls):
            def _apply_sparse_shared(self, grad, var, indices, scatter_add):
                return scatter_add(var, indices, -grad)

        w = tf.Variable([1.0, 2.0])
        Descending().apply_gradients([(tf.IndexedSlices(tf.constant([0.5]), tf.constant([1])), w)])
        return {"w": w.numpy()}

    assert_runs_the_same(program)


@pytest.mark.parametrize("mode", ["eager", "function", "jit_compile"])
def test_the_fused_pass_over_a_large_table_has_tensorflows_bits(mode):
    problem = scenarios.problem({"t": (1100, 64)}, sparse={"t"}, steps=6)
    assert_same_outcome(run_tensorflow(problem, mode), run_tensorflow(problem, optimizer_class=Original))


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize("options", [{}, {"lazy": True}, {"fused": False}])
def test_use_locking_loses_no_concurrent_step(options, use_resource):
    """With no memory and no correction, every step moves a row by exactly the rate."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(inter_op_parallelism_threads=8)) as session:
        table = v1.Variable(tf.zeros((2000, 16)), use_resource=use_resource)
        vector = v1.Variable(tf.zeros(20_000), use_resource=use_resource)
        optimizer = AdamOptimizer(1.0, 0.0, 0.0, 1e-30, use_locking=True, **options)
        step = optimizer.minimize(tf.reduce_sum(tf.gather(table, [3, 7])) + tf.reduce_sum(vector))
        session.run(v1.global_variables_initializer())
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(session.run, [step] * 200))
        assert [session.run(table)[3, 0], session.run(vector)[-1]] == [-200, -200]
