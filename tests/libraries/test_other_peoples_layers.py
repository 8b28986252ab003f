"""Layers and objects as libraries write them, reduced to what matters."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from support import KERAS_3, assert_close, both_modes, both_orders, keras, traced

from templates import TemplateError, as_layer, get_variable, once, scratch, template, wrap_cell

layers = keras.layers
X, SEQUENCE = tf.ones([1, 4]), tf.ones([1, 3, 2])


class Block(layers.Layer):
    """It has no `build`, so Keras 3 rehearses its call and catches what that raises."""

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(2, name=self.name + "projection")

    def call(self, x):
        return self.dense(x)


class _Gain(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=shape[-1:])

    def call(self, x):
        return x * self.gain


def restored(fresh, saved, folder):
    tf.train.Checkpoint(m=fresh).read(tf.train.Checkpoint(m=saved).write(str(folder / "state"))).expect_partial()
    return fresh


@both_modes
@pytest.mark.parametrize("arguments, message", [((X, True), "is new"), ((tf.ones([1, 5]),), "was recorded as")])
def test_a_refusal_that_keras_catches_ends_the_call_and_spoils_nothing(mode, arguments, message):
    @template
    def net(x, head=False):
        x = Block()(x)
        return Block()(x) if head else x

    expected = net(X)
    with pytest.raises(TemplateError, match=message):
        mode(net)(*arguments)
    other = template(lambda x: Block()(x))
    assert_close(other(X), other(X))
    assert len(other.variables) == 2
    assert_close(net(X), expected)


def test_a_refusal_that_the_function_catches_ends_the_call():
    @template
    def net(more):
        try:
            return tf.Variable(1.0) if more else None
        except ValueError:
            return 0.0

    net(False)
    with pytest.raises(TemplateError, match="is new"):
        net(True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LSTM(2, name="enc"),
        lambda: layers.GRU(2, name="enc"),
        lambda: layers.RNN(layers.GRUCell(2), name="enc"),
        lambda: keras.Sequential([layers.LSTM(2)], name="enc"),
        lambda: keras.Sequential([layers.Dense(2), layers.Dropout(0.1)], name="enc"),
    ],
)
def test_a_named_layer_has_its_name_in_its_paths(make):
    net = template(lambda x: make()(x))
    net(SEQUENCE)
    assert {path.split("/")[0] for path in net.named_variables if "seed" not in path} == {"enc"}


def test_named_rnns_are_restored_whichever_was_made_first(tmp_path):
    heads = template(lambda task: layers.LSTM(2, name=task)(SEQUENCE), allow_new=True)
    expected, other = [heads("a"), heads("b")], heads.clone()
    other("b"), other("a")
    restored(other, heads, tmp_path)
    assert_close([other("a"), other("b")], expected)


@both_orders
@pytest.mark.parametrize("cls", [Block, _Gain])
@pytest.mark.parametrize("keep", [once, lambda cls: cls()])
def test_no_counter_of_keras_is_in_a_path(first, then, cls, keep, tmp_path):
    saved, fresh = (template(lambda x: keep(cls)(x)) for _ in range(2))
    expected = first(saved)(X)
    assert_close(then(saved)(X), expected)
    assert_close(restored(fresh, saved, tmp_path)(X), expected)
    assert list(fresh.named_variables) == list(saved.named_variables)


@pytest.mark.parametrize("name", [None, "shared"])
def test_a_layer_is_called_from_two_lines(name):
    @template
    def net(x, doubled):
        dense = layers.Dense(2, name=name)
        if doubled:
            return 2 * dense(x)
        return dense(x + 0)

    assert_close(2 * net(X, False), net(X, True))
    assert len(net.variables) == 2


@both_orders
def test_a_decorator_with_an_eager_and_a_traced_branch(first, then):
    def checked(method):
        @functools.wraps(method)
        def wrapper(*args):
            if not tf.executing_eagerly():
                return method(*args)
            assert None not in args
            return method(*args)

        return wrapper

    class Gain(tf.Module):
        @checked
        def __init__(self):
            self.w = tf.Variable(2.0)

    net = template(lambda: Gain().w + 0)
    first(net)()
    net.variables[0].assign(3.0)
    assert (float(then(net)()), len(net.variables)) == (3.0, 1)


@both_orders
@pytest.mark.parametrize("is_wrapped", [True, False])
def test_each_sequence_gets_new_dropout_masks(first, then, is_wrapped):
    def make():
        return layers.SimpleRNNCell(64, None, False, "identity", "zeros", dropout=0.5)

    cell = (
        wrap_cell(make())
        if is_wrapped
        else template(lambda x, state, training: once(make)(x, state, training=training))
    )

    def run():
        one, state = cell(tf.ones([1, 64]), [tf.zeros([1, 64])], training=True)
        return one, cell(tf.ones([1, 64]), state, training=True)[0]

    for mode in (first, then):
        step = tf.function(run) if mode is traced else run
        (a, b), (c, _) = (np.array(step()) for _ in range(2))  # No tensor is left of the first sequence.
        assert_close(a, b)
        assert not np.array_equal(a, c)


@both_modes
def test_a_frozen_lstm_gets_no_gradient(mode):
    net = template(lambda trainable: layers.LSTM(2, trainable=trainable, name="lstm")(SEQUENCE))
    net(True)

    def size_of_gradient(trainable):
        with tf.GradientTape() as tape:
            y = net(trainable)
        return tf.linalg.global_norm(tape.gradient(y, net.trainable_variables, unconnected_gradients="zero"))

    assert mode(size_of_gradient)(False) == 0 < mode(size_of_gradient)(True)


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 does not choose XLA by itself")
def test_keras_sees_a_layer_that_xla_cannot_run():
    from keras.src.trainers.trainer import model_supports_jit

    def embed(ids, lookup):
        return layers.Embedding(10, 2)(once(lambda: layers.IntegerLookup(vocabulary=[7, 8]))(ids) if lookup else ids)

    hosts = [as_layer(template("embed")(functools.partial(embed, lookup=lookup))) for lookup in (True, False)]
    models = [keras.Sequential([keras.Input([1], dtype="int64"), host]) for host in hosts]
    assert [model_supports_jit(model) for model in models] == [False, True]


OPTIMIZERS = sorted(
    name
    for name, cls in vars(keras.optimizers).items()
    if isinstance(cls, type) and issubclass(cls, keras.optimizers.Optimizer) and "Optimizer" not in name
)


@both_modes
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_takes_the_variables(name, mode):
    def descend(optimizer, variables):
        optimizer.apply_gradients([(tf.ones_like(variable), variable) for variable in variables])

    plain = layers.Dense(3, kernel_initializer="ones", name="hidden")
    net = template(lambda x: layers.Dense(3, kernel_initializer="ones", name="hidden")(x))
    for model in (plain, net):
        model(X)
        mode(descend)(getattr(keras.optimizers, name)(), model.trainable_variables)
    assert_close(net(X), plain(X))


def test_an_optimizer_from_scratch_starts_afresh():
    @template
    def search(target):
        with scratch():
            z, optimizer = tf.Variable(0.0), keras.optimizers.Adam(0.1)
        for _ in range(2):
            optimizer.apply_gradients([(2 * (z - target), z)])
        return z + 0

    assert_close([search(1.0) for _ in range(3)], [0.1996] * 3, 1e-3)
    assert not search.variables


def test_a_metric_from_scratch_that_builds_late_starts_afresh():
    @template
    def score(predicted):
        with scratch():
            metric = keras.metrics.AUC(multi_label=True)
        metric.update_state(tf.constant([[0.0], [1.0]]), predicted)
        return metric.result()

    assert_close([score(tf.constant([[0.1], [0.9]])), score(tf.constant([[0.9], [0.1]]))], [1, 0])


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 lets a layer add weights in call")
def test_add_weight_in_a_decorated_call_is_told_what_to_write():
    class Weighted(layers.Layer):
        @template
        def call(self, x):
            return x * self.add_weight(name="w", shape=[4])

    with pytest.raises(ValueError, match="get_variable"):
        Weighted()(X)


def test_a_method_whose_first_parameter_is_not_self_is_told_so():
    class Net(tf.Module):
        @template
        def scale(this, x):
            return x * get_variable("w", [])

    with pytest.raises(TemplateError, match="self"):
        Net().scale(1.0)
