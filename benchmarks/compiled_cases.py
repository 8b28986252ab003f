"""The rows for `compile=True`. In each, `tf.function` gets a template of the same function."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from templates import get_variable, template

from .rows import Cases, Peer, on
from .timing import Work

keras = tf.keras
FUNCTION = "`tf.function`"
CASES = Cases()
case = CASES.add


def lstm(x: tf.Tensor, state: tuple[tf.Tensor, tf.Tensor], get: Callable[..., Any] = get_variable) -> Any:
    gates = tf.concat([x, state[0]], 1) @ get("w", [64, 128]) + get("b", [128])
    write, keep, show, new = tf.split(gates, 4, 1)
    memory = tf.sigmoid(keep) * state[1] + tf.sigmoid(write) * tf.tanh(new)
    return tf.sigmoid(show) * tf.tanh(memory), memory


def mlp(x: tf.Tensor, width: int = 32, dropout: float = 0.0, seed: int | None = None) -> tf.Tensor:
    hidden = tf.nn.relu(x @ get_variable("w1", [x.shape[-1], width]) + get_variable("b1", [width]))
    if dropout:
        hidden = tf.nn.dropout(hidden, dropout, seed=seed)
    return hidden @ get_variable("w2", [width, 4]) + get_variable("b2", [4])


def keras_layers() -> list[Any]:
    return [keras.layers.Dense(32, "relu"), keras.layers.Dense(4)]


def inline_mlp(x: tf.Tensor) -> tf.Tensor:
    for layer in keras_layers():
        x = layer(x)
    return x


def compiled_step(option: str) -> list[Any]:
    row = tf.ones([1, 32])
    ours, theirs = template(**{option: True})(lstm), tf.function(template(lstm), jit_compile=option == "jit_compile")
    return [on(ours, row, (row, row)), Peer(FUNCTION, on(theirs, row, (row, row)), "5x" * (option == "compile"))]


CASES["LSTM step, `compile=True`"] = functools.partial(compiled_step, "compile")
CASES["LSTM step, `jit_compile=True`"] = functools.partial(compiled_step, "jit_compile")


@case("inline Keras MLP, `compile=True`")
def _() -> list[Any]:
    x, built = tf.ones([8, 32]), keras.Sequential([keras.Input([32]), *keras_layers()])
    return [
        on(template(compile=True)(inline_mlp), x),
        Peer("`tf.function` of its template", on(tf.function(template(inline_mlp)), x), "5x"),
        Peer("`tf.function` of a Keras model", on(tf.function(built), x), "5x"),
    ]


@case("eight large parallel branches, `compile=True`")
def _() -> list[Any]:
    def branches(x: tf.Tensor) -> tf.Tensor:
        return tf.add_n([tf.reduce_max(tf.cumsum(x * get_variable(f"w{index}", []))) for index in range(8)])

    x = tf.ones([200_000])
    return [on(template(compile=True)(branches), x), Peer(FUNCTION, on(tf.function(template(branches)), x), "1x")]


def under_a_tape(function: Callable[..., Any], shape: list[int], goal: str = "", **options: Any) -> list[Any]:
    def step(model: Any, wrap: Callable[[Any], Any] = lambda model: model) -> Work:
        x = tf.random.normal(shape)
        model.build(x)
        variables, call = model.trainable_variables, wrap(model)

        def gradients() -> Any:
            with tf.GradientTape(**options) as tape:
                value = call(x)
            return tape.gradient(value, variables)

        return gradients

    def loss(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.square(function(x)))

    return [step(template(compile=True)(loss)), Peer(FUNCTION, step(template(loss), tf.function), goal)]


for title, work in {
    "small MLP": lambda: under_a_tape(mlp, [8, 32], "2.5x"),
    "small MLP with dropout": lambda: under_a_tape(functools.partial(mlp, dropout=0.1), [8, 32], "2.5x"),
    "small MLP with seeded dropout": lambda: under_a_tape(functools.partial(mlp, dropout=0.1, seed=1), [8, 32]),
    "inline Keras MLP": lambda: under_a_tape(inline_mlp, [8, 32], "2.5x"),
    "large MLP": lambda: under_a_tape(functools.partial(mlp, width=1024), [256, 512], "1x"),
}.items():
    CASES[f"{title} and its gradients, `compile=True` under a tape"] = work
CASES["small MLP and its gradients, `compile=True` under a persistent tape"] = functools.partial(
    under_a_tape, mlp, [8, 32], persistent=True
)


def any_batch_size(function: Callable[..., Any], sizes: range, goal: str, dtype: type = np.float32) -> list[Any]:
    spec = tf.TensorSpec([None, 4])
    ours = template(compile=True, input_signature=[spec])(function)
    uncompiled = template(function)
    theirs = tf.function(lambda x: uncompiled(x), input_signature=[spec])
    batches = [np.random.rand(size, 4).astype(dtype) for size in np.random.permutation(sizes)]

    def in_turn(model: Callable[..., Any]) -> Work:
        return lambda: [model(batch) for batch in batches]

    return [in_turn(ours), Peer("`tf.function` with an input signature", in_turn(theirs), goal)]


for title, work in {
    "small MLP on all of 100 batch sizes": lambda: any_batch_size(mlp, range(1, 101), "4x"),
    "inline Keras MLP on all of 100 batch sizes": lambda: any_batch_size(inline_mlp, range(1, 101), "4x"),
    "small MLP on all of 100 batch sizes in float64": lambda: any_batch_size(mlp, range(1, 101), "4x", np.float64),
    "small MLP on all of 100 batch sizes up to 50,000": lambda: any_batch_size(mlp, range(500, 50_001, 500), "1x"),
}.items():
    CASES[f"{title}, NumPy inputs, `compile=True`"] = work


def unrolled(function: Callable[..., Any], with_gradients: bool) -> list[Any]:
    def first_run(is_ours: bool) -> None:
        model = template(compile=is_ours)(function)
        step = model if is_ours else tf.function(model)

        @tf.function
        def steps(x: tf.Tensor) -> Any:
            with tf.GradientTape() as tape:
                for _ in range(100):
                    x = step(x)
            return tape.gradient(x, model.trainable_variables) if with_gradients else x

        steps(tf.ones([8, 4]))

    return [on(first_run, True), Peer("an inner `tf.function`", on(first_run, False), "1x")]


for title, work in {
    "small MLP": lambda: unrolled(mlp, False),
    "inline Keras MLP": lambda: unrolled(inline_mlp, False),
    "inline Keras MLP, with gradients": lambda: unrolled(inline_mlp, True),
}.items():
    CASES[f"first run of 100 unrolled calls, `compile=True`: {title}"] = work
