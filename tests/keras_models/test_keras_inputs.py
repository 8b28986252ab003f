"""A template that is called on a `keras.Input`. The oracle is plain Keras."""

import numpy as np
import pytest
import tensorflow as tf
from keras_support import X, fitted, ones
from support import KERAS_3, assert_close, keras

from templates import TemplateError, get_variable, template


@pytest.mark.parametrize("options", [{}, {"compile": True}])
@pytest.mark.parametrize("body", [lambda x: ones()(x), lambda x: x @ get_variable("w", [3, 1], initializer="ones")])
def test_siamese_towers(body, options):
    models = []
    for tower in (template("tower", **options)(body), ones()):
        a, b = keras.Input([3]), keras.Input([3])
        models.append(keras.Model([a, b], tower(a) + tower(b)))
    assert [(model.count_params(), sum(bool(layer.weights) for layer in model.layers)) for model in models] == [
        (3, 1)
    ] * 2
    assert_close(*(fitted(model, [X, 2 * X], X[:, :1]) for model in models))


@pytest.mark.parametrize(
    "call",
    [
        lambda net, a: net({"x": a}, 2),
        lambda net, a: net(inputs={"x": a}, units=2),
        lambda net, a: net({"x": a}, 2, False),
    ],
)
def test_the_ways_to_pass_an_input(call):
    net = template(lambda inputs, units, training=False: ones(units)(inputs["x"]))
    model = keras.Model(a := keras.Input([3]), call(net, a))
    assert_close(model(X), np.tile([[6.0], [1.0]], 2))
    assert len(model.trainable_weights) == 1


def test_inputs_and_numbers_in_any_order():
    mix = template(lambda a, k, b, by=1.0: ones()(a + k * b) * by)
    model = keras.Model([a := keras.Input([3]), b := keras.Input([3])], mix(a, 2.0, b, by=3.0))
    assert_close(model([X, X]), np.array([[54.0], [9.0]]))


def test_a_parent_and_its_child_in_one_model():
    child = template(lambda x: ones(kernel_regularizer="l2")(x))
    models = []
    for inner in (child, ones(kernel_regularizer="l2")):
        outer = template(lambda x: child(x)) if inner is child else keras.Sequential([inner])
        models.append(keras.Model(a := keras.Input([3]), outer(a) + inner(a)))
    assert [(model.count_params(), len(model.losses)) for model in models] == [(3, 1)] * 2
    assert_close(*(fitted(model, X, X[:, :1]) for model in models))


@pytest.mark.skipif(KERAS_3, reason="Keras 3 does not convert a layer's call with AutoGraph")
def test_an_if_on_a_tensor():
    @template
    def magnitude(x):
        if tf.reduce_sum(x) < 0:
            x = -x
        return x

    assert_close(keras.Model(a := keras.Input([3]), magnitude(a))(-X), X)


def test_an_input_that_is_no_argument():
    a = keras.Input([3])
    with pytest.raises(TemplateError, match="to the template as an argument"):
        template(lambda: ones()(a))()


def test_an_input_that_can_only_be_named():
    with pytest.raises(TemplateError, match="needs its first input by position"):
        template(lambda *, x: x)(x=keras.Input([3]))


def test_an_argument_that_keras_would_drop():
    with pytest.raises(TemplateError, match="passes training only to a function with such a parameter"):
        template(lambda x, **options: x)(keras.Input([3]), training=True)
