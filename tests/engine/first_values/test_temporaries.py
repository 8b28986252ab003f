"""Rule 1: a variable that is meant to be fresh on each call is refused, and `scratch()` gives one."""

import collections
import types

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, both_modes, both_orders, eagerly, keras, v1

from templates import TemplateError, get_variable, make_template, once, scratch, template

A, B = tf.constant([1.0, 2.0]), tf.constant([5.0, 7.0])
FROM_ARGUMENTS = "starts from the call's arguments"


def centred(x):
    return tf.Variable(x - tf.reduce_mean(x)) + 0


def from_a_field(batch):
    image = batch["image"]
    return tf.Variable(initial_value=image * 2, trainable=False) + 0


def through_a_helper(x):
    return centred(tf.square(x))


@pytest.mark.parametrize("mode", [eagerly, tf.function])
@pytest.mark.parametrize(
    "body, argument", [(centred, A), (centred, tf.Variable(A)), (from_a_field, {"image": A}), (through_a_helper, A)]
)
def test_a_value_from_tensors_is_refused_at_once(mode, body, argument):
    model = template(body)
    with pytest.raises(TemplateError, match=FROM_ARGUMENTS):
        mode(model)(argument)
    assert not model.built


@both_orders
@pytest.mark.parametrize("one, other", [(2.0, 3.0), ([1.0, 2.0], [1.0, 3.0]), (A.numpy(), B.numpy())])
def test_a_value_from_numbers_is_refused_when_it_changes(first, then, one, other):
    @template
    def model(start, unrelated):
        half = np.float32(start) / 2
        return tf.Variable(half) + unrelated

    assert_close([first(model)(one, 0.0), then(model)(one, 1.0)], [np.divide(one, 2), np.divide(one, 2) + 1])
    with pytest.raises(TemplateError, match=FROM_ARGUMENTS):
        then(model)(other, 0.0)


@both_orders
@pytest.mark.parametrize(
    "start",
    [
        tf.zeros_like,
        lambda x: tf.ones(tf.shape(x)),
        lambda x: tf.random.normal(x.shape) / x.shape[-1],
        lambda x: np.random.rand(*x.shape).astype("float32"),
    ],
)
def test_shapes_and_random_values_make_weights(first, then, start):
    model = template("model")(lambda x: x * tf.Variable(start(x)))
    first(model)(A)
    model.variables[0].assign([2.0, 3.0])
    assert_close(then(model)(B), B * [2, 3])


@both_modes
@pytest.mark.parametrize(
    "write, expected",
    [
        (lambda v, i: v[i].assign(4.0), [0, 4, 0]),
        (lambda v, i: v[i:].assign(tf.ones(3 - i)), [0, 1, 1]),
        (lambda v, i: v.scatter_add(tf.IndexedSlices([4.0], [i])), [0, 4, 0]),
        (lambda v, i: v.scatter_nd_sub([[i]], [4.0]), [0, -4, 0]),
    ],
)
def test_a_partial_write(mode, write, expected):
    def canvas(i, name=None):
        v = tf.Variable(tf.zeros(3), name=name)
        write(v, i)
        return v + 0

    @template
    def fresh(i):
        with scratch():
            return canvas(i)

    with pytest.raises(TemplateError, match="written by slice or scatter"):
        mode(template(canvas))(0)
    assert_close([mode(fresh)(0), mode(fresh)(1)][1], np.array(expected))
    assert_close(mode(make_template("named", canvas, name="table"))(1), np.array(expected))


@both_orders
def test_a_partial_write_that_only_a_later_call_makes(first, then):
    @template
    def model(hide):
        mask = tf.Variable(tf.ones(2))
        if hide:
            mask[0].assign(0.0)
        return mask + 0

    assert_close(first(model)(False), tf.ones(2))
    with pytest.raises(TemplateError, match="written by slice or scatter"):
        then(model)(True)


@both_orders
def test_an_optimizer_may_scatter(first, then):
    @template
    def step(row):
        table = tf.Variable(tf.ones([2, 1]))
        gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([row]), tf.constant([2, 1]))
        once(lambda: keras.optimizers.SGD(0.25)).apply_gradients([(gradient, table)])
        return table[:, 0]

    assert_close([first(step)(0), then(step)(1)], [np.array([0.75, 1]), np.array([0.75, 0.75])])


@both_modes
def test_a_named_value_from_arguments_is_kept_unless_it_is_written(mode):
    def anchor(x, moves):
        v = tf.Variable(x, name="anchor")
        if moves:
            v.assign_sub(tf.ones(2))
        return x - v

    model = template(anchor)
    assert_close([mode(model)(A, False), mode(model)(B, False)], [A - A, B - A])
    with pytest.raises(TemplateError, match="and is then written"):
        mode(template(anchor))(A, True)


@both_orders
def test_an_accumulator_of_the_arguments_is_no_temporary(first, then):
    total = template("total")(lambda x: tf.Variable(tf.zeros_like(x), trainable=False).assign_add(x) + 0)
    assert_close([first(total)(A), then(total)(B)], [A, A + B])


@both_orders
def test_a_callable_keeps_the_first_value_and_the_checkpoint_key(first, then, tmp_path):
    def keys(model):
        return tf.train.list_variables(tf.train.Checkpoint(model=model).write(str(tmp_path / "saved")))

    kept = template("model")(lambda x: tf.Variable(lambda: x * 2) + 0)
    plain = template("model")(lambda x: tf.Variable(A) + 0)
    assert_close([first(kept)(A), then(kept)(B), plain(B)], [A * 2, A * 2, A])
    assert keys(kept) == keys(plain)


@both_modes
@pytest.mark.parametrize("metric", [keras.metrics.MeanAbsoluteError, keras.metrics.Precision])
def test_a_metric(mode, metric):
    def score(guess):
        made = metric()
        made.update_state([1.0, 0.0], guess)
        return made.result()

    @template
    def fresh(guess):
        with scratch():
            return score(guess)

    guesses = tf.constant([1.0, 1.0]), tf.constant([1.0, 0.0])
    with pytest.raises(TemplateError, match=f"the {metric.__name__} metric"):
        mode(template(score))(guesses[0])
    assert_close([mode(fresh)(guess) for guess in guesses], [score(guess) for guess in guesses])


@both_orders
def test_a_metric_from_outside_accumulates(first, then):
    total = keras.metrics.Sum()
    model = template("model")(lambda x: total(x) + 0)
    assert_close([first(model)(A), then(model)(B)], [3, 15])


def edited_copy(x):
    copy = tf.Variable(x)
    copy[1].assign(copy[0] + copy[1])
    return copy + 0


def summed(x):
    return keras.metrics.Sum()(x) + 0


def descended(x):
    v, optimizer = tf.Variable(x), keras.optimizers.SGD(0.1, momentum=0.9)
    for _ in range(2):
        optimizer.apply_gradients([(v * 2, v)])
    return v + 0


@pytest.mark.parametrize("body", [edited_copy, summed, descended])
def test_scratch_starts_afresh_on_each_run_of_one_graph(body):
    @template
    def model(x):
        with scratch():
            return body(x)

    graph = tf.function(model)
    assert_close([graph(A), graph(B), model(A), graph(A)], [body(x) for x in (A, B, A, A)])
    assert model.variables == []


def ones():
    return keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")


class Lazy(tf.Module):
    w = None

    def __call__(self, x):
        if self.w is None:
            self.w = tf.Variable(tf.ones([2, 1]))
        return tf.Variable(x) @ self.w


@both_orders
@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("make", [ones, Lazy, lambda: keras.Sequential([ones()])])
def test_a_lasting_layer_that_builds_under_scratch(first, then, make, is_captured):
    captured = make()

    @template
    def model(x):
        with scratch():
            return (captured if is_captured else once(make))(tf.Variable(x[None]) + 0)[0, 0]

    assert_close((graph := first(model))(A), 3)
    (kernel,) = model.variables
    kernel.assign([[2.0], [2.0]])
    assert_close([graph(B), then(model)(A)], [24, 6])


@pytest.mark.parametrize("mode", [eagerly, tf.function])
def test_the_slots_of_a_lasting_optimizer_are_as_fresh_as_their_variables(mode):
    optimizer = v1.train.MomentumOptimizer(1.0, 0.5)

    @template
    def model():
        kept = get_variable("w", initializer=0.0)
        with scratch():
            fresh = tf.Variable(0.0)
            optimizer.apply_gradients([(tf.constant(1.0), kept), (tf.constant(1.0), fresh)])
        return kept + 0, fresh + 0

    step = mode(model)
    assert_close([step(), step()], [[-1, -1], [-2.5, -1]])


Order = collections.namedtuple("Order", "size")


@pytest.mark.parametrize(
    "body, make",
    [
        (lambda brand_ids: tf.Variable(brand_ids) + 0, lambda n: [n]),
        (lambda choice: tf.Variable(choice) + 0, int),
        (lambda order: tf.Variable(order.size) + 0, Order),
        (lambda normal: tf.Variable(normal.shape) + 0, lambda n: types.SimpleNamespace(shape=n)),
    ],
)
def test_no_name_makes_an_argument_look_like_noise_or_a_shape(body, make):
    model = template(body)
    model(make(1))
    with pytest.raises(TemplateError, match="starts from the call's arguments"):
        model(make(3))


NOISE, SOURCE = np.random.standard_normal, np.random.default_rng(0)


def drawn(size):
    return SOURCE.normal(size=size)


@pytest.mark.parametrize("draw", [lambda n: NOISE(n), lambda n: SOURCE.gamma(1.0, size=n), lambda n: drawn(n)])
def test_noise_is_noise_under_any_name(draw):
    model = template(lambda units, x: x * tf.Variable(draw(units)))
    assert_close(2 * model(2, np.ones(2)), model(2, np.full(2, 2.0)))


def test_a_loop_over_a_tensor_under_another_import_name():
    flow = tf
    with pytest.raises(TemplateError, match="loop over tensors"):
        template(lambda n: [tf.Variable(1.0) for _ in flow.range(n)])(2)
