"""Templates under `tf.recompute_grad`."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf
from support import KERAS_3, assert_close, both_modes, keras
from twins import ROWS, model_and_twin

from templates import TemplateError, get_variable, once, template

WRAPPERS = [tf.recompute_grad, *([keras.remat] if hasattr(keras, "remat") else [])]


def gradients(function, sources):
    with tf.GradientTape() as tape:
        tape.watch(ROWS)
        tape.watch([source for source in sources if isinstance(source, tf.Tensor)])
        loss = tf.reduce_sum(tf.sin(function(function(ROWS))))
    return loss, tape.gradient(loss, [ROWS, *sources])


@both_modes
@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("kind, options", [("inline", {}), ("kept", {"compile": True})])
def test_state_is_replayed_and_written_once(mode, wrap, kind, options):
    model, twin = model_and_twin(kind, **options)
    actual = mode(gradients)(wrap(lambda x: model(x, True)), model.trainable_variables)
    assert_close(actual, gradients(lambda x: twin(x, True), twin.trainable_variables), 1e-4)
    assert_close(model.non_trainable_variables, twin.state)


def noisy(x):
    mask = once(lambda: tf.random.Generator.from_seed(1), "random").uniform(x.shape)
    return x * mask * tf.Variable(tf.random.normal([3]) * 0 + 1, name="w")


@both_modes
@pytest.mark.parametrize("options", [{}, {"compile": True}])
def test_a_first_call_with_a_generator(mode, options):
    model = template(**options)(noisy)

    def step():
        with tf.GradientTape() as tape:
            y = tf.recompute_grad(model)(ROWS)
        return tf.reduce_sum(y, 0), tape.gradient(y, model.named_variables["w"])

    assert_close(*mode(step)())


def in_a_loop(function):
    return lambda x: tf.while_loop(lambda i, _: i < 1, lambda i, x: (i + 1, function(x)), [0, x])[1]


@both_modes
@pytest.mark.parametrize("where", ["around", "child", "nested", "loop", "kept layer", "apply"])
def test_with_other_values(mode, where):
    model, twin = model_and_twin("pretrained")
    path, weight = next(iter(model.select(trainable=True).items()))
    twin.trainable_variables[0].assign(value := weight + 1)
    recomputed = tf.recompute_grad(lambda x: model(x, True))
    (layer,) = (entry.value[0] for entry in model._store.objects)
    bodies = {
        "nested": tf.recompute_grad(lambda x: 1 * recomputed(x)),
        "loop": in_a_loop(recomputed),
        "kept layer": lambda x: tf.recompute_grad(lambda x: layer(x, training=True))(x),
    }
    parent = template(lambda x: (model(x, False), bodies.get(where, recomputed)(x))[1])
    parent.build(ROWS)
    # TensorFlow cannot recompute a variable's gradient in a loop.
    given = {path: 1 * each for path, each in parent.select(trainable=True).items() if where == "loop"}
    given[f"model/{path}"] = value

    def step():
        if where == "around":
            return gradients(tf.recompute_grad(lambda x: model.with_values({path: value})(x, True)), [value])
        if where == "apply":
            values = dict(given)
            return gradients(lambda x: (values.update((both := parent.apply(values, x))[1]), both[0])[1], [value])
        return gradients(parent.with_values(given), [value])

    assert_close(mode(step)(), gradients(lambda x: twin(x, True), twin.trainable_variables[:1]), 1e-4)


@both_modes
def test_a_draw_that_cannot_be_repeated(mode):
    model = template(lambda x: tf.nn.dropout(x * get_variable("w", [3]), 0.5))
    tf.recompute_grad(model)(ROWS)  # Without a gradient nothing is wrong.
    with pytest.raises(TemplateError, match="cannot draw again"):
        mode(gradients)(tf.recompute_grad(model), model.variables)


@both_modes
def test_the_advice_for_dropout(mode):
    model = template(
        lambda x: keras.layers.Dropout(0.5)(x * get_variable("w", [64], initializer="ones"), training=True)
    )

    def step():
        with tf.GradientTape() as tape:
            y = tf.recompute_grad(model)(tf.ones([64]))
        return y, tape.gradient(y, model.named_variables["w"])

    if not KERAS_3:
        keras.backend.experimental.enable_tf_random_generator()
    try:
        y, gradient = mode(step)()
    finally:
        if not KERAS_3:
            keras.backend.experimental.disable_tf_random_generator()
    assert np.array_equal(y, gradient) and 0 < np.count_nonzero(y) < 64


def test_nothing_outlives_the_tape():
    model = template(lambda x: x * get_variable("w", [3]))
    model(ROWS)
    value = tf.ones(3) * 2
    gradients(tf.recompute_grad(model.with_values({"w": value})), [value])
    reference, value = weakref.ref(value), None
    gc.collect()
    assert reference() is None


@both_modes
def test_a_value_that_is_used_inside_and_then_outside(mode):
    child = template("child")(lambda x: x * get_variable("w", []))
    model, w = template(lambda x: child(tf.recompute_grad(child)(x))), tf.constant(0.5)
    model(ROWS)
    assert_close(mode(gradients)(model.with_values({"child/w": w}), [w]), gradients(lambda x: x * w * w, [w]))
