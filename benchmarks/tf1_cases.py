"""TF1 models to time. They need `TF_USE_LEGACY_KERAS=1`, and so a process of their own."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_slim as slim

from templates import get_variable, make_template, scope, template

from .rows import THEIRS, Peer, on

v1 = tf.compat.v1
ZEROS = tf.zeros_initializer()


def convolutional_net(images: tf.Tensor) -> tf.Tensor:
    # slim's own batch normalization does not run on the newest TensorFlow.
    with slim.arg_scope(
        [slim.conv2d],
        normalizer_fn=v1.layers.batch_normalization,
        weights_regularizer=slim.l2_regularizer(1e-4),
    ):
        x = slim.conv2d(images, 8, 3, scope="stem")
        for block in range(3):
            with v1.variable_scope(f"block_{block}"):
                x += slim.conv2d(slim.conv2d(x, 8, 3), 8, 3, activation_fn=None)
                x = slim.max_pool2d(tf.nn.relu(x), 2)
    return slim.fully_connected(tf.reduce_mean(x, [1, 2]), 10, activation_fn=None, scope="logits")


def recurrent_model(sequence: tf.Tensor) -> tf.Tensor:
    state = tf.zeros([sequence.shape[0], 32])
    for x in tf.unstack(sequence, axis=1):
        with v1.variable_scope("step", reuse=v1.AUTO_REUSE):
            both = tf.concat([v1.layers.dense(x, 32, tf.nn.elu, name="embed"), state], 1)
            gate = v1.layers.dense(both, 32, tf.sigmoid, name="gate")
            state = gate * state + (1 - gate) * v1.layers.dense(both, 32, tf.tanh, name="candidate")
    return v1.layers.dense(state, 4)


def perceptron(x: tf.Tensor) -> tf.Tensor:
    for _ in range(6):
        x = v1.layers.dense(x, 32, tf.nn.relu, kernel_regularizer=tf.nn.l2_loss)
    return x


def eager(model: Callable[..., Any], shape: list[int]) -> list[Any]:
    x = tf.ones(shape)
    return [on(make_template("ours", model), x), Peer(THEIRS, on(v1.make_template("theirs", model), x), "1.05x")]


def compiled(model: Callable[..., Any], shape: list[int]) -> list[Any]:
    x, theirs = tf.ones(shape), v1.make_template("theirs", model)
    theirs(x)
    return [
        on(template(compile=True)(model), x),
        Peer(f"{THEIRS}, eager", on(theirs, x)),
        Peer(f"{THEIRS} in a `tf.function`", on(tf.function(theirs), x)),
    ]


def with_outputs() -> list[Any]:
    model, x = template(perceptron), tf.ones([8, 32])
    return [on(model.with_outputs(), x), Peer("a plain call", on(model, x))]


def nested(enter: Callable[..., Any], get: Callable[..., Any]) -> Callable[[], None]:
    """Eight blocks, each of three layers with two variables."""

    def layer(name: str) -> None:
        with enter(name):
            get("w", [2, 2], initializer=ZEROS)
            get("b", [2], initializer=ZEROS)

    def body() -> None:
        for block in range(8):
            with enter(f"block_{block}"):
                for name in ("attention", "expand", "project"):
                    layer(name)

    return body


def scopes(enter: Callable[..., Any], get: Callable[..., Any], goal: str) -> list[Any]:
    theirs = v1.make_template("theirs", nested(v1.variable_scope, v1.get_variable))
    return [make_template("ours", nested(enter, get)), Peer(THEIRS, theirs, goal)]


CASES: dict[str, Callable[[], list[Any]]] = {
    "slim convolutional net, eager": functools.partial(eager, convolutional_net, [2, 16, 16, 3]),
    "slim convolutional net, `compile=True`": functools.partial(compiled, convolutional_net, [2, 16, 16, 3]),
    "recurrent model on `v1.layers`, eager": functools.partial(eager, recurrent_model, [2, 8, 16]),
    "recurrent model on `v1.layers`, `compile=True`": functools.partial(compiled, recurrent_model, [2, 8, 16]),
    "six unnamed `v1.layers.dense`, eager": functools.partial(eager, perceptron, [8, 32]),
    "`with_outputs` of six `v1.layers.dense`, eager": with_outputs,
    "32 nested `variable_scope`s with 48 variables": functools.partial(
        scopes, v1.variable_scope, v1.get_variable, "2.5x"
    ),
    "the same with `scope` and `templates.get_variable`": functools.partial(scopes, scope, get_variable, "10x"),
}
