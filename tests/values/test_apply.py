"""`apply`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, both_modes, eagerly, keras, traced
from twins import ROWS, kinds, model_and_twin, with_xla

from templates import TemplateError, get_variable, once, template

all_modes = pytest.mark.parametrize("mode", [eagerly, traced, with_xla])


def snapshot(model):
    return {path: variable.numpy() for path, variable in model.named_variables.items()}


def after(model, values):
    return [values.get(path, variable) for path, variable in model.select(trainable=False).items()]


@both_modes
@kinds
def test_against_plain_keras(mode, kind):
    model, twin = model_and_twin(kind)
    before = snapshot(model)

    def two_steps(call, variables):
        with tf.GradientTape() as tape:
            _, values = call({})
            result, values = call(values)
            loss = tf.reduce_sum(tf.sin(result))
        return result, tape.gradient(loss, variables), values

    *ours, values = mode(two_steps)(lambda values: model.apply(values, ROWS, True), model.trainable_variables)
    assert_close(ours, two_steps(lambda _: (twin(ROWS, True), {}), twin.trainable_variables)[:2], 1e-4)
    assert_close(after(model, values), twin.state)
    assert_close(snapshot(model), before, 0)


@pytest.mark.parametrize("options", [{"compile": True}, {"jit_compile": True}])
def test_a_compiled_template_runs_a_graph(options):
    runs = []

    @template(**options, input_signature=[tf.TensorSpec([None])])
    def model(x, scale=1.0):
        runs.append(1)
        calls = tf.Variable(0.0, trainable=False, name="calls").assign_add(1.0)
        return scale * tf.reduce_sum(x) * get_variable("w", initializer=1.0) ** 2 * calls

    model.build()
    for step in range(1, 4):
        w, x, count = tf.constant(float(step)), tf.ones([step]), len(runs)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(w)
            pure, values = model.apply({"w": w, "calls": 9.0}, x, scale=2.0)
            replaced = model.with_values({"w": w})(x)
        assert_close([pure, tape.gradient(pure, w), values], [20 * step**3, 40 * step**2, {"w": w, "calls": 10}])
        assert_close([replaced, tape.gradient(replaced, w)], [step**4, 2 * step**3])
        assert step == 1 or len(runs) == count


def test_what_it_returns():
    model, _ = model_and_twin("inline")
    assert model.apply({}, ROWS, False)[1] == {}
    _, values = model.apply({"dense/bias": np.ones(3, "float32")}, ROWS, True)
    assert set(values) == {"dense/bias", *model.select(trainable=False)}
    assert all(isinstance(value, tf.Tensor) for value in values.values())
    with pytest.raises(TemplateError, match="apply takes a dict"):
        model.apply(ROWS, True)


def test_in_a_scan():
    model, twin = model_and_twin("kept")
    batches = tf.stack([ROWS, ROWS * 2, ROWS + 1])
    start = {path: tf.identity(variable) for path, variable in model.select(trainable=False).items()}
    results, states = tf.function(lambda: tf.scan(lambda c, x: model.apply(c[1], x, True), batches, (ROWS, start)))()
    assert_close(results, tf.stack([twin(x, True) for x in batches]), 1e-4)
    assert_close([state[-1] for state in after(model, states)], twin.state)


def test_under_vectorized_map():
    model, _ = model_and_twin("inline")
    before = snapshot(model)
    members = [{path: value + number for path, value in before.items()} for number in range(3)]
    stacks = tf.nest.map_structure(lambda *values: tf.constant(np.stack(values)), *members)
    expected = [model.apply(member, ROWS, True) for member in members]
    actual = tf.vectorized_map(lambda values: model.apply(values, ROWS, True), stacks)
    assert_close(actual, tf.nest.map_structure(lambda *values: tf.stack(values), *expected), 1e-3)
    assert_close(snapshot(model), before, 0)


def total(x):
    state = tf.Variable(0.0, trainable=False, name="total")
    return 1 * state.assign_add(x)


def test_threads_and_a_call_in_a_call():
    child = template("child")(total)
    parent = template(lambda x: child.apply({}, 100.0)[0] + child(x))
    child.build(1.0), parent.build(1.0)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: parent.apply({"child/total": float(n)}, 1.0), range(100)))
    assert_close(results, [(2 * n + 101, {"child/total": n + 1}) for n in range(100)])
    assert_close(child.variables, [0])


def in_a_loop(cache, x):
    def body(i):
        cache.assign(cache * 2 + x)
        return [i + 1]

    tf.while_loop(lambda i: i < 3, body, [0], maximum_iterations=3)


def in_a_branch(cache, x):
    tf.cond(x[0] > 0, lambda: 1 * cache.assign_sub(x), lambda: 1 * cache)


WRITES = {
    "loop": in_a_loop,
    "branch": in_a_branch,
    "slice": lambda cache, x: cache[1:].assign(x[:2]),
    "index": lambda cache, x: cache[tf.cast(x[0], tf.int32)].assign(x[2]),
    "scatter": lambda cache, x: cache.scatter_update(tf.IndexedSlices(x[:2], tf.constant([2, 0]))),
    "scatter_nd": lambda cache, x: cache.scatter_nd_add([[1]], x[:1]),
    "handle": lambda cache, x: cache.scatter_max(tf.IndexedSlices(x[1:], tf.constant([2, 0]))),
}


@all_modes
@pytest.mark.parametrize("write", WRITES)
def test_each_kind_of_write(mode, write):
    def decode(cache, x):
        first = 1 * cache
        WRITES[write](cache, x)
        return first + cache * x

    model = template(lambda x: decode(get_variable("cache", initializer=tf.zeros(3), trainable=False), x))
    x, plain = tf.constant([1.0, 5.0, 7.0]), tf.Variable([1.0, 2.0, 3.0])
    model.build(x)

    def with_gradients(function, start, x):
        with tf.GradientTape() as tape:
            tape.watch([x, start])
            result, values = function(start, x)
        return result, values, tape.gradient(result, [x, start])

    actual = mode(with_gradients)(lambda start, x: model.apply({"cache": start}, x), tf.identity(plain), x)
    assert_close(actual, with_gradients(lambda start, x: (decode(start, x), start), plain, x))
    assert_close(model.variables[0], np.zeros(3))


@all_modes
def test_a_generator(mode):
    model = template(
        lambda: once(lambda: tf.random.Generator.from_seed(1, alg="philox"), "random").uniform_full_int([2])
    )
    model.build()
    first, values = mode(model.apply)({})
    again, second = mode(model.apply)({})[0], mode(model.apply)(values)[0]
    plain = tf.random.Generator.from_seed(1, alg="philox")
    expected = [mode(plain.uniform_full_int)([2]) for _ in range(2)]
    assert np.array_equal([first, again, second], [expected[0], *expected])


def test_what_it_refuses():
    def body(x, trainable):
        in_a_loop(get_variable("cache", initializer=tf.zeros(3), trainable=trainable), x)
        return x

    weight, state = template(lambda x: body(x, True)), template(lambda x: body(x, False))
    weight.build(ROWS[0]), state.build(ROWS[0])
    with pytest.raises(TemplateError, match="trainable=False"):
        traced(weight.apply)({}, ROWS[0])
    with pytest.raises(TemplateError, match=r"Use tf\.map_fn"):
        tf.vectorized_map(lambda x: state.apply({}, x), ROWS)
    assert_close(tf.map_fn(lambda x: state.apply({}, x)[1]["cache"], ROWS), 7 * ROWS)


@both_modes
def test_a_variable_that_the_call_makes(mode):
    model = template(lambda counts: total(2.0) if counts else 0.0)
    model(False)
    assert_close([mode(model.apply)({}, True), model.variables], [(2, {"total": 2}), [0]])


@both_modes
def test_a_starting_value_is_no_write(mode):
    @template
    def model(x):
        layer = keras.layers.Dense(1, name="d")
        layer.build([None, 1])
        layer.kernel.assign([[2.0]])
        return layer(x)

    x = tf.ones([1, 1])
    model(x)
    results = [mode(model.apply)({"d/kernel": [[3.0]]}, x)[0], mode(model.with_values({"d/kernel": [[4.0]]}))(x)]
    assert_close([result[0, 0] for result in (*results, model(x))], [3, 4, 2])


@both_modes
def test_in_a_replica(mode):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        model, _ = model_and_twin("inline")
    before, (plain, _) = snapshot(model), model_and_twin("inline")
    plain.load(model)
    results = mode(lambda: strategy.run(lambda: model.apply({}, ROWS, True)))()
    assert_close(strategy.experimental_local_results(results), [plain.apply({}, ROWS, True)] * 2, 1e-4)
    assert_close(snapshot(model), before, 0)
