"""An error in a traced template shows the user's lines, and is still the same exception."""

import traceback

import pytest
import tensorflow as tf
from support import keras

from templates import make_template, template


class OwnError(Exception):
    def __init__(self, first, second):
        super().__init__(first, second)


def helper(x, error):
    if tf.reduce_sum(x) > 0:
        if error:
            raise error
        x = tf.identity(
            tf.add(x, tf.ones([3])),
        )
    return x


def block(x, error):
    return helper(x, error)


class Host(keras.layers.Layer):
    def __init__(self, child, error):
        super().__init__()
        self.run = lambda x: child(x, error)

    def call(self, x):
        return self.run(x)


def traced_step(function):
    @tf.function
    def step(x):
        return function(x)

    return step


WAYS = {
    "function": lambda body: tf.function(template(body)),
    "step": lambda body: traced_step(template(body)),
    "compiled": template(compile=True),
    "build": lambda body: template(body).build,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("error", [None, KeyError("k"), OwnError(1, 2)], ids=["shape", "key", "own"])
def test_the_users_lines_are_shown_in_order(way, error):
    def model(x):
        return make_template("block", block)(x, error)

    with pytest.raises(type(error) if error else ValueError) as caught:
        WAYS[way](model)(tf.ones([4]))
    assert error is None or caught.value is error
    frames = [frame for frame in traceback.extract_tb(caught.value.__traceback__) if frame.filename == __file__]
    expected = [("step", "return function(x)")] * (way == "step") + [
        ("model", 'return make_template("block", block)(x, error)'),
        ("block", "return helper(x, error)"),
        ("helper", "if tf.reduce_sum(x) > 0:"),
        *[("helper", line) for line in (["if error:", "raise error"] if error else ["tf.add(x, tf.ones([3])),"])],
    ]
    assert [(frame.name, frame.line) for frame in frames[1:]][: len(expected)] == expected


def test_under_a_keras_layer():
    with pytest.raises(ValueError) as caught:
        tf.function(Host(template(block), None))(tf.ones([4]))
    assert "tf.add(x, tf.ones([3]))," in "".join(traceback.format_exception(caught.value))
