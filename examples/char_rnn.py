"""Trains a character LSTM, written as a plain function, and samples from it."""

import argparse
import os
import pathlib
import pydoc_data.topics

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import numpy as np
import tensorflow as tf
from tqdm import trange

from templates import get_variable, template

UNITS, WINDOW, BATCH = 192, 48, 32
FEWEST_CHARACTERS, MOST_BYTES, LARGEST_ALPHABET = 1000, 50_000_000, 2000

State = tuple[tf.Tensor, tf.Tensor]


def dense(x: tf.Tensor, units: int, name: str) -> tf.Tensor:
    return x @ get_variable(f"{name}/w", [x.shape[-1], units]) + get_variable(f"{name}/b", [units], initializer="zeros")


def lstm_cell(x: tf.Tensor, state: State) -> State:
    write, keep, show, new = tf.split(dense(tf.concat([x, state[0]], 1), 4 * UNITS, "lstm"), 4, axis=1)
    memory = tf.sigmoid(keep + 1) * state[1] + tf.sigmoid(write) * tf.tanh(new)
    return tf.sigmoid(show) * tf.tanh(memory), memory


@template
def char_rnn(ids: tf.Tensor, state: State, alphabet_size: int) -> tuple[tf.Tensor, State]:
    """Logits for the character after each of `ids`, which are [time, batch]."""
    inputs = tf.gather(get_variable("embedding", [alphabet_size, 48]), ids)

    def step(time: tf.Tensor, state: State, outputs: tf.TensorArray) -> tuple[tf.Tensor, State, tf.TensorArray]:
        state = lstm_cell(inputs[time], state)
        return time + 1, state, outputs.write(time, state[0])

    length = tf.shape(ids)[0]
    _, state, outputs = tf.while_loop(
        lambda time, *_: time < length, step, (0, state, tf.TensorArray(tf.float32, length))
    )
    return dense(outputs.stack(), alphabet_size, "logits"), state


def zero_state(batch: int) -> State:
    return tf.zeros([batch, UNITS]), tf.zeros([batch, UNITS])


def loss_on(windows: tf.Tensor, alphabet_size: int) -> tf.Tensor:
    logits, _ = char_rnn(windows[:-1], zero_state(windows.shape[1]), alphabet_size)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(windows[1:], logits))


def windows_of(ids: np.ndarray, starts: np.ndarray) -> tf.Tensor:
    return tf.constant(ids[np.arange(WINDOW + 1)[:, None] + starts], tf.int32)


def train(ids: np.ndarray, alphabet_size: int, steps: int) -> None:
    optimizer = tf.keras.optimizers.Adam(tf.keras.optimizers.schedules.CosineDecay(0.01, steps))

    @tf.function
    def train_step(windows: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = loss_on(windows, alphabet_size)
        variables = char_rnn.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
        return loss

    random = np.random.default_rng(0)
    for _ in (progress := trange(steps, desc="training", mininterval=1)):
        loss = train_step(windows_of(ids, random.integers(len(ids) - WINDOW, size=BATCH)))
        progress.set_postfix(loss=f"{loss:.2f}", refresh=False)


def sample(first: int, alphabet_size: int, length: int = 300) -> list[int]:
    ids, state = [first], zero_state(1)
    for _ in range(length):
        logits, state = char_rnn(tf.constant([ids[-1:]]), state, alphabet_size)
        ids.append(int(tf.random.categorical(logits[0] / 0.7, 1)[0, 0]))
    return ids


def read_text(file: pathlib.Path | None) -> str:
    if file is None:
        return "\n".join(pydoc_data.topics.topics.values())
    if file.stat().st_size > MOST_BYTES:
        raise ValueError(f"{file} has more than {MOST_BYTES:,} bytes; train on a part of it")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    if len(text) < FEWEST_CHARACTERS:
        raise ValueError(f"{file} has {len(text)} characters; training needs at least {FEWEST_CHARACTERS:,}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=pathlib.Path, help="a UTF-8 text file (default: Python's help topics)")
    parser.add_argument("--steps", type=int, default=600, help="training steps (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        text = read_text(arguments.file)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    alphabet, ids = np.unique(np.frombuffer(text.encode("utf-32-le"), np.uint32), return_inverse=True)
    if len(alphabet) > LARGEST_ALPHABET:
        parser.error(f"the text has {len(alphabet):,} different characters; the limit is {LARGEST_ALPHABET:,}")
    training, held_out = np.split(ids, [len(ids) * 9 // 10])

    train(training, len(alphabet), arguments.steps)

    windows = windows_of(held_out, np.arange(0, len(held_out) - WINDOW, WINDOW)[:1000])
    counts = np.bincount(training, minlength=len(alphabet)) + 1
    baseline = -np.log(counts / counts.sum())[windows[1:]].mean()
    print(
        f"held-out loss {loss_on(windows, len(alphabet)):.2f}, unigram baseline {baseline:.2f} (nats per character)\n"
    )
    print("".join(map(chr, alphabet[sample(int(ids[0]), len(alphabet))])))


if __name__ == "__main__":
    main()
