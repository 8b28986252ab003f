"""Meta-learning on sine waves with `with_values`, after MAML (Finn, Abbeel and Levine, 2017).

A network learns starting weights from which a few gradient steps on ten points fit a new wave.
"""

import argparse
import os
from collections.abc import Callable

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure
from tqdm import trange

from templates import get_variable, template

POINTS, TASKS_PER_STEP, INNER_STEPS, INNER_RATE = 10, 4, 3, 0.01

Function = Callable[[tf.Tensor], tf.Tensor]


@template
def network(x: tf.Tensor) -> tf.Tensor:
    for index, units in enumerate([40, 40, 1]):
        x = x @ get_variable(f"w{index}", [x.shape[-1], units]) + get_variable(
            f"b{index}", [units], initializer="zeros"
        )
        x = tf.nn.relu(x) if units > 1 else x
    return x


def random_wave() -> Function:
    amplitude, phase = tf.random.uniform([], 0.1, 5), tf.random.uniform([], 0, np.pi)
    return lambda x: amplitude * tf.sin(x - phase)


def random_points() -> tf.Tensor:
    return tf.random.uniform([POINTS, 1], -5, 5)


def error(model: Function, wave: Function, x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean((model(x) - wave(x)) ** 2)


def adapted(wave: Function, x: tf.Tensor) -> Function:
    """The network after a few gradient steps. Its variables do not change, and gradients reach them."""
    values = network.named_variables
    for _ in range(INNER_STEPS):
        with tf.GradientTape() as tape:
            tape.watch(values)
            loss = error(network.with_values(values), wave, x)
        gradients = tape.gradient(loss, values)
        values = {path: values[path] - INNER_RATE * gradients[path] for path in values}
    return network.with_values(values)


def meta_train(steps: int) -> None:
    optimizer = tf.keras.optimizers.Adam(0.003, clipnorm=10.0)

    @tf.function
    def step() -> None:
        with tf.GradientTape() as tape:
            waves = [random_wave() for _ in range(TASKS_PER_STEP)]
            loss = tf.add_n([error(adapted(wave, random_points()), wave, random_points()) for wave in waves])
        optimizer.apply_gradients(zip(tape.gradient(loss, network.trainable_variables), network.trainable_variables))

    for _ in trange(steps, desc="meta-training", mininterval=1):
        step()


def plot(file: str, grid: tf.Tensor) -> None:
    def wave(x: tf.Tensor) -> tf.Tensor:
        return 4 * tf.sin(x - 0.5)

    x = random_points()
    figure = Figure(figsize=(7, 4), layout="tight")
    axes = figure.subplots()
    axes.plot(grid, wave(grid), color="0.6", label="new wave")
    axes.plot(x, wave(x), "ko", label=f"its {POINTS} points")
    axes.plot(grid, network(grid), "--", label="before adaptation")
    axes.plot(grid, adapted(wave, x)(grid), label=f"after {INNER_STEPS} steps")
    axes.set(xlabel="x", ylabel="y")
    figure.legend(loc="upper center", ncols=4, frameon=False)
    axes.set_title(" ")
    figure.savefig(file, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000, help="meta-training steps (default: %(default)s)")
    parser.add_argument("--plot", default="maml.png", help="where to save the plot (default: %(default)s)")
    arguments = parser.parse_args()
    tf.keras.utils.set_random_seed(0)
    grid = tf.linspace(-5.0, 5.0, 200)[:, None]
    network.build(grid)
    meta_train(arguments.steps)

    waves = [random_wave() for _ in range(50)]
    before = np.mean([error(network, wave, grid) for wave in waves])
    after = np.mean([error(adapted(wave, random_points()), wave, grid) for wave in waves])
    print(f"error on {len(waves)} new waves: {before:.2f} before adaptation, {after:.2f} after")
    plot(arguments.plot, grid)
    print(f"saved {arguments.plot}")


if __name__ == "__main__":
    main()
