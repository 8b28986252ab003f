"""Rules 1, 8 and 11: work that would happen outside the call, or again on each call, is right or refused."""

import copy

import pytest
import tensorflow as tf
from support import assert_close, both_modes, both_orders, eagerly, keras, same_objects, v1

from templates import TemplateError, get_variable, make_template, once, template

X = tf.ones([1, 2])


def dense(**options):
    return keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", **options)


def cube(x):
    return x * tf.Variable(2.0, name="w") ** 3


def by_hand(function):
    @tf.custom_gradient
    def forward(x):
        def backward(upstream, variables=()):
            with tf.GradientTape() as tape:
                tape.watch(x)
                again = function(x)
            return tape.gradient(again, (x, list(variables)), upstream)

        return function(x), backward

    return forward


def gradients(function, weight):
    x = tf.constant(5.0)
    with tf.GradientTape() as tape:
        tape.watch([x, weight])
        y = function(x)
    return tape.gradient(y, [x, weight])


@both_modes
@pytest.mark.parametrize("recomputed", [tf.recompute_grad, by_hand])
def test_recomputation(mode, recomputed):
    with pytest.raises(TemplateError, match="runs the function again"):
        mode(template("model")(lambda x: recomputed(cube)(x)))(tf.constant(5.0))
    block = template(cube)
    block(1.0)
    model = template("model")(lambda x: recomputed(block)(x))
    assert_close(mode(gradients)(model, block.variables[0]), [8, 60])
    w = tf.constant(1.0)
    if recomputed is by_hand:
        with pytest.raises(TemplateError, match="Pass it to that function as an argument"):
            mode(gradients)(model.with_values({"cube/w": w}), w)
    else:
        assert_close(mode(gradients)(model.with_values({"cube/w": w}), w), [1, 15])


@both_modes
def test_with_values_beside_a_recomputation(mode):
    model = template("model")(lambda x: tf.recompute_grad(tf.square)(cube(x)))
    model(tf.constant(1.0))
    w = tf.constant(1.0)
    assert_close(mode(gradients)(model.with_values({"w": w}), w), [10, 150])


@both_modes
def test_a_custom_gradient_that_recomputes_nothing(mode):
    @tf.custom_gradient
    def clipped(x):
        return tf.identity(x), lambda upstream: upstream / 2

    model = template("model")(lambda x: clipped(cube(x)))
    model(tf.constant(1.0))
    assert_close(mode(gradients)(model, model.variables[0]), [4, 30])


def powers(x):
    for _ in range(2):
        yield (x := cube(x))


@both_modes
@pytest.mark.parametrize(
    "body",
    [
        lambda x: powers(x),
        lambda x: map(cube, [x]),
        lambda x: {"lazy": (cube(y) for y in [x])},
        lambda x: [x, dense()],
    ],
)
def test_a_result_that_would_make_variables_later(mode, body):
    model = template("model")(body)
    with pytest.raises(TemplateError, match="after the call has returned"):
        mode(lambda: model(X) and None)()


@both_modes
def test_a_generator_of_finished_values(mode):
    @template
    def model(x):
        y = cube(x)
        return (y + i for i in range(2))

    assert_close(mode(lambda: list(model(1.0)))(), [8, 9])


class Flagged(keras.layers.Layer):
    def __init__(self, start):
        super().__init__()
        self.start, self.is_started = start, False

    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=[2], initializer="zeros")

    def call(self, x):
        if not self.is_started:
            self.is_started = True
            self.gain.assign(self.start(x))
        return x * self.gain


class Gate(tf.Module):
    def __init__(self, by_slice):
        self.bias = tf.Variable(tf.zeros(2), name="bias")
        if by_slice:
            self.bias[1].assign(1.0)
        else:
            self.bias.assign([0.0, 1.0])


class Constructed:
    def __init__(this):
        this.gain = tf.Variable(tf.zeros(2), name="gain")
        this.gain.assign([0.0, 1.0])


class Lazy(tf.Module):
    is_started = False

    def __call__(me, x):
        if not me.is_started:
            me.gain, me.is_started = tf.Variable(tf.zeros(2), name="gain"), True
            me.gain.assign([0.0, 1.0])
        return x * me.gain


class Compact(tf.Module):
    def apply(me, x):
        me.gain = tf.Variable(tf.zeros(2), name="gain")
        me.gain.assign([0.0, 1.0])
        return x * me.gain


@both_orders
@pytest.mark.parametrize("body", [lambda x: x * Constructed().gain, lambda x: Lazy()(x), lambda x: Compact().apply(x)])
def test_a_starting_value_in_a_method_with_another_name_for_self(first, then, body):
    model = template("model")(body)
    assert_close(first(model)(X), X * [0, 1])
    model.named_variables["gain"].assign([4.0, 5.0])
    assert_close([then(model)(X), then(copy.deepcopy(model))(X)], [X * [4, 5]] * 2)


@both_orders
@pytest.mark.parametrize("body", [lambda x: Flagged(lambda _: [0.0, 1.0])(x), lambda x: x * Gate(False).bias])
def test_a_starting_value_does_not_undo_training(first, then, body):
    model = template("model")(body)
    assert_close(first(model)(X), X * [0, 1])
    model.variables[0].assign([4.0, 5.0])
    assert_close(then(model)(X), X * [4, 5])


@pytest.mark.parametrize("mode", [eagerly, tf.function])
@pytest.mark.parametrize("body", [lambda x: Flagged(lambda y: 1 / y[0])(x), lambda x: x * Gate(True).bias])
def test_a_starting_value_from_data_or_by_slice(mode, body):
    with pytest.raises(TemplateError, match="would undo its training"):
        mode(template("model")(body))(X)


@both_orders
def test_an_assign_in_a_plain_method_is_not_dropped(first, then):
    class Tracker:
        def build(self, x):
            highest = tf.Variable(0.0, trainable=False)
            highest.assign(tf.maximum(highest, x))
            return highest + 0

    model = template("model")(lambda x: Tracker().build(x))
    assert_close([first(model)(2.0), then(model)(5.0), model(3.0)], [2, 5, 5])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda v: type("Tagged", (type(v),), {})(2.0)])
def test_a_variable_that_the_creators_do_not_hear_of(duplicate):
    original = tf.Variable(2.0)
    with pytest.raises(TemplateError, match="without TensorFlow's variable creators"):
        template("model")(lambda: duplicate(original) + 0)()
    model = template("model")(lambda: once(lambda: duplicate(original)).assign_add(1.0) + 0)
    assert_close([model(), tf.function(model)(), model.variables, original], [3, 4, 4, 2])


@both_modes
@pytest.mark.parametrize("reuse", [True, v1.AUTO_REUSE])
def test_a_named_layer_under_reuse(mode, reuse):
    def towers(second):
        with v1.variable_scope("tower"):
            left = dense(name="head")(X)
        with v1.variable_scope(second, reuse=reuse):
            return left + dense(name="head")(X)

    with pytest.raises(TemplateError, match="is made again under reuse"):
        mode(template(towers))("tower")
    assert_close(mode(template(towers))("other"), 4)


@both_modes
@pytest.mark.parametrize("is_traced_before", [True, False])
def test_a_child_in_a_graph_is_listed_after_a_failed_call(mode, is_traced_before):
    child = make_template("child", lambda x: x * get_variable("w", initializer=3.0))
    graph = tf.function(lambda x: child(x) + 1)
    if is_traced_before:
        graph(X)

    @template
    def parent(fails):
        y = graph(X)
        if fails:
            raise KeyError
        return y

    with pytest.raises(KeyError):
        mode(parent)(True)
    assert_close(mode(parent)(False), X * 4)
    assert same_objects(parent.trainable_variables, [child.named_variables["w"]])


@both_modes
def test_an_initial_value_runs_a_stateful_op_once(mode):
    tickets = tf.Variable(10.0)
    model = template("model")(lambda: tf.Variable(tickets.assign_sub(3.0) * 2) + 0)
    assert_close([mode(model)(), tickets], [14, 7])


@both_modes
def test_an_initial_value_sees_earlier_writes(mode):
    @template
    def model():
        source = tf.Variable(1.0, trainable=False)
        source.assign_add(2.0)
        snapshot = tf.Variable(source * 10)
        source.assign_add(4.0)
        return snapshot + 0, source + 0

    assert_close(mode(model)(), [30, 7])
