"""`compile=True` against `tf.function`."""

import collections
import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, keras

from templates import get_variable, template
from templates._compiled import MOST_GRAPHS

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


def test_errors_at_run_time_keep_their_type():
    model = template(compile=True)(lambda x: tf.debugging.check_numerics(x, "bad"))
    model(X)
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
        model(X / 0)


@pytest.mark.parametrize(
    "make", [tf.ones, lambda size: tf.ragged.constant([1.0] * size), lambda size: Options(float(size))]
)
def test_a_stream_of_new_shapes_is_bounded_and_reported(make, caplog):
    traces = []

    @template(compile=True)
    def model(x):
        traces.extend([] if tf.executing_eagerly() else [1])
        return tf.reduce_sum(getattr(x, "scale", x)) * tf.Variable(2.0)

    sizes = range(1, MOST_GRAPHS + 10)
    assert [float(model(make(size))) for size in sizes] == [2 * size for size in sizes]
    assert len(traces) <= MOST_GRAPHS + 1
    assert caplog.text.count("runs further kinds uncompiled") == 1


def test_methods_and_clones_compile_too():
    class Model:
        @template(compile=True)
        def forward(self):
            return tf.executing_eagerly()

    assert not Model().forward() and not Model().forward.clone()()
