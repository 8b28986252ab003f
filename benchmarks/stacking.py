"""The rows for `stacked` and `ensemble`: `python -m benchmarks.stacking [words in a row's title]`.

Each model is trained with Adam in a `tf.function`, in a process of its own. The peer has the same Keras layers.
"""

import itertools
import json
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil
import tensorflow as tf

from templates import ensemble, stacked, template

from .timing import duration

layers = tf.keras.layers
Block = Callable[[tf.Tensor], tf.Tensor]
BLOCKS, MEMBERS, STEPS = 32, 16, 12


def transformer(width: int) -> tuple[list[Any], Block]:
    """The layers of one block, and the function that calls them."""
    first, second = layers.LayerNormalization(), layers.LayerNormalization()
    attend, up, down = layers.MultiHeadAttention(4, width // 4), layers.Dense(4 * width, "gelu"), layers.Dense(width)

    def call(x: tf.Tensor) -> tf.Tensor:
        normalized = first(x)
        x += attend(normalized, normalized)
        return x + down(up(second(x)))

    return [first, second, attend, up, down], call


def convolution(width: int) -> tuple[list[Any], Block]:
    parts = [layers.Conv1D(width, 3, padding="same"), layers.BatchNormalization(), layers.Activation("relu")]
    parts += [layers.Dropout(0.1), layers.Conv1D(width, 3, padding="same"), layers.BatchNormalization()]
    return parts, lambda x: x + chained(parts, x)


def mlp(width: int) -> tuple[list[Any], Block]:
    parts = [layers.Dense(width, "relu"), layers.Dense(width, "relu"), layers.Dense(1)]
    return parts, lambda x: chained(parts, x)


def chained(parts: list[Any], x: tf.Tensor) -> tf.Tensor:
    for layer in parts:
        x = layer(x, training=True)
    return x


def model_of(form: str, design: Any, x: tf.Tensor, width: int) -> tuple[Block, Callable[[], list[Any]]]:
    """A model, and a function that lists its variables."""
    if form != "keras":

        def block(x: tf.Tensor) -> tf.Tensor:
            return design(width)[1](x)

        repeated = ensemble(block, MEMBERS) if design is mlp else stacked(block, BLOCKS, recompute=form == "recompute")
        model = template("model")(lambda x: repeated(x))
        model.build(x)
        return model, lambda: model.trainable_variables
    blocks = [design(width) for _ in range(MEMBERS if design is mlp else BLOCKS)]

    def call(x: tf.Tensor) -> tf.Tensor:
        if design is mlp:
            return tf.stack([member(x) for _, member in blocks])
        for _, each in blocks:
            x = each(x)
        return x

    call(x[:1])  # Keras builds fastest eagerly.
    return call, lambda: [each for parts, _ in blocks for layer in parts for each in layer.trainable_variables]


def measure(form: str, design: str, shape: list[int]) -> dict[str, float]:
    x, process, sizes = tf.random.normal(shape), psutil.Process(), []

    def sample() -> None:
        while True:
            sizes.append(process.memory_info().rss)
            time.sleep(0.01)

    threading.Thread(target=sample, daemon=True).start()
    times = [time.perf_counter()]
    model, variables = model_of(form, globals()[design], x, shape[-1])
    optimizer = tf.keras.optimizers.Adam()
    optimizer.build(variables())

    @tf.function
    def step(x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x)))
        optimizer.apply_gradients(zip(tape.gradient(loss, variables()), variables()))
        return loss

    for _ in range(STEPS * (50 if design == "mlp" else 1)):
        float(step(x))
        times.append(time.perf_counter())
    later = statistics.median(after - before for before, after in itertools.pairwise(times[1:]))
    return {"first": times[1] - times[0], "later": later, "memory": max(sizes) - sizes[0]}


def in_a_process(*arguments: Any) -> dict[str, float]:
    command = [sys.executable, "-m", f"{__package__}.stacking", "--measure", json.dumps(arguments)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1])


# The form, what is measured, its text and its goal.
STACK_ROWS = [
    ("plain", "first", "until the first step ends", "6x"),
    ("plain", "later", "a later step", "0.8x"),
    ("recompute", "memory", "memory added with `recompute=True`", "5x"),
    ("recompute", "later", "a later step with `recompute=True`", ""),
]
ENSEMBLE_ROWS = [("plain", "first", "until the first step ends", "5x"), ("plain", "later", "a later step", "2x")]
MODELS = [
    ("transformer", [16, 64, 48]),
    ("transformer", [8, 96, 128]),
    ("convolution", [32, 128, 48]),
    ("convolution", [16, 256, 96]),
    ("mlp", [32, 24]),
    ("mlp", [64, 48]),
]


def main(words: list[str]) -> None:
    for design, shape in MODELS:
        kind, rows = (
            (f"`ensemble` of {MEMBERS}", ENSEMBLE_ROWS) if design == "mlp" else (f"{BLOCKS} `stacked`", STACK_ROWS)
        )
        title = f"{kind}, {design} on {shape}"
        if all(word in title for word in words):
            found = {form: in_a_process(form, design, shape) for form in ("keras", *dict.fromkeys(r[0] for r in rows))}
            for form, key, text, goal in rows:
                ours, theirs = found[form][key], found["keras"][key]
                shown = (lambda size: f"{size / 1e6:,.0f} MB") if key == "memory" else duration
                cells = (f"{title}: {text}", shown(ours), "Keras layers", shown(theirs), f"{theirs / ours:.2f}x", goal)
                print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(*json.loads(sys.argv[2]))))
    else:
        main(sys.argv[1:])
