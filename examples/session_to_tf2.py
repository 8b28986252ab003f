"""Trains a convolutional net in a TF1 `Session`, then goes on from its checkpoint in TF2 with the same losses.

The net has batch normalization, L2 and moving averages of its weights. Its code is the same in both halves.
"""

import os
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import numpy as np
import tensorflow as tf

from templates import make_template, template

v1 = tf.compat.v1
STEPS_BEFORE, STEPS_AFTER, SIDE, DIRECTIONS = 40, 5, 12, 4

Batch = tuple[np.ndarray, np.ndarray]


def stripes(seed: int, count: int = 32) -> Batch:
    """Noisy stripes, labelled with their direction."""
    random = np.random.default_rng(seed)
    labels = random.integers(DIRECTIONS, size=count)
    angles, (rows, columns) = labels[:, None, None] * np.pi / DIRECTIONS, np.mgrid[:SIDE, :SIDE]
    waves = np.sin(rows * np.sin(angles) + columns * np.cos(angles) + random.uniform(0, 7, (count, 1, 1)))
    return (waves + random.normal(size=waves.shape))[..., None].astype(np.float32), labels.astype(np.int64)


# The model, as a TF1 script has it.


def l2(weights: tf.Tensor) -> tf.Tensor:
    return 1e-3 * tf.nn.l2_loss(weights)


def normalize(x: tf.Tensor, training: bool) -> tf.Tensor:
    size, zeros, ones = x.shape[-1:], v1.zeros_initializer(), v1.ones_initializer()
    offset, scale = v1.get_variable("beta", size, initializer=zeros), v1.get_variable("gamma", size, initializer=ones)
    moving = [
        v1.get_variable("moving_mean", size, initializer=zeros, trainable=False),
        v1.get_variable("moving_variance", size, initializer=ones, trainable=False),
    ]
    if not training:
        return tf.nn.batch_normalization(x, *moving, offset, scale, 1e-3)
    moments = tf.nn.moments(x, [0, 1, 2])
    with tf.control_dependencies([old.assign_sub(0.2 * (old - new)) for old, new in zip(moving, moments)]):
        return tf.nn.batch_normalization(x, *moments, offset, scale, 1e-3)


def cross_entropy(x: tf.Tensor, labels: tf.Tensor, training: bool) -> tf.Tensor:
    for channels in (8, 16):
        with v1.variable_scope(None, default_name="conv"):
            kernel = v1.get_variable("kernel", [3, 3, x.shape[-1], channels], regularizer=l2)
            x = tf.nn.relu(normalize(tf.nn.conv2d(x, kernel, 2, "SAME"), training))
    logits = tf.reduce_mean(x, [1, 2]) @ v1.get_variable("logits", [16, DIRECTIONS], regularizer=l2)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def in_a_session(checkpoint: str) -> list[float]:
    """Saves on the way. Returns the losses after that, and then the test loss of the averaged weights."""
    with tf.Graph().as_default(), v1.Session() as session:
        inputs = v1.placeholder(tf.float32, [None, SIDE, SIDE, 1]), v1.placeholder(tf.int64, [None])
        with v1.variable_scope("net"):
            loss = cross_entropy(*inputs, training=True) + v1.losses.get_regularization_loss()
        with v1.variable_scope("net", reuse=True):
            test_loss = cross_entropy(*inputs, training=False)
        descend = v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
        averages = tf.train.ExponentialMovingAverage(0.8)
        with tf.control_dependencies([descend]):
            train = averages.apply(v1.trainable_variables())

        def step(seed: int) -> float:
            return session.run([loss, train], {inputs: stripes(seed)})[0]

        session.run(v1.global_variables_initializer())
        for seed in range(STEPS_BEFORE):
            step(seed)
        v1.train.Saver().save(session, checkpoint)
        losses = [step(STEPS_BEFORE + seed) for seed in range(STEPS_AFTER)]
        session.run([weights.assign(averages.average(weights)) for weights in v1.trainable_variables()])
        return [*losses, session.run(test_loss, {inputs: stripes(1000, 256)})]


# The same in TF2.


def in_tf2(checkpoint: str, compile: bool) -> list[float]:
    net = make_template("net", cross_entropy)

    # With an empty name it adds nothing to the variables' names. The optimizer's slots and the averages are made
    # inside it, so they are its variables too, and are loaded with the rest.
    @template("", compile=compile)
    def step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = net(images, labels, training=True) + tf.add_n(net.losses)
        weights = net.trainable_variables
        v1.train.MomentumOptimizer(0.1, 0.9).apply_gradients(zip(tape.gradient(loss, weights), weights))
        tf.train.ExponentialMovingAverage(0.8).apply(weights)
        return loss

    step.load(checkpoint)
    losses = [float(step(*stripes(STEPS_BEFORE + seed))) for seed in range(STEPS_AFTER)]
    saved = {variable.name: variable for variable in step.variables}
    averages = {path: saved.get(f"net/{path}/ExponentialMovingAverage:0") for path in net.named_variables}
    averaged = net.with_values({path: average for path, average in averages.items() if average is not None})
    return [*losses, float(averaged(*stripes(1000, 256), training=False))]


def main() -> None:
    tf.get_logger().setLevel("ERROR")
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = os.path.join(folder, "model")
        columns = in_a_session(checkpoint), in_tf2(checkpoint, compile=False), in_tf2(checkpoint, compile=True)
    titles = [*(f"step {STEPS_BEFORE + index + 1}" for index in range(STEPS_AFTER)), "test, averaged"]
    print(f"{'loss':<16}{'Session':>10}{'eager':>10}{'compiled':>10}")
    for title, *losses in zip(titles, *columns):
        print(f"{title:<16}" + "".join(f"{loss:10.5f}" for loss in losses))


if __name__ == "__main__":
    main()
