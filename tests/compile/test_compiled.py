"""`compile=True` against `tf.function`."""

import collections
import dataclasses
import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, keras
from tensorflow.python.eager import context

from templates import as_layer, get_variable, template
from templates._compat.tf import tf_runners
from templates._compile import graphs

Pair = collections.namedtuple("Pair", "left right")
X = tf.constant([1.0, 2.0])
both_compilers = pytest.mark.parametrize("option", ["compile", "jit_compile"])


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float


def echo(*args, **kwargs):
    w = tf.Variable(2.0)

    def scale(leaf):
        return leaf * w if tf.is_tensor(leaf) and leaf.dtype == tf.float32 else getattr(leaf, "scale", leaf)

    return tf.nest.map_structure(scale, (args, kwargs))


CALLS = [
    ((), {}),
    ((X,), {}),
    ((X[:1],), {}),
    ((tf.constant([1, 2]),), {}),
    ((X, X), {}),
    ((X, 3 * X), {}),
    ((np.ones([2], np.float32), np.ones([2])), {}),
    ((np.float32(3),), {}),
    (([X, (2 * X, None)], {"b": X, "a": 3 * X}), {}),
    (([X, (2 * X, None)], {"a": X, "b": 3 * X}), {}),
    ((Pair(X, [2 * X]), collections.OrderedDict(z=X, a=2 * X)), {}),
    ((2, "text"), {"flag": True, "x": X}),
    ((3, "text"), {"x": 2 * X, "flag": False}),
    ((0.5,), {"self": X}),
    ((tf.ragged.constant([[1.0], []]),), {}),
    ((tf.sparse.from_dense(X),), {}),
    ((Options(1.5),), {}),
]


def test_gives_the_answers_of_tf_function():
    compiled, reference = template(compile=True)(echo), template(echo)
    for args, kwargs in CALLS * 2:
        actual, expected = compiled(*args, **kwargs), tf.function(lambda *a: reference(*a[0], **a[1]))(args, kwargs)
        tf.nest.assert_same_structure(actual, expected, expand_composites=True)
        for one, other in zip(*(tf.nest.flatten(y, expand_composites=True) for y in (actual, expected)), strict=True):
            assert type(one) is type(other)
            assert one is None or (one.dtype == other.dtype and np.array_equal(one, other))


def test_variables_as_arguments_and_results():
    @template(compile=True)
    def add(total):
        total.assign_add(1.0)
        return tf.Variable(5.0)

    one, two = tf.Variable(0.0), tf.Variable(10.0)
    assert [float(add(variable)) for variable in (one, two, one)] == [5] * 3
    assert (float(one), float(two)) == (2, 11)


@both_compilers
def test_every_call_changes_state_once_and_the_first_takes_initial_values(option):
    runs = []

    @template(**{option: True})
    def model(x):
        runs.append(1)
        total = tf.Variable(lambda: tf.reduce_sum(x), trainable=False)
        if x[0] > 0:
            total.assign_add(get_variable("up", initializer=1.0))
        else:
            total.assign_sub(get_variable("down", initializer=10.0))

    assert model(X) is None
    traces = len(runs)
    model(X), model(-X)
    assert (float(model.variables[0]), len(runs)) == (-5, traces)


@both_compilers
def test_gradients(option):
    cube = template(**{option: True})(lambda x: tf.Variable(2.0) * x**3)
    x = tf.constant(2.0)
    for _ in range(2):
        assert float(cube(x)) == 16
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = cube(x)
            slope, for_w = inner.gradient(y, [x, *cube.variables])
        with tf.autodiff.ForwardAccumulator(x, tf.constant(1.0)) as forward:
            y = cube(x)
        assert_close([slope, for_w, outer.gradient(slope, x), forward.jvp(y)], [24, 8, 24, 24])


@both_compilers
@pytest.mark.parametrize("built", [True, False])
def test_in_a_trace_and_in_parents(option, built):
    child = template("child", **{option: True})(lambda x: x * tf.Variable(2.0, name="w"))
    if built:
        child(X)
    for wrap in (tf.function, lambda f: f):
        parent = template("parent")(lambda x: child(x))
        assert_close([wrap(parent)(X), wrap(child)(X)], [2 * X] * 2)
        assert list(parent.named_variables) == ["child/w"]


def test_device_scopes():
    model = template(compile=True)(lambda x: x + 1)
    for device in ("CPU:0", "CPU:1", "CPU:0"):
        with tf.device(device):
            assert model(X).device == tf.function(model.func)(X).device


def test_under_a_strategy():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    @template(compile=True)
    def model():
        return tf.Variable(2.0) * tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.float32)

    assert_close(strategy.experimental_local_results(strategy.run(model)), [0, 2])


def test_run_functions_eagerly():
    model = template(compile=True)(lambda x: x + float(tf.executing_eagerly()))
    assert_close(model(X), X)
    tf.config.run_functions_eagerly(True)
    try:
        assert_close(model(X), X + 1)
    finally:
        tf.config.run_functions_eagerly(False)


def test_losses_are_those_of_the_latest_call():
    child = template(compile=True)(lambda x: keras.layers.ActivityRegularization(l1=1.0)(x))
    parent = template("parent")(lambda x: child(x))
    for model, scale in [(child, 1), (child, 2), (parent, 3), (parent, 4)]:
        model(scale * X[None])
        assert_close(model.losses, [3 * scale])


def test_a_model_gets_the_losses_of_its_own_layer_once():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.penalty = keras.layers.ActivityRegularization(l1=1.0)

        @template(compile=True)
        def step(self, x):
            return self.penalty(x * tf.Variable(2.0))

        def call(self, x):
            return self.step(self.step(self.step(x)))

    model, x = Model(), tf.ones([1, 1])
    for _ in range(2):
        model(x)
        assert_close(sum(model.losses), 14)
    model.compile("sgd", "mse")
    assert_close(model.evaluate(x, 8 * x, verbose=0), 14)


@pytest.mark.parametrize("argument", [None, Options(1.0)], ids=["short", "general"])
def test_freezing_counts_after_the_trace(argument):
    net = template("net", compile=True)(lambda x, _: keras.layers.BatchNormalization()(x, training=True))
    layer, x = as_layer(template("parent")(lambda x: net(x, argument))), X[:, None]

    def moves(call):
        before = net.variables[2].numpy()
        call()
        return not np.array_equal(before, net.variables[2])

    layer(x)
    for frozen in (net, layer):
        for trainable in (False, True):
            frozen.trainable = trainable
            assert moves(lambda: layer(x)) is moves(lambda: net(x, argument)) is trainable
    net.trainable = False
    assert not moves(tf.function(lambda: [net(x, argument) for _ in range(3)]))


@pytest.fixture(params=[0, np.inf], ids=["calling thread", "pool"])
def both_routes(request, monkeypatch):
    monkeypatch.setattr(tf_runners, "_QUICK_RUNS", request.param)


def test_errors_at_run_time_name_the_op_and_the_line(both_routes):
    def pick(x, index):
        with tf.control_dependencies([tf.Variable(0, name="calls").assign_add(1)]):
            return tf.gather(x, index)

    model = template(compile=True)(pick)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)Detected at node \W?pick\w*/Gather.* in pick"):
        model(X, tf.constant(7))
    assert int(model.variables[0]) == 1


def test_options_that_change_after_the_trace_count(both_routes):
    @template(compile=True)
    def model(x):
        tf.debugging.assert_greater(x, -1.0)
        return tf.math.log(x)

    model(X)
    with tf.experimental.function_executor_type("NO_SUCH"), pytest.raises(tf.errors.NotFoundError):
        model(X)
    try:
        tf.debugging.enable_check_numerics()
        with pytest.raises(tf.errors.InvalidArgumentError, match="Infinity or NaN"):
            model(0 * X)
    finally:
        tf.debugging.disable_check_numerics()
    try:
        tf.config.optimizer.set_experimental_options({"debug_stripper": True, "min_graph_nodes": -1})
        assert np.isnan(model(-2 * X)).all()
    finally:
        tf.config.optimizer.set_experimental_options({"debug_stripper": None, "min_graph_nodes": None})
    with pytest.raises(tf.errors.InvalidArgumentError):
        model(-2 * X)


def test_a_deleted_template_frees_its_graphs_and_disturbs_no_other(monkeypatch):
    monkeypatch.setattr(tf_runners, "_QUICK_RUNS", 0)

    def noise(*inputs):
        return tf.random.uniform([], seed=1)

    def kernels():
        return [name for name in context.context().list_function_names() if "PartitionedCall_Tin_11_" in name]

    inputs = [X] * 11
    doomed, other = (template("sum", compile=True)(lambda *inputs: tf.add_n(inputs)) for _ in range(2))
    seeded, reference = template(compile=True)(noise), tf.function(noise)
    doomed(*inputs), other(*inputs), seeded(*inputs), reference(*inputs)
    assert kernels()
    del doomed
    gc.collect()
    assert not kernels()
    assert_close([other(*inputs), seeded(*inputs)], [11 * X, reference(*inputs)])


@pytest.mark.parametrize(
    "make", [tf.ones, lambda size: tf.ragged.constant([1.0] * size), lambda size: Options(float(size))]
)
def test_a_stream_of_new_kinds_is_bounded_and_old_kinds_keep_their_graphs(make, caplog, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 3)

    @template(compile=True)
    def model(x):
        return tf.reduce_sum(getattr(x, "scale", x)) * tf.Variable(2.0), tf.executing_eagerly()

    inputs = {size: make(size) for size in range(1, 6)}
    for size in [*inputs] * 2:
        assert_close(model(inputs[size]), [2 * size, size > 3])
    assert caplog.text.count("give it input_signature=") == 1


def test_a_graph_for_each_value_of_a_calling_layers_training():
    layer = as_layer(template("net", compile=True)(lambda x: keras.layers.Dropout(0.99)(x)))
    for training in (False, True, False):
        assert (np.sum(layer(tf.ones([1, 50]), training=training) == 1) == 50) is not training


def unrolled(step, count=4):
    def steps(x):
        for _ in range(count):
            x = step(x)
        return x

    return steps


def test_repeated_calls_in_a_trace_share_a_graph():
    traces = []

    @template(compile=True)
    def step(x):
        traces.append(weakref.ref(tf.compat.v1.get_default_graph()))
        get_variable("calls", initializer=0.0, trainable=False).assign_add(1.0)
        return keras.layers.ActivityRegularization(l1=1.0)(x * tf.Variable(2.0, name="w"))

    first, second = (template("parent")(unrolled(step)) for _ in range(2))

    @tf.function
    def train(x):
        with tf.GradientTape() as tape:
            y = first(x)
        return y, tape.gradient(y, step.trainable_variables), second(x), second.losses, step.losses

    assert_close(train(X[None]), [16 * X[None], 96, 16 * X[None], [6, 12, 24, 48], 48])
    assert len(traces) == 2 and float(step.variables[0]) == 8
    assert list(second.named_variables) == ["step/calls", "step/w"]
    assert_close(tf.function(second.with_values({"step/w": 3.0}))(X[None]), 81 * X[None])
    first(X[None]), second(X[None])  # Their latest losses were in its graph.
    del train
    gc.collect()
    gc.collect()
    assert not any(graph() for graph in traces[:2])


def test_repeated_calls_that_no_graph_can_stand_for():
    outer = {}
    captures = template("captures", compile=True)(lambda: 2 * outer["x"])
    seeded = template("seeded", compile=True)(lambda: tf.random.uniform([]))
    sized = template("sized", compile=True)(lambda size: tf.ones([size]))
    gives_variable = template("variable", compile=True)(lambda: tf.Variable(1.0))

    @tf.function
    def calls(x):
        doubles = [outer.update(x=x + index) or captures() for index in range(3)]
        assert [sized(tf.constant(size)).shape[0] for size in range(3)] == [0, 1, 2]
        assert all(isinstance(gives_variable(), tf.Variable) for _ in range(3))
        return doubles, [seeded() for _ in range(3)]

    tf.random.set_seed(1)
    try:
        doubles, draws = calls(tf.constant(1.0))
    finally:
        tf.random.set_seed(None)
    assert_close(doubles, [2, 4, 6])
    assert len(set(map(float, draws))) == 3


def test_repeated_calls_in_forward_mode():
    step = template(compile=True)(lambda x: x * tf.gather(tf.Variable([2.0, 3.0]), [1, 1]))

    @tf.function
    def slope(x):
        with tf.autodiff.ForwardAccumulator(x, x) as forward:
            y = unrolled(step, 3)(x)
        return forward.jvp(y)

    assert_close(slope(X), 27 * X)


def test_repeated_calls_pass_masks_on():
    embed = template("embed", compile=True)(lambda ids: keras.layers.Embedding(2, 1, mask_zero=True)(ids))
    pool = template("pool", compile=True)(lambda x: keras.layers.GlobalAveragePooling1D()(x))
    means = tf.function(lambda ids: [pool(embed(ids)) for _ in range(3)])(tf.constant([[1, 0]]))
    assert_close(means, [embed.variables[0][1:]] * 3)


def test_methods_and_clones_compile_too():
    class Model:
        @template(compile=True)
        def forward(self):
            return tf.executing_eagerly()

    assert not Model().forward() and not Model().forward.clone()()


def test_a_dtensor_after_quick_calls(monkeypatch):
    dtensor = tf.experimental.dtensor
    monkeypatch.setattr(tf_runners, "_QUICK_SECONDS", 10.0)
    layout = dtensor.Layout(["batch"], dtensor.create_mesh([("batch", 2)], devices=["CPU:0", "CPU:1"]))
    step = template(compile=True)(lambda x: x * 2 + 1)
    for _ in range(5):
        step(X)
    assert_close(dtensor.unpack(step(dtensor.call_with_layout(tf.ones, layout, shape=[2]))), [np.array([3])] * 2)
