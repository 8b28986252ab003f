"""Probability's trainable bijectors, distributions and layers."""

import pytest
import tensorflow as tf
from conformance import Case, check, floats, forms
from support import KERAS_3, keras

pytestmark = [pytest.mark.conformance, pytest.mark.skipif(KERAS_3, reason="Probability needs Keras 2")]
tfp = pytest.importorskip("tensorflow_probability")
tfb, tfd = tfp.bijectors, tfp.distributions


class Flow(tf.Module):
    """Lists the layers that bijectors hold only in closures."""

    def __init__(self, make):
        self.layers = []
        self.bijector = make(self.layers)

    def __call__(self, x):
        return tfd.TransformedDistribution(tfd.MultivariateNormalDiag(tf.zeros(4)), self.bijector).log_prob(x)


def coupling(layers):
    layers.append(dense := keras.layers.Dense(4))
    return tfb.RealNVP(2, shift_and_log_scale_fn=lambda half, _: tf.split(dense(half), 2, -1))


def flow(make):
    return Case(lambda: Flow(make), lambda module, _: module(floats(3, 4)))


def density(make, *shape):
    return Case(make, lambda distribution, _: distribution.log_prob(floats(*shape)))


def layer(make, *shape, is_random=True):
    return Case(make, lambda made, _: tf.convert_to_tensor(made(floats(*shape))), is_random)


def positive():
    return tfp.util.TransformedVariable(tf.ones(4), tfb.Softplus())


CASES = {
    "Shift": flow(lambda _: tfb.Shift(tf.Variable(tf.zeros(4)))),
    "Scale": flow(lambda _: tfb.Scale(positive())),
    "ScaleMatvecLU": flow(lambda _: tfb.ScaleMatvecLU(tf.Variable(tf.eye(4)), [1, 0, 2, 3])),
    "RealNVP": flow(coupling),
    "Chain": flow(lambda layers: tfb.Chain([coupling(layers), tfb.Permute([3, 2, 1, 0]), coupling(layers)])),
    "MaskedAutoregressiveFlow": flow(
        lambda _: tfb.MaskedAutoregressiveFlow(tfb.AutoregressiveNetwork(2, hidden_units=[4]))
    ),
    "MultivariateNormalTriL": density(
        lambda: tfd.MultivariateNormalTriL(
            tf.Variable(tf.zeros(2)), tfp.util.TransformedVariable(tf.eye(2), tfb.FillScaleTriL())
        ),
        *(3, 2),
    ),
    "Normal": density(lambda: tfd.Normal(tf.Variable(tf.zeros(4)), positive()), 3, 4),
    "VariableLayer": layer(lambda: tfp.layers.VariableLayer(2, tf.float32), 1, is_random=False),
    **{
        name: layer(lambda name=name: getattr(tfp.layers, name)(2), 2, 3)
        for name in ("DenseFlipout", "DenseReparameterization", "DenseLocalReparameterization")
    },
    **{
        name: layer(lambda name=name: getattr(tfp.layers, name)(2, 2), 2, 4, 4, 3)
        for name in ("Convolution2DFlipout", "Convolution2DReparameterization")
    },
}


@forms
@pytest.mark.parametrize("name", CASES)
def test_trainable_object(name, form, tmp_path):
    check(CASES[name], form, tmp_path)
