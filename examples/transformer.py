"""Trains a small character transformer, written as plain functions. Prints its summary, and plots its attention."""

import argparse
import os
import pathlib

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import numpy as np
import tensorflow as tf
from char_rnn import read_text
from matplotlib.figure import Figure
from tqdm import trange

from templates import expose, get_variable, scope, stacked, template

layers = tf.keras.layers
BLOCKS, HEADS, WIDTH, WINDOW, BATCH = 3, 4, 64, 32, 32


def attention(x: tf.Tensor) -> tf.Tensor:
    parts = layers.EinsumDense("btw,wphd->btphd", (None, 3, HEADS, WIDTH // HEADS), name="qkv")(x)
    query, key, value = tf.unstack(parts, axis=2)
    scores = tf.einsum("bqhd,bkhd->bhqk", query, key) / (WIDTH // HEADS) ** 0.5
    is_future = 1 - tf.linalg.band_part(tf.ones_like(scores), -1, 0)
    maps = expose(tf.nn.softmax(scores - 1e9 * is_future), "maps")
    mixed = tf.einsum("bhqk,bkhd->bqhd", maps, value)
    return layers.EinsumDense("bthd,hdw->btw", (None, WIDTH), name="out")(mixed)


def block(x: tf.Tensor) -> tf.Tensor:
    with scope("attention"):
        x += attention(layers.LayerNormalization(name="norm")(x))
    with scope("mlp"):
        hidden = layers.Dense(4 * WIDTH, "relu", name="up")(layers.LayerNormalization(name="norm")(x))
        return x + layers.Dense(WIDTH, name="down")(hidden)


@template
def transformer(ids: tf.Tensor, alphabet_size: int) -> tf.Tensor:
    """Logits for the character after each of `ids`, which are [batch, time]."""
    x = layers.Embedding(alphabet_size, WIDTH)(ids) * WIDTH**0.5
    x += get_variable("positions", [WINDOW, WIDTH])[: ids.shape[1]]
    x = stacked(block, BLOCKS)(x)
    return layers.Dense(alphabet_size, name="logits")(layers.LayerNormalization(name="norm")(x))


def loss_on(windows: tf.Tensor, alphabet_size: int) -> tf.Tensor:
    logits = transformer(windows[:, :-1], alphabet_size)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(windows[:, 1:], logits))


def windows_of(ids: np.ndarray, starts: np.ndarray) -> tf.Tensor:
    return tf.constant(ids[starts[:, None] + np.arange(WINDOW + 1)], tf.int32)


def train(ids: np.ndarray, alphabet_size: int, steps: int) -> None:
    optimizer = tf.keras.optimizers.Adam(tf.keras.optimizers.schedules.CosineDecay(0.005, steps))

    @tf.function
    def train_step(windows: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = loss_on(windows, alphabet_size)
        variables = transformer.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
        return loss

    random = np.random.default_rng(0)
    for _ in (progress := trange(steps, desc="training", mininterval=1)):
        loss = train_step(windows_of(ids, random.integers(len(ids) - WINDOW, size=BATCH)))
        progress.set_postfix(loss=f"{loss:.2f}", refresh=False)


def plot(file: pathlib.Path, ids: np.ndarray, alphabet: np.ndarray) -> None:
    _, outputs = transformer.with_outputs("*/maps")(tf.constant([ids], tf.int32), len(alphabet))
    letters = [letter if letter.strip() else "·" for letter in map(chr, alphabet[ids])]
    figure = Figure(figsize=(3.2 * HEADS + 1, 3.5 * BLOCKS), layout="constrained")
    grid = figure.subplots(BLOCKS, HEADS)
    for number, (row, maps) in enumerate(zip(grid, outputs["block/attention/maps"])):
        for head, axes in enumerate(row):
            image = axes.imshow(maps[0, head], cmap="Blues", vmin=0, vmax=1)
            axes.set_title(f"block {number}, head {head}", fontsize=10)
            axes.set_xticks(range(len(ids)), letters, fontfamily="monospace", fontsize=8)
            axes.set_yticks(range(len(ids)), letters, fontfamily="monospace", fontsize=8)
            axes.tick_params(length=0)
    figure.supxlabel("the character that is attended to")
    figure.supylabel("the character that attends")
    figure.colorbar(image, ax=grid, label="attention weight", shrink=0.5)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=pathlib.Path, help="a UTF-8 text file (default: Python's help topics)")
    parser.add_argument("--steps", type=int, default=1000, help="training steps (default: %(default)s)")
    parser.add_argument("--plot", type=pathlib.Path, default="attention.png", help="the plot (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if not arguments.plot.parent.is_dir():
        parser.error(f"there is no folder {arguments.plot.parent} for the plot")
    try:
        text = " ".join(read_text(arguments.file).split())
    except (OSError, ValueError) as error:
        parser.error(str(error))
    alphabet, ids = np.unique(np.frombuffer(text.encode("utf-32-le"), np.uint32), return_inverse=True)
    training, held_out = np.split(ids, [len(ids) * 9 // 10])
    if len(held_out) <= WINDOW:
        parser.error("the text is mostly white space")

    tf.keras.utils.set_random_seed(0)
    print(transformer.summary(tf.TensorSpec([None, WINDOW], tf.int32), len(alphabet)), flush=True)
    train(training, len(alphabet), arguments.steps)

    windows = windows_of(held_out, np.arange(0, len(held_out) - WINDOW, WINDOW)[:200])
    counts = np.bincount(training, minlength=len(alphabet)) + 1
    baseline = -np.log(counts / counts.sum())[windows[:, 1:]].mean()
    print(f"held-out loss {loss_on(windows, len(alphabet)):.2f}, unigram baseline {baseline:.2f} (nats per character)")
    plot(arguments.plot, held_out[:24], alphabet)
    print(f"saved {arguments.plot}")


if __name__ == "__main__":
    main()
