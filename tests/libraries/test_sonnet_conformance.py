"""Sonnet's modules, nets and optimizers."""

import inspect

import pytest
import sonnet as snt
import tensorflow as tf
from conformance import Case, check, floats, forms
from support import assert_close, both_orders

from templates import once, template

pytestmark = pytest.mark.conformance


def plainly(make, *shape):
    return Case(make, lambda module, _: module(floats(*shape)))


def with_flag(make, *shape):
    return Case(make, lambda module, training: module(floats(*shape), is_training=training))


def unrolled(make, *shape):
    return Case(make, lambda core, _: snt.static_unroll(core, floats(2, *shape), core.initial_state(shape[0]))[0])


def quantized(make):
    return Case(make, lambda module, training: module(floats(2, 3), training)["quantize"])


CASES = {
    "Linear": plainly(lambda: snt.Linear(2), 2, 3),
    "Bias": plainly(snt.Bias, 2, 3),
    "Embed": Case(lambda: snt.Embed(4, 2), lambda module, _: module([1, 3])),
    "Conv1D": plainly(lambda: snt.Conv1D(2, 2), 2, 4, 3),
    "Conv2D": plainly(lambda: snt.Conv2D(2, 2), 2, 4, 4, 3),
    "Conv3D": plainly(lambda: snt.Conv3D(2, 2), 2, 3, 3, 3, 2),
    "Conv1DTranspose": plainly(lambda: snt.Conv1DTranspose(2, 2), 2, 4, 3),
    "Conv2DTranspose": plainly(lambda: snt.Conv2DTranspose(2, 2), 2, 4, 4, 3),
    "Conv3DTranspose": plainly(lambda: snt.Conv3DTranspose(2, 2), 2, 3, 3, 3, 2),
    "DepthwiseConv2D": plainly(lambda: snt.DepthwiseConv2D(2), 2, 4, 4, 3),
    "LayerNorm": plainly(lambda: snt.LayerNorm(-1, True, True), 2, 3),
    "InstanceNorm": plainly(lambda: snt.InstanceNorm(True, True), 2, 4, 3),
    "GroupNorm": plainly(lambda: snt.GroupNorm(2, -1, True, True), 2, 3, 4),
    "BatchNorm": with_flag(lambda: snt.BatchNorm(True, True), 4, 3),
    "Dropout": with_flag(lambda: snt.allow_empty_variables(snt.Dropout(0.5)), 4, 3),
    "Sequential": plainly(lambda: snt.Sequential([snt.Linear(3), tf.tanh, snt.Linear(3)]), 2, 3),
    "BatchApply": plainly(lambda: snt.BatchApply(snt.Linear(2)), 2, 2, 3),
    "VanillaRNN": unrolled(lambda: snt.VanillaRNN(2), 2, 3),
    "GRU": unrolled(lambda: snt.GRU(2), 2, 3),
    "LSTM": unrolled(lambda: snt.LSTM(2), 2, 3),
    "DeepRNN": unrolled(lambda: snt.DeepRNN([snt.GRU(3), snt.GRU(3)]), 2, 3),
    "Conv1DLSTM": unrolled(lambda: snt.Conv1DLSTM((4, 2), 2, 2), 2, 4, 2),
    "UnrolledLSTM": Case(lambda: snt.UnrolledLSTM(2), lambda core, _: core(floats(2, 2, 3), core.initial_state(2))[0]),
    "TrainableState": Case(lambda: snt.TrainableState(floats(1, 2)), lambda module, _: module(2)),
    "MLP": plainly(lambda: snt.nets.MLP([3, 3, 2]), 2, 3),
    "ResNet": with_flag(lambda: snt.nets.ResNet([1] * 4, 2, channels_per_group_list=[4] * 4), 2, 8, 8, 3),
    "Cifar10ConvNet": Case(
        lambda: snt.nets.Cifar10ConvNet(2, output_channels=[2, 2], strides=[1, 2]),
        lambda net, training: net(floats(2, 4, 4, 3), training)["logits"],
    ),
    "VectorQuantizer": quantized(lambda: snt.nets.VectorQuantizer(3, 4, 0.25)),
}
OPTIMIZERS = {name: cls for name, cls in inspect.getmembers(snt.optimizers, inspect.isclass)}


@forms
@pytest.mark.parametrize("name", CASES)
def test_module(name, form, tmp_path):
    check(CASES[name], form, tmp_path)


@forms
@both_orders
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name, form, first, then, tmp_path):
    def make():
        return OPTIMIZERS[name](0.1, *[0.9] * (name == "Momentum"))

    def descend(optimizer, w):
        optimizer.apply([2 * (w - 3)], [w])
        return w + 0

    def train():
        return descend(once(make, "kept") if form == "once" else make(), tf.Variable(1.0, name="w"))

    optimizer, w = make(), tf.Variable(1.0)
    saved, fresh = template(train), template(train)
    for mode in (first, then):
        assert_close(mode(saved)(), descend(optimizer, w))
    tf.train.Checkpoint(m=fresh).read(tf.train.Checkpoint(m=saved).write(str(tmp_path / "state")))
    for mode in (first, then):
        assert_close(mode(fresh)(), descend(optimizer, w))
