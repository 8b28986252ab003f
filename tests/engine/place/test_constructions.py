"""An unnamed Keras layer goes by where it is constructed, and a weight keeps its training."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
from support import KERAS_3, TF_VERSION, assert_close, both_modes, both_orders, imported, keras, v1

from templates import TemplateError, get_variable, make_template, once, template

X = tf.ones([1, 1])


def times(factor):
    return keras.layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(factor))


@both_orders
def test_one_layer_called_from_two_lines(first, then):
    @template
    def model(x, training):
        norm = keras.layers.BatchNormalization(momentum=0.0, epsilon=1e-9, center=False, scale=False)
        if training:
            return norm(x, training=True)
        return norm(x, training=False)

    x = tf.constant([[1.0], [3.0]])
    first(model)(x, True)
    assert_close(then(model)(x, False), tf.constant([[-1.0], [1.0]]), 1e-3)


@both_orders
def test_layers_in_another_order_or_left_out(first, then):
    @template
    def model(order):
        layers = [times(2.0), times(3.0)]
        return [layers[index](X)[0, 0] for index in order]

    first(model)([0, 1])
    assert_close([then(model)([1, 0]), model([1])], [3, 2, 3])


@both_orders
def test_a_second_layer_on_one_line_never_gets_the_first_ones_weights(first, then):
    @template
    def model(task):
        return {"a": times(2.0), "b": times(3.0)}[task](X)

    first(model)("a")
    with pytest.raises(TemplateError, match="is new"):
        then(model)("b")


@both_orders
def test_a_constant_assigned_to_a_layers_weight_is_its_starting_value(first, then):
    @template
    def model(x):
        layer = times(2.0)
        layer.build([1, 1])
        layer.kernel.assign([[5.0]])
        return layer(x)

    assert_close(first(model)(X), 5 * X)
    model.variables[0].assign([[7.0]])
    assert_close(then(model)(X), 7 * X)
    assert_close(then(model.with_values({"dense/kernel": [[3.0]]}))(X), 3 * X)


@both_orders
@pytest.mark.parametrize(
    "value_for",
    [
        lambda layer: layer.bias.assign(np.ones(1, "float32").reshape(layer.bias.shape)),
        lambda layer: layer.bias.assign(tf.cast([1], layer.bias.dtype)),
        lambda layer: layer.bias.assign(tf.ones_like(layer.bias)),
        lambda layer: layer.bias.assign(tf.fill(tf.shape(layer.bias), 1.0)),
    ],
)
def test_a_starting_value_may_use_the_weights_shape_and_dtype(first, then, value_for):
    @template
    def model():
        layer = keras.layers.Dense(1)
        layer.build([1, 1])
        value_for(layer)
        return layer(tf.zeros([1, 1]))

    assert_close(first(model)(), np.ones([1, 1]))
    model.variables[1].assign([7.0])
    assert_close(then(model)(), np.full([1, 1], 7))


@both_modes
def test_scaling_a_weight_before_its_layer_runs_is_refused(mode):
    def scaled():
        layer = times(8.0)
        layer.build([1, 1])
        layer.kernel.assign(layer.kernel / 2)
        return layer

    with pytest.raises(TemplateError, match=r"changes 'dense/kernel' on every call.* once"):
        mode(template(lambda x: scaled()(x)))(X)
    model = template(lambda x: once(scaled)(x))
    assert_close([mode(model)(X), mode(model)(X)], [4 * X, 4 * X])


@both_orders
def test_clipping_a_layers_weight_is_an_update(first, then):
    @template
    def model(x):
        layer = times(8.0)
        y = layer(x)
        layer.kernel.assign(layer.kernel / 2)
        return y

    assert_close([first(model)(X), then(model)(X)], [8 * X, 4 * X])


def test_a_reset_on_request_is_never_dropped():
    class Cell(tf.Module):
        def __init__(self, reset):
            self.h = tf.Variable(1.0)
            if reset:
                self.h.assign(0.0)

    def by_function(reset):
        cell = Cell(False)
        if reset:
            cell.h.assign(0.0)
        return cell.h + 0

    model, in_constructor = template(by_function), template("model")(lambda reset: Cell(reset).h + 0)
    model(True), model.variables[0].assign(5.0), in_constructor(False)
    assert_close([model(False), model(True)], [5, 0])
    with pytest.raises(TemplateError, match="another starting value"):
        in_constructor(True)


@both_orders
def test_the_two_directions_of_a_bidirectional_layer(first, then):
    def make():
        ones = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
        return keras.layers.Bidirectional(keras.layers.GRU(2, dropout=0.5, seed=3, **ones))

    if not KERAS_3:
        pytest.skip("Keras 2 keeps no seed state")
    model, plain, x = template("model")(lambda x: make()(x, training=True)), make(), tf.ones([2, 2, 4]) / 8
    assert_close([first(model)(x), then(model)(x)], [plain(x, training=True) for _ in range(2)])


@both_orders
def test_a_layer_constructed_before_a_loop_over_a_tensor(first, then):
    @template
    def model(x, turns):
        layer = times(2.0)
        for _ in tf.range(turns):
            x = layer(x)
        return x

    assert_close([first(model)(X, 3), then(model)(X, 2)], [8 * X, 4 * X])
    assert len(model.variables) == 1


@pytest.mark.skipif(TF_VERSION < (2, 11), reason="Keras 2.10 keeps a learning rate that is a number outside variables")
@both_modes
def test_an_inline_optimizer_with_another_learning_rate(mode):
    def step(rate, is_assigned):
        w, optimizer = tf.Variable(1.0), keras.optimizers.SGD(0.5 if is_assigned else rate)
        if is_assigned:
            optimizer.learning_rate = rate
        optimizer.apply_gradients([(tf.constant(1.0), w)])
        return w + 0

    given, assigned = mode(template(step)), mode(template(step))
    assert_close([given(0.25, False), assigned(0.25, True), assigned(0.125, True)], [0.75, 0.75, 0.625])
    with pytest.raises(TemplateError, match="another learning rate"):
        given(0.125, False)


@both_orders
def test_an_inline_sonnet_optimizer(first, then):
    @template
    def step():
        w = tf.Variable(1.0)
        snt.optimizers.Adam(0.25).apply([tf.constant(1.0)], [w])
        return w + 0

    assert_close([first(step)(), then(step)()], [0.75, 0.5], 1e-4)


def by_place(config):
    return tf.Variable(lambda: config["start"]) + 0


def by_numbered_scope(config):
    with v1.variable_scope(None, default_name="block"):
        return get_variable("w", initializer=config["start"]) + 0


@both_modes
@pytest.mark.parametrize("make", [by_place, by_numbered_scope])
def test_a_shorter_list_of_objects(mode, make):
    configs = [{"start": 2.0}, {"start": 3.0}]
    from_the_start = template("a")(lambda count: [make(config) for config in configs[:count]])
    from_anywhere = template("b")(lambda start: [make(config) for config in configs[start:]])
    from_the_start(2), from_anywhere(0)
    assert_close(mode(from_the_start)(1), [2])
    with pytest.raises(TemplateError, match="cannot tell which"):
        mode(from_anywhere)(1)


def test_a_numbered_scope_in_the_other_arm_of_an_if_on_a_tensor():
    def body(flag):
        if flag:
            return by_numbered_scope({"start": 2.0})
        return by_numbered_scope({"start": 3.0})

    eager, built = template(body), template(body)
    eager(tf.constant(True)), built.build(tf.constant(True))
    assert float(built(tf.constant(False))) == 3
    with pytest.raises(TemplateError, match="is new"):
        eager(tf.constant(False))


def test_children_made_for_a_thread_pool_are_listed_in_order():
    @template
    def model():
        heads = [make_template("head", lambda i=i: get_variable("w", initializer=float(i))) for i in range(3)]
        with ThreadPoolExecutor() as pool:
            return [pool.submit(head).result() for head in reversed(heads)]

    model()
    assert {path: float(w) for path, w in model.named_variables.items()} == {"head/w": 0, "head_1/w": 1, "head_2/w": 2}


def test_a_child_from_once_in_a_thread_pool_is_listed():
    @template
    def model():
        head = once(lambda: make_template("head", lambda: get_variable("w", [])))
        with ThreadPoolExecutor() as pool:
            return pool.submit(head).result()

    assert model() is model.named_variables["head/w"]


def test_a_refused_write_does_not_happen():
    @template
    def model(hide):
        mask = tf.Variable(tf.ones(2))
        if hide:
            mask[0].assign(0.0)
        return mask + 0

    model(False)
    with pytest.raises(TemplateError, match="slice or scatter"):
        model(True)
    assert_close(model(False), tf.ones(2))


@both_orders
@pytest.mark.parametrize(
    "body, before, after",
    [
        (lambda d: {n: start_at(float(len(n))) for _, n in enumerate(d)}, ["a", "bb"], ["bb", "a"]),
        (
            lambda d: {n: start_at(float(len(n))) for _, (n, _) in enumerate(sorted(d.items()))},
            {"a": 0, "bb": 0},
            {"bb": 0},
        ),
        (lambda d: {"x" * n: start_at(float(n)) for n, _ in sorted(d.items())}, {1: 5, 2: 6}, {2: 7}),
    ],
)
def test_names_under_enumerate_and_sorted(first, then, body, before, after):
    model = template("model")(body)
    first(model)(before)
    result = then(model)(after)
    assert {name: float(value) for name, value in result.items()} == {name: len(name) for name in result}


def test_a_list_that_grows_on_demand_is_a_cache():
    biases = []

    @template
    def model(index):
        while len(biases) <= index:
            biases.append(tf.Variable(0.0))
        return biases[index]

    model(0)
    with pytest.raises(TemplateError, match="two keys would share"):
        model(1)


def start_at(value):
    return tf.Variable(lambda: value) + 0


@both_orders
def test_a_call_after_a_conditional_in_a_return(first, then):
    """Python 3.10 compiles the second call once for each arm."""
    values = iter([2.0, 3.0])

    def one():
        return tf.Variable(lambda: next(values)) + 0

    def body(both):
        return [one() if both else 0.0, one()]

    model = template(body)
    first(model)(True)
    assert_close(then(model)(False), [0, 3])


@both_orders
def test_lines_that_end_in_a_backslash(first, then, tmp_path):
    lines = ["def body(flag):", "a = 1 + \\", " 2 + \\", " 3", "if flag:", "    a = make(2.0)", "return a + make(3.0)"]
    module = imported(tmp_path / "continued.py", "\n    ".join(lines) + f"  # {tmp_path.name}\n")
    module.make = start_at
    model = template(module.body)
    assert_close([first(model)(True), then(model)(False), then(model)(True)], [5, 9, 5])


@both_orders
def test_a_tuple_of_a_generator(first, then):
    """Python 3.14 makes it without a call."""
    model = template("model")(lambda: tuple(start_at(2.0 + i) for i in range(2)))
    assert_close([first(model)(), then(model)()], [2, 3, 2, 3])


FIVE = np.full([1, 1], 5, "float32")


def under_an_if(layer, value=FIVE):
    if value is not None:
        layer.kernel.assign(value)


def after_a_return(layer, value=FIVE):
    if value is None:
        return
    layer.kernel.assign(value)


class Setter(tf.Module):
    def __call__(self, layer):
        layer.kernel.assign(FIVE)


PRETRAINED = tf.Variable(FIVE)


@both_orders
@pytest.mark.parametrize(
    "set_up",
    [under_an_if, after_a_return, lambda layer: Setter()(layer), lambda layer: layer.kernel.assign(PRETRAINED)],
)
def test_a_starting_value_counts_once_however_it_is_written(first, then, set_up):
    @template
    def model(x):
        (layer := times(2.0)).build([1, 1])
        set_up(layer)
        return layer(x)

    assert_close(first(model)(X), 5 * X)
    model.variables[0].assign([[7.0]])
    assert_close([then(model)(X), model(X)], [7 * X] * 2)


@both_modes
def test_a_starting_value_that_only_later_calls_give(mode):
    @template
    def model(value):
        (layer := times(2.0)).build([1, 1])
        under_an_if(layer, value)
        return layer(X)

    model(None)
    with pytest.raises(TemplateError, match="would undo its training"):
        mode(model)(FIVE), mode(model)(FIVE)


@both_orders
def test_a_reset_of_state_runs_whenever_it_is_asked_for(first, then):
    class Counter(tf.Module):
        def __init__(self):
            self.count = tf.Variable(0.0, trainable=False)

    @template
    def model(reset):
        counter = Counter()
        if reset:
            counter.count.assign(0.0)
        return counter.count.assign_add(1.0) + 0

    assert_close([first(model)(True), then(model)(False), then(model)(True), model(True)], [1, 2, 1, 1])
