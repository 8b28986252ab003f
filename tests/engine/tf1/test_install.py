"""`install` reaches the libraries that call `tf.compat.v1.make_template` themselves."""

import sys

import pytest
import tensorflow as tf
from support import assert_close, both_orders, imported, needs_v1_layers, python, v1

from templates import Template, install, make_template

TENSORFLOWS = v1.make_template


def test_every_name_and_back_again():
    """In a process of its own, since some of TensorFlow's modules must be imported only after `install`."""
    program = """
import importlib, tensorflow as tf, templates
theirs = tf.compat.v1.make_template
def found():
    names = ["compat.v1", "compat.v1.compat.v1", "compat.v2.compat.v1", "python.ops.template"]
    modules = [importlib.import_module(f"tensorflow.{name}") for name in names]
    return {each.make_template for each in (*modules, tf.compat.v1, tf.compat.v1.compat.v1, tf.compat.v2.compat.v1)}
with templates.install():
    assert found() == {templates.make_template}
assert found() == {theirs}
templates.install()
assert found() == {templates.make_template}
"""
    python("-c", program)


def test_a_module_that_has_imported_it(tmp_path, monkeypatch):
    library = imported(tmp_path / "library.py", "from tensorflow.compat.v1 import make_template")
    monkeypatch.setitem(sys.modules, "library", library)
    with install():
        assert library.make_template is make_template
        assert TENSORFLOWS is not make_template
    assert library.make_template is TENSORFLOWS
    assert make_template is not TENSORFLOWS


def test_nested_blocks_and_an_error():
    with pytest.raises(KeyError), install():
        with install():
            pass
        model = v1.make_template("s", lambda: tf.Variable(2.0))
        raise KeyError
    assert v1.make_template is TENSORFLOWS
    assert isinstance(model, Template) and model() is model()


@needs_v1_layers
@both_orders
def test_a_real_nvp_flow(first, then, tmp_path):
    tfp = pytest.importorskip("tensorflow_probability")

    def make_flow():
        with install():
            nets = [tfp.bijectors.real_nvp_default_template([4], activation=tf.tanh) for _ in range(2)]
        steps = [tfp.bijectors.RealNVP(1, shift_and_log_scale_fn=net) for net in nets]
        chain = tfp.bijectors.Chain([steps[0], tfp.bijectors.Permute([1, 0]), steps[1]])
        return tfp.distributions.TransformedDistribution(tfp.distributions.MultivariateNormalDiag([0.0, 0.0]), chain)

    def loss(flow):
        return -tf.reduce_mean(flow.log_prob(tf.constant([[3.0, 2.0], [2.0, 4.0]])))

    def train():
        with tf.GradientTape() as tape:
            value = loss(flow)
        for variable, gradient in zip(flow.trainable_variables, tape.gradient(value, flow.trainable_variables)):
            variable.assign_sub(0.01 * gradient / (tf.norm(gradient) + 1e-6))
        return value

    flow, restored = make_flow(), make_flow()
    losses = [float(mode(train)()) for mode in (first, then, first)]
    assert len(flow.trainable_variables) == 8
    assert losses[0] > losses[1] > losses[2]
    status = tf.train.Checkpoint(flow=restored).read(tf.train.Checkpoint(flow=flow).write(str(tmp_path / "flow")))
    assert_close(first(loss)(restored), loss(flow))
    status.assert_consumed()
