"""`with_values`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
from stored_models import X, every_kind
from support import assert_close, both_modes, keras, v1

from templates import TemplateError, get_variable, once, template


def cube():
    model = template("cube")(lambda: get_variable("w", initializer=1.0, regularizer=tf.square) ** 3)
    model()
    return model


@both_modes
@pytest.mark.parametrize("options", [{}, {"compile": True}])
@pytest.mark.parametrize("convert", [tf.identity, tf.Variable, np.array])
def test_reaches_every_kind_and_leaves_the_template_alone(mode, options, convert):
    child = template("child", **options)(every_kind)
    model = template("model", **options)(lambda x: child(x))
    before = model(X)
    values = {path: convert(variable + 1) for path, variable in model.named_variables.items() if "head" not in path}
    changed = mode(model.with_values(values))(X)
    assert_close(model(X), before)
    model.load(values, strict=False)
    assert_close(changed, model(X), tolerance=1e-4)  # A graph may round otherwise.


@both_modes
def test_gradients_of_any_order(mode):
    model, w = cube(), tf.constant(2.0)
    with tf.GradientTape() as outer:
        outer.watch(w)
        with tf.GradientTape() as inner:
            inner.watch(w)
            y = mode(model.with_values({"w": w}))()
        slope = inner.gradient(y, w)
    assert_close([y, slope, outer.gradient(slope, w)], [8, 12, 12])


def test_threads():
    model = cube()
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda w: [model.with_values({"w": float(w)})(), model()], range(200))
    assert_close(list(results), [[w**3, 1] for w in range(200)])


@pytest.mark.parametrize(
    "values, message",
    [
        ({"ww": 1.0}, r"ww \(near match: w\)"),
        ({"w": tf.ones(2)}, r"float32 \(\).*float32 \(2,\)"),
        ({"w": tf.ones([], tf.float64)}, "float64"),
    ],
)
def test_bad_values(values, message):
    with pytest.raises(TemplateError, match=message):
        cube().with_values(values)


def test_unbuilt():
    with pytest.raises(TemplateError, match="first"):
        cube().clone().with_values({})


def captured_layer():
    layer = snt.Linear(3)
    return lambda x: layer(x)


def captured_function():
    inner = tf.function(lambda x: x * get_variable("w", []))
    return lambda x: inner(x)


def child_in_a_captured_function():
    inner = tf.function(template("child")(lambda x: x * tf.Variable(2.0)))
    return lambda x: inner(x)


def cached_by_the_function():
    cache = []

    def body(x):
        if not cache:
            cache.append(tf.Variable(2.0))
        return x * cache[0]

    return body


@pytest.mark.parametrize(
    "make",
    [
        captured_layer,
        captured_function,
        child_in_a_captured_function,
        cached_by_the_function,
        lambda: lambda x: once(lambda: keras.layers.Dense(3))(x),
        lambda: lambda x: tf.convert_to_tensor(v1.get_variable("w", [4], partitioner=v1.fixed_size_partitioner(2))),
    ],
)
def test_what_cannot_be_replaced_is_never_ignored(make):
    model = template("model")(make())
    model(X)
    with pytest.raises(TemplateError, match="cannot replace"):
        model.with_values({path: variable + 1 for path, variable in model.named_variables.items()})(X)


def test_a_function_made_on_each_call_is_no_obstacle():
    model = template("model")(lambda x: tf.vectorized_map(lambda row: row * tf.Variable(2.0, name="w"), x))
    model(X)
    assert_close([model.with_values({"w": 3.0})(X), model(X)], [3 * X, 2 * X])


def test_none_is_no_value():
    model = template("model")(lambda: tf.Variable(2.0, name="a") * tf.Variable(3.0, name="b"))
    model()
    with pytest.raises(TemplateError, match="got None for 'b'"):
        model.with_values({"a": 5.0, "b": None})
    assert_close(model.with_values({"a": 5.0})(), 15.0)


def test_keras_inputs_need_a_template_around_it():
    inner = template("inner")(lambda x: x * tf.Variable(2.0, name="w"))
    inner(X)
    x, replaced = keras.Input(X.shape[1:]), inner.with_values({"w": 3.0})
    with pytest.raises(TemplateError, match="Call it in another template"):
        replaced(x)
    outer = template("outer")(lambda x: replaced(x))
    assert_close(keras.Model(x, outer(x))(X), 3 * X)


@both_modes
@pytest.mark.parametrize("options", [{"embeddings_regularizer": "l2"}, {"dtype": "mixed_float16"}])
def test_weights_that_keras_regularizes_or_casts(mode, options):
    dense = {key.replace("embeddings", "kernel"): value for key, value in options.items()}

    @template
    def model():
        embedded = keras.layers.Embedding(2, 1, **options)(tf.constant([1]))
        return tf.cast(keras.layers.Dense(1, **dense)(embedded), tf.float32)

    def result_and_gradients():
        values = {"embedding/embeddings": tf.constant([[0.0], [2.0]]), "dense/kernel": tf.constant([[3.0]])}
        with tf.GradientTape() as tape:
            tape.watch(values)
            result = model.with_values(values)()
        return result, tape.gradient(result, list(values.values()))

    model()
    assert_close(mode(result_and_gradients)(), [tf.constant(each) for each in ([[6.0]], [[0.0], [3.0]], [[2.0]])])
