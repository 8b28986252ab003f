"""Keras's less common variables, and other backends. The oracle is plain Keras."""

import os

import numpy as np
import pytest
import tensorflow as tf
from keras_support import X, fitted, keras_2_only, keras_3_only, layers, needs_keras_files, ones
from support import KERAS_3, assert_close, keras, python

from templates import TemplateError, as_layer, get_variable, make_template, template
from templates._compat.keras import keras_state
from templates._engine.run import WATCHER

# Less common variables


@keras_3_only
def test_float8():
    def make():
        return ones(2, dtype="float8_from_float32")

    ours, theirs = (
        keras.Sequential([keras.Input([3]), each]) for each in (as_layer(template(lambda x: make()(x))), make())
    )
    assert_close(fitted(ours, X, X[:, :2]), fitted(theirs, X, X[:, :2]))
    assert_close(ours.get_weights(), theirs.get_weights())


@keras_3_only
def test_stateless_scope():
    def inside(x):
        with keras.StatelessScope():
            return ones()(x)

    with pytest.raises(TemplateError, match="builds under keras"):
        template(inside)(X)
    with keras.StatelessScope(), pytest.raises(TemplateError, match="StatelessScope cannot replace"):
        template(lambda x: ones()(x))(X)
    assert keras_state.watch_layers(WATCHER) is None  # No layer counts as running after the refusal.


@keras_3_only
@pytest.mark.parametrize("body", ["tf.keras.layers.Dense(2)(x)", "x * tf.keras.Variable(2.0, name='gain')"])
def test_another_backend(monkeypatch, body):
    """Without jax the import is refused. One environment has it, and there the call is."""
    monkeypatch.setitem(os.environ, "KERAS_BACKEND", "jax")
    program = f"""
try:
    import tensorflow as tf, templates
    templates.template(lambda x: {body})(tf.ones([1, 3]).numpy())
except (ImportError, ValueError) as error:
    print(error)
"""
    assert "Set KERAS_BACKEND=tensorflow" in python("-c", program)


def remembering(x):
    tf.Variable("hello", trainable=False, name="text")
    tf.Variable(tf.zeros([0]), shape=[None], trainable=False, name="seen")
    return x * get_variable("w", [])


@needs_keras_files
def test_strings_and_unknown_dimensions_are_saved(tmp_path):
    nets = [make_template("net", remembering) for _ in range(2)]
    first, second = (keras.Sequential([keras.Input([3]), as_layer(net)]) for net in nets)
    nets[0].load({"text": "bye\0", "seen": [1.0, 2.0], "w": 3.0})
    first.save_weights(str(tmp_path / "m.weights.h5"))
    second.load_weights(str(tmp_path / "m.weights.h5"))
    assert [np.asarray(variable.numpy(), object).tolist() for variable in nets[1].variables] == [b"bye\0", [1, 2], 3]
    assert len(second.trainable_weights) == 1


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no variables of its own, which need a known shape")
def test_a_trainable_variable_of_unknown_shape():
    layer = as_layer(template(lambda x: x * tf.Variable([1.0], shape=[None])))
    with pytest.raises(TemplateError, match="Give it a fixed shape, or pass trainable=False"):
        layer(X), layer.weights


@keras_2_only
def test_add_weight_in_a_decorated_call():
    class Scale(layers.Layer):
        @template
        def call(self, x):
            w, b = (
                self.add_weight(name=name, initializer="ones", regularizer=keras.regularizers.L2(1.0)) for name in "wb"
            )
            return x * w + b

    layer = Scale()
    assert [(layer(X), float(sum(layer.losses)), len(layer.weights))[1:] for _ in range(3)] == [(2.0, 2)] * 3


@needs_keras_files
def test_a_model_that_is_loaded_and_frozen_in_the_body(tmp_path):
    def backbone():
        return keras.Model(a := keras.Input([3]), ones(name="d")(a))

    @template
    def features(x):
        net = backbone()
        net.load_weights(file)
        net.trainable = False
        return net(x)

    backbone().save_weights(file := str(tmp_path / "net.weights.h5"))
    assert_close(features(X), np.array([[6.0], [1.0]]))
    assert features.trainable_variables == []
    # Keras 3 puts the message in an error of its own.
    with pytest.raises(ValueError, match=r"once\(function\)"):
        features(X)
