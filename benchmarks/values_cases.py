"""The rows for `with_values` and `apply`."""

import functools
from typing import Any

import tensorflow as tf

from templates import template

from .compiled_cases import inline_mlp, mlp
from .rows import Cases, Peer, on
from .timing import Work

keras = tf.keras
CASES = Cases()


def ours(method: str, model: Any, x: tf.Tensor) -> tuple[Work, list[tf.Tensor]]:
    """The function is made anew for each call, as it is where the values change."""
    model.build(x)
    values = {path: tf.identity(variable) for path, variable in model.select().items()}
    if method == "apply":
        return lambda: model.apply(values, x)[0], list(values.values())
    return lambda: model.with_values(values)(x), list(values.values())


def with_gradients(work: Work, sources: list[tf.Tensor]) -> Work:
    def gradients() -> Any:
        with tf.GradientTape() as tape:
            tape.watch(sources)
            result = work()
        return tape.gradient(result, sources)

    return gradients


def compiled(method: str, shape: list[int], width: int, is_taped: bool, goal: str) -> list[Any]:
    x = tf.random.normal(shape)
    built = keras.Sequential([keras.Input(shape[1:]), keras.layers.Dense(width, "relu"), keras.layers.Dense(4)])
    weights = [tf.identity(weight) for weight in built.trainable_variables]
    stateless = tf.function(lambda weights, x: built.stateless_call(weights, [], x)[0])
    rivals = [
        ours(method, template(compile=True)(functools.partial(mlp, width=width)), x),
        (on(stateless, weights, x), weights),
    ]
    our_work, their_work = (with_gradients(*rival) if is_taped else rival[0] for rival in rivals)
    return [our_work, Peer("`tf.function` of `stateless_call`", their_work, goal)]


def eager(method: str, function: Any) -> list[Any]:
    x, model = tf.ones([8, 32]), template(function)
    return [ours(method, model, x)[0], Peer("a plain call", on(model, x), "0.67x")]


for method in ("with_values", "apply"):
    for size, shape, width, goal in [("small", [8, 32], 32, "5x"), ("large", [256, 512], 1024, "1x")]:
        for tape in ("", " under a tape"):
            title = f"`{method}`, {size} MLP, `compile=True`{tape}"
            CASES[title] = functools.partial(compiled, method, shape, width, bool(tape), goal)
    CASES[f"`{method}`, small MLP, eager"] = functools.partial(eager, method, mlp)
    CASES[f"`{method}`, inline Keras MLP, eager"] = functools.partial(eager, method, inline_mlp)
