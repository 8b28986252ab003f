"""Each regularizer of a TF1 layer gives one term, wherever it is read. A v1 graph is the oracle."""

import collections
import copy
import pickle

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, both_modes, both_orders, keras, needs_v1_layers, v1

from templates import as_layer, make_template, template

pytestmark = needs_v1_layers
X = np.ones([1, 2], np.float32)


def total(scale):
    return lambda weight: scale * tf.reduce_sum(weight)


def dense(x, name="d", **options):
    return v1.layers.dense(tf.convert_to_tensor(x), 2, kernel_initializer=v1.ones_initializer(), name=name, **options)


def kernel_and_bias(x):
    return dense(x, kernel_regularizer=total(1), bias_regularizer=total(10), bias_initializer=v1.ones_initializer())


def shared(x):
    return dense(dense(x, kernel_regularizer=total(1)), kernel_regularizer=total(10), reuse=True)


def only_on_reuse(x):
    return dense(dense(x), kernel_regularizer=total(10), reuse=True)


def also_from_the_scope(x):
    with v1.variable_scope("s", regularizer=total(1)):
        return dense(x, kernel_regularizer=total(10), use_bias=False)


def switched_off(x):
    return dense(dense(x, "on", kernel_regularizer=total(1)), "off", kernel_regularizer=lambda _: None)


def partitioned(x):
    with v1.variable_scope("s", partitioner=v1.fixed_size_partitioner(2)):
        return dense(x, kernel_regularizer=total(1), use_bias=False)


def in_a_child(x):
    return make_template("child", kernel_and_bias)(x)


def frozen(x):
    return dense(x, kernel_regularizer=keras.regularizers.L2(2.0), trainable=False)


def renamed_by_a_getter(x):
    with v1.variable_scope("s", custom_getter=lambda getter, name, **options: getter(f"{name}_x", **options)):
        return kernel_and_bias(x)


BODIES = [
    *(kernel_and_bias, shared, only_on_reuse, also_from_the_scope, switched_off),
    *(partitioned, in_a_child, frozen, renamed_by_a_getter),
]


def in_a_graph(body, make):
    with tf.Graph().as_default(), v1.Session() as session:
        model = make("net", body)
        model(X), model(X)
        session.run(v1.global_variables_initializer())
        return session.run([v1.losses.get_regularization_losses(), getattr(model, "losses", [])])


@pytest.mark.parametrize("body", BODIES)
def test_in_a_graph(body):
    expected, _ = in_a_graph(body, v1.make_template)
    collection, losses = in_a_graph(body, make_template)
    assert_close([collection, sum(losses)], [expected, sum(expected)])


@both_orders
@pytest.mark.parametrize("body", BODIES)
def test_eagerly_and_traced(first, then, body):
    expected, _ = in_a_graph(body, v1.make_template)
    model = make_template("net", body)

    def read():
        before = v1.losses.get_regularization_losses()
        model(X), model(X)
        terms = v1.losses.get_regularization_losses(model.variable_scope_name)
        added = set(map(id, v1.losses.get_regularization_losses())) - set(map(id, before))
        return list(map(tf.convert_to_tensor, terms)), sum(model.losses), len(added)

    assert_close(first(read)(), [expected, sum(expected), len(expected)])
    for variable in model.variables:
        variable.assign(-variable)
    expected = expected if body is frozen else [-term for term in expected]
    assert_close([then(read)(), read()], [expected, sum(expected), 0] * 2)


@pytest.mark.parametrize("options", [{}, {"compile": True}])
def test_read_in_the_body_with_gradients(options):
    @template(**options)
    def loss(x):
        kernel_and_bias(x)
        return v1.losses.get_regularization_loss(v1.get_variable_scope().name + "/")

    for _ in range(3):
        with tf.GradientTape() as tape:
            value = loss(X)
        assert_close([value, tape.gradient(value, loss.variables)], [24, np.ones([2, 2]), np.full(2, 10)])
    assert_close(loss.with_values({"d/bias": tf.zeros(2)})(X), 4)
    assert [float(term) for term in v1.losses.get_regularization_losses(loss.variable_scope_name)] == [4, 20]


@both_orders
def test_a_scale_that_is_a_tensor(first, then):
    @template
    def model(scale):
        v1.get_variable("w", [], initializer=v1.ones_initializer(), regularizer=total(scale))
        dense(X, kernel_regularizer=total(scale))
        return sum(model.losses), v1.losses.get_regularization_loss(model.variable_scope_name)

    def step(scale):
        return model(tf.identity(scale))

    assert_close([first(step)(1.0), then(step)(2.0), step(3.0), step(4.0)], [5, 5, 10, 10, 15, 15, 20, 20])


@both_orders
def test_a_weight_that_a_getter_computes(first, then):
    model = template(custom_getter=lambda getter, **options: 3 * getter(**options))(kernel_and_bias)

    def read():
        model(X)
        return model.losses

    assert_close([first(read)(), then(read)(), read()], [12, 60] * 3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy(duplicate):
    model = make_template("net", also_from_the_scope)
    model(X)
    twin = duplicate(model)
    twin(X), twin(X)
    assert_close([twin.losses, v1.losses.get_regularization_loss(model.variable_scope_name)], [44, 44])


def hosts():
    shim = v1.keras.utils.track_tf1_style_variables

    class Decorated(keras.layers.Layer):
        @template
        def call(self, x):
            return kernel_and_bias(x)

    class MakesOne(keras.layers.Layer):
        @shim
        def call(self, x):
            with v1.variable_scope("top"):
                return make_template("inner", kernel_and_bias)(x)

    class HasOne(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = template(kernel_and_bias)

        @shim
        def call(self, x):
            return self.inner(x)

    return [Decorated(), MakesOne(), HasOne(), as_layer(template(kernel_and_bias))]


@both_modes
@pytest.mark.parametrize("index", range(4))
def test_under_a_keras_layer(mode, index):
    host = hosts()[index]
    for _ in range(3):
        mode(host)(tf.constant(X))
        assert_close(host.losses, [4, 20])
    assert len(host.trainable_weights) == 2
    model = keras.Sequential([host])
    model.compile("sgd", lambda _, y: 0 * y)
    assert_close(model.train_on_batch(X, X), 24)


@needs_v1_layers
def test_a_v1_graph_has_no_more_ops_than_with_tensorflows_template():
    def net(x):
        x *= v1.get_variable("gain", [2], regularizer=tf.nn.l2_loss)
        return v1.layers.dense(x, 2, kernel_regularizer=tf.nn.l2_loss)

    def op_types(make):
        with tf.Graph().as_default() as graph:
            model = make("net", net)
            model(model(tf.ones([1, 2])))
            v1.losses.get_regularization_loss()
        return collections.Counter(op.type for op in graph.get_operations())

    assert op_types(make_template) <= op_types(v1.make_template)
