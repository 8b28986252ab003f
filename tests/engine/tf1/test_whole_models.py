"""Whole TF1 models train to the same numbers in a v1 graph, eagerly and traced."""

import runpy
import sys

import numpy as np
import pytest
import tensorflow as tf
from support import ROOT, TF_VERSION, assert_close, needs_v1_layers, v1

from templates import make_template, template
from templates._engine.tf1.by_name import NamedRequests

IMAGES, LABELS = np.random.default_rng(0).normal(size=(3, 4, 8, 8, 2)).astype(np.float32), np.arange(4)
RATE = 0.1


def slim_net(slim, images, training):
    # slim's own batch normalization imports names that later versions of TensorFlow have moved.
    normalization = (
        {"normalizer_fn": slim.batch_norm, "normalizer_params": {"is_training": training, "decay": 0.5}}
        if TF_VERSION < (2, 13)
        else {
            "normalizer_fn": v1.layers.batch_normalization,
            "normalizer_params": {"training": training, "momentum": 0.5},
        }
    )
    with slim.arg_scope([slim.conv2d, slim.fully_connected], weights_regularizer=slim.l2_regularizer(0.1)):
        x = slim.repeat(images, 2, slim.conv2d, 3, 3, scope="stem", **normalization)
        for reuse in (False, True):
            x += slim.conv2d(x, 3, 1, scope="shared", reuse=reuse, biases_regularizer=slim.l1_regularizer(0.01))
        x = slim.conv2d(slim.max_pool2d(x, 2), 3, 1, weights_regularizer=slim.l2_regularizer(0.0))
        logits = slim.fully_connected(tf.reduce_mean(x, [1, 2]), 4, activation_fn=None)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(LABELS, logits))


def in_a_session(slim, make, start=None):
    """The starting values, each step's two losses, the test loss and the final values."""
    with tf.Graph().as_default(), v1.Session() as session:
        images, net = v1.placeholder(tf.float32, IMAGES.shape[1:]), make("net", slim_net)
        losses = net(slim, images, True), v1.losses.get_regularization_loss("net")
        updates, test_loss = v1.get_collection(v1.GraphKeys.UPDATE_OPS), net(slim, images, False)
        with tf.control_dependencies([*updates, *losses]):
            train = v1.train.GradientDescentOptimizer(RATE).minimize(sum(losses))
        variables = {variable.name[len("net/") : -2]: variable for variable in net.variables}
        session.run(v1.global_variables_initializer())
        session.run([variables[path].assign(value) for path, value in (start or {}).items()])
        start, steps = session.run(variables), [session.run([losses, train], {images: x})[0] for x in IMAGES]
        return start, [steps, session.run(test_loss, {images: IMAGES[0]}), session.run(variables)]


@pytest.fixture(scope="module")
def slim():
    return pytest.importorskip("tf_slim")


@pytest.fixture(scope="module")
def oracle(slim):
    return in_a_session(slim, v1.make_template)


@needs_v1_layers
def test_a_slim_net_in_a_graph(slim, oracle):
    assert_close(in_a_session(slim, make_template, oracle[0])[1], oracle[1])


@needs_v1_layers
@pytest.mark.parametrize(
    "mode", [lambda step: step, tf.function, template(compile=True)], ids=["eager", "traced", "compiled"]
)
def test_a_slim_net_without_a_session(slim, oracle, mode):
    net = make_template("net", slim_net)
    net.load(oracle[0])

    @mode
    def step(images):
        with tf.GradientTape() as tape:
            losses = net(slim, images, True), v1.losses.get_regularization_loss(net.variable_scope_name)
            total = losses[0] + tf.add_n(net.losses)
        for variable, gradient in zip(net.trainable_variables, tape.gradient(total, net.trainable_variables)):
            variable.assign_sub(RATE * gradient)
        return losses

    steps = [step(tf.constant(x)) for x in IMAGES]
    assert list(net.named_variables) == list(oracle[0])
    assert_close([steps, net(slim, tf.constant(IMAGES[0]), False), net.named_variables], oracle[1], 1e-4)
    assert len(net.losses) == 5


def test_the_example_goes_on_with_equal_losses(capsys):
    runpy.run_path(str(ROOT / "examples" / "session_to_tf2.py"), run_name="__main__")
    losses = np.float32([line.split()[-3:] for line in capsys.readouterr().out.splitlines()[1:]])
    assert losses.shape == (6, 3) and 0 < losses[-1, 0] < 0.7
    assert_close(losses[:, 1:], losses[:, [0, 0]], 1e-3)


@needs_v1_layers
def test_layers_take_the_quick_lookup(slim):
    """The full one is a method of `NamedRequests`, and a profiler sees whether that runs."""

    @template
    def model(x):
        slim_net(slim, x, True), slim.layer_norm(x), slim.separable_conv2d(x, 2, 3), slim.conv2d_transpose(x, 2, 3)
        slim.bias_add(x), slim.model_variable("scalar", initializer=1.0), slim.instance_norm(x)
        v1.layers.conv2d(x, 2, 3), v1.layers.separable_conv2d(x, 2, 3), v1.layers.dense(x, 2, name="named")
        v1.nn.dynamic_rnn(v1.nn.rnn_cell.LSTMCell(2), x[0], dtype=tf.float32)
        v1.nn.static_rnn(v1.nn.rnn_cell.GRUCell(2), [x[0, 0]] * 2, dtype=tf.float32)

    images, slow = tf.constant(IMAGES[0]), []
    model(images), model(images)

    def note(frame, *_):
        if frame.f_code is NamedRequests.single_variable.__code__:
            slow.append(frame.f_locals["options"]["name"])

    sys.setprofile(note)
    try:
        model(images)
    finally:
        sys.setprofile(None)
    assert slow == []
