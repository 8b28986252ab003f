"""Gradients through `compile=True`, against those through `tf.function`."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, keras

from templates import as_layer, get_variable, template
from templates._compat.tf import tf_runners

X = tf.constant([[0.1, 0.2], [-0.3, 0.4]])
W = [[1.0, -2.0], [0.5, 3.0]]


@pytest.fixture(autouse=True)
def calling_thread_from_the_second_run(monkeypatch):
    monkeypatch.setattr(tf_runners, "_QUICK_RUNS", 1)
    monkeypatch.setattr(tf_runners, "_QUICK_SECONDS", np.inf)


def weight(name="w"):
    return get_variable(name, initializer=W)


def dense(x):
    return tf.tanh(x @ weight())


def sparse(x):
    return tf.gather(weight(), [1, 1]) * x


def mixed_outputs(x):
    weight("unused")
    return {"a": tf.argmax(x), "b": dense(x), "c": tf.sin(x * weight("v")), "d": None, "e": tf.constant("text")}


def loop(x):
    w = weight()
    for _ in tf.range(2):
        x = tf.tanh(x @ w) if x[0, 0] > 0 else x * w
    return x


def constant(x):
    return tf.stop_gradient(dense(x))


def ragged(x):
    return tf.RaggedTensor.from_row_lengths(dense(x), [2, 0])


def scalar(result):
    """From the first output that has gradients, and by a gather, so that the graph gets a sparse gradient."""
    leaves = tf.nest.flatten(result, expand_composites=True)
    first = next(leaf for leaf in leaves if leaf is not None and leaf.dtype.is_floating)
    return tf.reduce_sum(tf.gather(first, [0, 1, 1]) ** 2)


def first_order(call, variables):
    with tf.GradientTape() as tape:
        tape.watch(X)
        loss = scalar(call(2 * X)) + scalar(call(X))
    return loss, len(tape.watched_variables()), tape.gradient(loss, [X, *variables])


def watching_little(call, variables):
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        unwatched = scalar(call(X))
        tape.watch(variables[-1])
        with tape.stop_recording():
            stopped = scalar(call(X))
        loss = scalar(call(X)) + unwatched + stopped
    return tape.gradient(loss, [X, *variables])


def persistent(call, variables):
    with tf.GradientTape(persistent=True) as tape:
        loss = scalar(call(X))
        twice = 2 * loss
    return tape.gradient(loss, variables), tape.gradient(twice, variables)


def second_order(call, variables):
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(X)
            loss = scalar(call(X))
        slope = inner.gradient(loss, X, unconnected_gradients="zero")
        penalty = tf.reduce_sum(slope**2)
    return slope, outer.gradient(penalty, variables)


def forward_mode(call, variables):
    with tf.autodiff.ForwardAccumulator(X, tf.ones_like(X)) as forward, tf.GradientTape() as tape:
        loss = scalar(call(X))
    return forward.jvp(loss), tape.gradient(loss, variables)


def jacobian(call, variables):
    with tf.GradientTape() as tape:
        tape.watch(X)
        y = scalar(call(X)) * X[0]
    return tape.jacobian(y, X)


def recomputed(call, variables):
    return first_order(lambda x: 1.0 * tf.recompute_grad(call)(x), variables)


@pytest.mark.parametrize(
    "function, uses",
    [
        (dense, [first_order, watching_little, persistent, second_order, forward_mode, jacobian]),
        (sparse, [first_order, persistent, second_order]),
        (mixed_outputs, [persistent, first_order, jacobian]),
        (loop, [first_order, persistent]),
        (constant, [first_order, persistent]),
        (ragged, [first_order]),
    ],
)
@pytest.mark.parametrize("spec", [X, tf.TensorSpec([None, 2])], ids=["fixed", "open"])
def test_gradients_are_those_of_tf_function(function, uses, spec):
    ours = template(compile=True, input_signature=[tf.TensorSpec(spec.shape)])(function)
    plain = template(function)
    ours.build(spec), plain.build(spec)
    theirs = tf.function(lambda x: plain(x), input_signature=[tf.TensorSpec(spec.shape)])
    for use in uses * 2:
        actual, expected = use(ours, ours.variables), use(theirs, plain.variables)
        for one, other in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
            assert type(one) is type(other), use.__name__
            assert_close(*([] if leaf is None else leaf for leaf in (one, other)))


@pytest.mark.parametrize("options", [{}, {"persistent": True}])
def test_dropout_and_updates_run_once(options):
    @template(compile=True)
    def model(x):
        get_variable("calls", initializer=0.0, trainable=False).assign_add(1.0)
        return tf.nn.dropout(x * get_variable("w", initializer=tf.ones([64])), 0.5)

    masks = set()
    for count in range(1, 5):
        with tf.GradientTape(**options) as tape:
            y = model(tf.ones([64]))
        assert_close([tape.gradient(y, model.trainable_variables), model.variables[0]], [y, count])
        masks.add(y.numpy().tobytes())
    assert len(masks) == 4


def test_seeded_draws_are_those_of_tf_function():
    def noise(x):
        return tf.random.uniform([], seed=3) * x * tf.Variable(1.0)

    def draws(model):
        tf.random.set_seed(1)
        idle = lambda: tf.GradientTape(watch_accessed_variables=False)  # noqa: E731
        for context in [contextlib.nullcontext, idle, tf.GradientTape] * 3:
            with context():
                value = float(model(tf.constant(1.0)))
            yield value

    try:
        assert list(draws(template(compile=True)(noise))) == list(draws(tf.function(template(noise))))
    finally:
        tf.random.set_seed(None)


@pytest.mark.parametrize("caller", ["none", "parent", "layer"])
def test_added_losses_have_gradients_from_the_first_call_on(caller):
    child = template(compile=True)(lambda x: keras.layers.ActivityRegularization(l2=1.0)(x * tf.Variable(2.0)))
    model = {"none": child, "parent": template("parent")(lambda x: child(x)), "layer": as_layer(child)}[caller]
    for size in (1, 1, 2):
        with tf.GradientTape() as tape:
            model(tf.ones([1, size]))
            (loss,) = model.losses
        assert_close([loss, tape.gradient(loss, child.variables)], [4 * size, 4 * size])


def test_an_error_in_the_backward_graph_leaves_tapes_working():
    model = template(compile=True)(lambda x: tf.debugging.check_numerics(x * tf.Variable(1.0), "bad"))
    for _ in range(2):
        with tf.GradientTape() as tape:
            with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
                model(X / 0)
            y = model(X)
        with pytest.raises(tf.errors.InvalidArgumentError, match="Graph execution error"):
            tape.gradient(y, model.variables, X / 0)


@pytest.mark.parametrize("extra", [None, object()], ids=["plain", "other"])
def test_under_recompute_grad(extra):
    """Here `tf.function` is no oracle: it loses the variables' gradients after its first call."""
    ours, plain = template(compile=True)(lambda x, _: dense(x)), template(dense)
    ours.build(X, extra), plain.build(X)
    for _ in range(3):
        assert_close(recomputed(lambda x: ours(x, extra), ours.variables), recomputed(plain, plain.variables))
