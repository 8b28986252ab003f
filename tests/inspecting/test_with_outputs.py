"""`with_outputs` and `expose`."""

import concurrent.futures
import copy
import functools
import gc
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
from support import assert_close, both_modes, both_orders, eagerly, keras, needs_v1_layers, traced, v1

from templates import TemplateError, as_layer, expose, get_variable, make_template, once, scope, template, wrap_cell

layers = keras.layers
X = tf.constant([[1.0, -2.0], [3.0, 0.5]])


def times(factor, **options):
    """A layer with a variable, whose output shows which one it is."""
    return layers.Dense(2, use_bias=False, kernel_initializer=keras.initializers.Identity(factor), **options)


def plus(amount, **options):
    """The same without a variable."""
    return layers.Rescaling(1.0, offset=amount, **options)


def assert_outputs(outputs, expected):
    assert list(outputs) == list(expected)
    for path, values in expected.items():
        assert_close(outputs[path], values)


class Pair(layers.Layer):
    """Keras 3 builds it by rehearsing its `call`."""

    def __init__(self):
        super().__init__()
        self.first, self.second = times(2.0), plus(1.0)

    def call(self, x):
        return self.second(expose(self.first(x) + 0, "between"))


class Doubler(snt.Module):
    def __call__(self, x):
        return 2 * x


class Quadrupler(Doubler):
    def __call__(self, x):
        return 2 * super().__call__(x)


def of_every_kind(**options):
    captured, built = times(3.0), times(4.0, name="pretrained")
    built(X)
    shared = template("shared", **options)(lambda x: times(7.0)(x))
    middle = make_template("middle", lambda x: -shared(x))

    @template(**options)
    def model(x):
        times(1.0)(x), once(lambda: times(2.0))(x), captured(x), built(x), plus(1.0)(x), plus(2.0)(x)
        with scope("block"):
            Pair()(x), once(Pair, "kept")(x), expose(-x, "negative")
        with v1.variable_scope("old"):
            for factor in (5.0, 6.0):
                make_template("inner", lambda x, factor: plus(1.0)(times(factor)(x)))(x, factor)
        middle(x), shared(2 * x)
        keras.Sequential([times(8.0), plus(1.0)])(x)
        snt.Sequential([snt.Linear(2, w_init=snt.initializers.Identity(9.0)), Quadrupler()])(x)
        return x + 1

    return model


EVERY_KIND = {
    "dense": [X],
    "dense_1": [2 * X],
    "dense_2": [3 * X],
    "pretrained": [4 * X],
    "rescaling": [X + 1],
    "rescaling_1": [X + 2],
    **{
        f"block/{name}{part}": [value]
        for name in ("pair", "kept")
        for part, value in {"": 2 * X + 1, "/dense": 2 * X, "/between": 2 * X, "/rescaling": 2 * X + 1}.items()
    },
    "block/negative": [-X],
    "old/inner": [5 * X + 1],
    "old/inner/dense": [5 * X],
    "old/inner/rescaling": [5 * X + 1],
    "old/inner_1": [6 * X + 1],
    "old/inner_1/dense": [6 * X],
    "old/inner_1/rescaling": [6 * X + 1],
    "middle": [-7 * X],
    "middle/shared": [7 * X, 14 * X],
    "middle/shared/dense": [7 * X, 14 * X],
    "sequential": [8 * X + 1],
    "sequential/dense": [8 * X],
    "sequential/rescaling": [8 * X + 1],
    "sequential_1": [36 * X],
    "sequential_1/linear": [9 * X],
    "sequential_1/quadrupler": [36 * X],
}


@pytest.fixture(scope="module")
def variable_paths():
    model = of_every_kind()
    model(X)
    return list(model.named_variables)


@pytest.mark.parametrize(
    "first, then, compile", [(eagerly, traced, False), (traced, eagerly, False), (eagerly, eagerly, True)]
)
def test_paths_are_those_of_the_variables_on_every_call(first, then, compile, variable_paths):
    model = of_every_kind(compile=compile)
    for mode in (first, then):
        result, outputs = mode(model.with_outputs())(X)
        assert_close(result, X + 1)
        assert_outputs(outputs, EVERY_KIND)
    assert list(model.named_variables) == variable_paths
    assert {path.rpartition("/")[0] for path in variable_paths} <= set(EVERY_KIND)


@both_orders
def test_a_skipped_layer_does_not_shift_the_others(first, then):
    outside = [plus(10.0), plus(20.0)]

    @template
    def model(x, skip):
        for i in range(2):
            if i != skip:
                plus(i + 1.0)(x), times(i + 1.0)(x), outside[i](x), plus(i + 3.0, name="named")(x)

    first(model)(X, None)
    expected = {"rescaling_2": [X + 2], "dense_1": [2 * X], "rescaling_3": [X + 20], "named_1": [X + 4]}
    assert_outputs(then(model.with_outputs())(X, 0)[1], expected)


@both_modes
def test_a_layer_without_variables_gives_way_to_one_with(mode):
    model = template("model")(lambda x: (plus(1.0, name="a")(x), times(2.0, name="a")(x)))
    for _ in range(2):
        assert_outputs(mode(model.with_outputs())(X)[1], {"a_1": [X + 1], "a": [2 * X]})
    assert list(model.named_variables) == ["a/kernel"]


def test_layers_that_are_passed_on_keep_their_paths():
    child = template("child")(lambda x, layer: layer(x))
    model = template("model")(lambda x, layer: (child(x, keras.Sequential([times(2.0), plus(1.0)])), layer(x)))
    expected = {
        "child": [2 * X + 1],
        "sequential": [2 * X + 1],
        "sequential/dense": [2 * X],
        "sequential/rescaling": [2 * X + 1],
        "rescaling": [X + 5],
    }
    for layer in [plus(5.0), plus(5.0)]:
        assert_outputs(model.with_outputs()(X, layer)[1], expected)
    assert list(model.named_variables) == ["sequential/dense/kernel"]


def test_a_captured_layer_has_the_path_that_another_child_gave_it():
    layer = times(2.0)
    one, other = template("one")(lambda x: layer(x)), template("other")(lambda x: layer(3 * x))
    model = template("model")(lambda x: (one(x), other(x)))
    assert_outputs(model.with_outputs("*dense")(X)[1], {"one/dense": [2 * X, 6 * X]})


class Chain(tf.Module):
    def __init__(self):
        super().__init__()
        self.layers = [layers.Dense(2), layers.ReLU(), layers.Dense(2)]

    def __call__(self, x):
        return functools.reduce(lambda x, layer: layer(x), self.layers, x)


def with_layers(x, layer):
    return layer(once(Chain)(keras.Sequential([layers.Dense(2), plus(1.0)])(snt.nets.MLP([2])(layers.Dense(2)(x)))))


@pytest.mark.parametrize("copy_of", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_same_paths(copy_of):
    model = make_template("model", with_layers, layer=layers.Dense(2))
    outputs = model.with_outputs()(X)[1]
    assert_outputs(copy_of(model).with_outputs()(X)[1], outputs)


@needs_v1_layers
@both_orders
def test_v1_layers(first, then):
    @template
    def model(x):
        for factor in (2.0, 3.0):
            x = v1.layers.dense(x, 2, kernel_initializer=keras.initializers.Identity(factor))
        return v1.layers.flatten(x)

    for mode in (first, then):
        assert_outputs(mode(model.with_outputs())(X)[1], {"dense": [2 * X], "dense_1": [6 * X], "flatten": [6 * X]})


@both_orders
def test_what_runs_only_to_make_something_adds_no_output(first, then):
    child = template("child")(lambda x: x + 1)

    class Probing(layers.Layer):
        def build(self, shape):
            self.inner = times(2.0)
            self.inner(tf.zeros(shape))

        def call(self, x):
            return self.inner(x)

    @template
    def model(x):
        once(lambda: child(X))
        tf.Variable(lambda: child(X), name="w")
        return once(Probing)(child(x))

    for mode in (first, then):
        expected = {"child": [X + 1], "probing": [2 * X + 2], "probing/dense": [2 * X + 2]}
        assert_outputs(mode(model.with_outputs())(X)[1], expected)


def test_patterns():
    model = of_every_kind()
    assert list(model.with_outputs("old/*/dense", "dense_[12]", "dense_1")(X)[1]) == [
        "dense_1",
        "dense_2",
        "old/inner/dense",
        "old/inner_1/dense",
    ]
    with pytest.raises(TemplateError, match=r"'\*negativ'\) matches no .*\n  block/negative\n"):
        model.with_outputs("dense", "*negativ")(X)
    assert_close(model.with_outputs("block/negative")(X)[1], [-X])
    with pytest.raises(TemplateError, match="takes patterns, and returns the function to call"):
        model.with_outputs(X)


def in_while_loop(step, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, step(x)), (0, x))[1]


def in_for_statement(step, x):
    for _ in tf.range(2):
        x = step(x)
    return x


def in_vectorized_map(step, x):
    return tf.vectorized_map(step, x[None])[0]


def in_cond(step, x):
    return tf.cond(x[0, 0] > 0, lambda: step(x), lambda: x)


def in_if_statement(step, x):
    if tf.reduce_sum(x) > 0:
        x = step(x)
    return x


def in_function(step, x):
    return tf.function(lambda x: step(x))(x)


@both_modes
@pytest.mark.parametrize(
    "enclosed", [in_while_loop, in_for_statement, in_vectorized_map, in_cond, in_if_statement, in_function]
)
def test_what_a_graph_cannot_return(mode, enclosed):
    child = template("child")(lambda x: times(2.0)(x))

    @template
    def model(x):
        y = enclosed(lambda x: expose(plus(1.0)(child(x)), "inside"), x)
        return plus(2.0)(expose(y, "after"))

    result, outputs = mode(model.with_outputs())(X)
    if mode is eagerly and enclosed in (in_for_statement, in_if_statement):  # Python runs these, and not TensorFlow.
        assert_close(outputs["inside"][-1], result - 2)
        return
    assert_outputs(outputs, {"after": [result - 2], "rescaling": [result]})
    for pattern in ("ins*", "child/dense"):
        with pytest.raises(TemplateError, match=r"is computed inside a (loop|branch|tf.function)"):
            mode(model.with_outputs(pattern))(X)


def test_what_a_traced_function_hides_is_refused_on_later_calls_too():
    hidden = tf.function(template("block_a")(lambda x: times(2.0)(x)))
    visible = template("block_b")(lambda x: x)
    model = template("model")(lambda x: visible(hidden(x)))
    for _ in range(2):
        assert list(model.with_outputs()(X)[1]) == ["block_b"]
        with pytest.raises(TemplateError, match=r"'block_a', which is computed inside a tf\.function"):
            model.with_outputs("block_?")(X)


@both_modes
@pytest.mark.parametrize("unroll, steps", [(False, 0), (True, 2)])
def test_a_cell_is_in_a_loop_unless_it_is_unrolled(mode, unroll, steps):
    model = template("model")(lambda x: layers.RNN(layers.SimpleRNNCell(3), unroll=unroll)(x))
    result, outputs = mode(model.with_outputs())(X[..., None])
    assert_close(outputs.pop("rnn"), [result])
    assert sum(map(len, outputs.values())) == steps


@both_modes
@pytest.mark.parametrize("compile", [False, True])
def test_gradients_flow_to_and_from_the_outputs(mode, compile):
    model = template("model", compile=compile)(lambda x: times(3.0)(times(2.0)(x)))

    def gradients():
        with tf.GradientTape(persistent=True) as tape:
            result, outputs = model.with_outputs("dense")(X)
        (hidden,) = outputs["dense"]
        return tape.gradient(result, hidden), tape.gradient(hidden, model.named_variables["dense/kernel"])

    assert_close(mode(gradients)(), [tf.fill([2, 2], 3.0), [[4.0, 4.0], [-1.5, -1.5]] * tf.ones([2, 2])])


def test_a_recomputed_output_is_refused_only_under_a_tape():
    child = template("child")(lambda x: 2 * x)
    model = template("model")(lambda x: tf.recompute_grad(lambda x: child(x))(x))
    assert_outputs(model.with_outputs("child")(X)[1], {"child": [2 * X]})
    with tf.GradientTape(), pytest.raises(TemplateError, match="would have no gradient"):
        model.with_outputs("child")(X)


@both_modes
def test_with_values_in_either_order(mode):
    model = template("model")(lambda x: times(3.0)(times(2.0)(x)))
    model(X)
    values = {"dense/kernel": 5 * tf.eye(2)}
    for function in (model.with_values(values).with_outputs("dense"), model.with_outputs("dense").with_values(values)):
        assert_close(mode(function)(X), [15 * X, 5 * X])
    both = model.with_outputs("dense").with_values(values).with_values({"dense_1/kernel": tf.eye(2)})
    assert_close(both(X), [5 * X, 5 * X])
    assert_close(model(X), 6 * X)


def test_as_the_function_of_tf_function_and_of_a_dataset():
    @template
    def model(x):
        sign = 1.0 if tf.reduce_sum(x) > 0 else -1.0
        return sign * expose(times(2.0)(x), "y")

    assert_close(tf.function(model.with_outputs("y"))(X), [2 * X, 2 * X])
    assert_close(tf.function(model.with_outputs("y"), jit_compile=True)(X), [2 * X, 2 * X])
    ((result, outputs),) = tf.data.Dataset.from_tensors(-X).map(model.with_outputs("y"))
    assert_close([result, outputs["y"][0]], [2 * X, -2 * X])


def test_inside_another_template_that_is_inspected_too():
    child = template("child")(lambda x: Doubler()(expose(x + 1, "a")))
    model = template("model")(lambda x: child.with_outputs()(x)[1])
    inner, outer = model.with_outputs("child/*")(X)
    assert_outputs(inner, {"a": [X + 1], "doubler": [2 * X + 2]})
    assert_outputs(outer, {"child/a": [X + 1], "child/doubler": [2 * X + 2]})


def test_threads_get_their_own_outputs():
    barrier, layer = threading.Barrier(3, timeout=60), times(2.0)

    @template
    def model(x, wait):
        y = Doubler()(layer(x))
        wait()
        return plus(1.0)(y)

    model(X, lambda: None)
    inspected = model.with_outputs()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        tasks = [pool.submit(function, i * X, barrier.wait) for i, function in enumerate([model, inspected, inspected])]
    for i in (1, 2):
        expected = {"dense": [2 * i * X], "doubler": [4 * i * X], "rescaling": [4 * i * X + 1]}
        assert_outputs(tasks[i].result()[1], expected)


def test_expose_only_returns_its_value_if_nobody_asks():
    assert expose(X, "x") is X
    assert template("model")(lambda: expose(X, "x"))() is X
    with pytest.raises(TemplateError, match="a value and then a name"):
        expose("x", X)


def test_exposed_values_of_one_name_make_a_list():
    @template
    def model(x):
        seen = []
        for i in range(2):
            seen.append(x + i)
            expose(seen, "seen[i]")

    outputs = model.with_outputs("seen[i]")(1)[1]
    assert outputs == {"seen[i]": [[1], [1, 2]]}


def test_an_exposed_value_with_the_name_of_a_layer():
    model = template("model")(lambda x, f, name: expose(f(times(2.0, name="y")(x)), name))
    assert_outputs(model.with_outputs()(X, lambda y: y, "y")[1], {"y": [2 * X]})
    with pytest.raises(TemplateError, match="both an exposed value and a layer"):
        model.with_outputs()(X, tf.negative, "y")
    assert_outputs(model.with_outputs()(X, tf.negative, "z")[1], {"y": [2 * X], "z": [-2 * X]})


def test_a_failure_leaves_nothing_behind():
    @template
    def model(x):
        for block in (layers.Dense(2), snt.Linear(2)):
            block(x)
            with pytest.raises((ValueError, tf.errors.InvalidArgumentError)):
                block(tf.ones([1, 5]))
        return 1 / (len(x) - 1)

    hooks = sys.getprofile(), sys.gettrace()
    with pytest.raises(ZeroDivisionError):
        model.with_outputs()(X[:1])
    assert {path: len(found) for path, found in model.with_outputs()(X)[1].items()} == {"dense": 1, "linear": 1}
    assert (sys.getprofile(), sys.gettrace()) == hooks


def test_sonnet_modules_under_a_profiler():
    inspected = template("model")(lambda x: Doubler()(x)).with_outputs()
    profile, trace = sys.getprofile(), sys.gettrace()
    try:
        sys.setprofile(lambda *_: None)
        sys.settrace(lambda *_: None)
        with pytest.raises(TemplateError, match="Turn one of them off"):
            inspected(X)
        sys.settrace(None)
        assert_outputs(inspected(X)[1], {"doubler": [2 * X]})
    finally:
        sys.setprofile(profile)
        sys.settrace(trace)


def test_outputs_are_freed_without_the_garbage_collector():
    child = template("child")(lambda x: Doubler()(times(2.0)(x)))
    inspected = template("model")(lambda x: child(x) + 1).with_outputs()
    inspected(X)
    gc.disable()
    try:
        references = [weakref.ref(found[0]) for found in inspected(X)[1].values()]
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("as_child", [False, True])
def test_a_compiled_template_is_built_as_by_a_plain_call(as_child):
    @template(compile=True)
    def compiled(x):
        return tf.cond(x[0, 0] < 0, lambda: tf.Variable(2.0), lambda: tf.Variable(3.0)) * expose(x, "x")

    model = template("model")(lambda x: compiled(x)) if as_child else compiled
    result, outputs = model.with_outputs("*x")(np.float32(X))
    ((exposed,),) = outputs.values()
    assert tf.is_tensor(exposed)
    assert_close([result, compiled.named_variables["Variable"], compiled(-X)], [3 * X, 2.0, -2 * X])


@pytest.mark.parametrize("option", ["compile", "jit_compile"])
def test_a_compiled_template_keeps_graphs_with_outputs(option):
    runs = []

    @template(**{option: True})
    def model(x):
        runs.append(None)
        y = layers.ActivityRegularization(l1=1.0)(times(2.0)(x)[:1])
        return expose(-y, "a"), expose("text", "note") and None

    model(X)
    runs.clear()
    for factor in (1.0, 2.0):
        (result, _), outputs = model.with_outputs("dense", "a")(factor * X)
        assert_outputs(outputs, {"dense": [2 * factor * X], "a": [result]})
        assert_close(model.losses, [6 * factor])
    assert len(runs) == 1
    assert [model.with_outputs("note")(X)[1] for _ in range(2)] == [{"note": ["text"]}] * 2


def test_keras_inputs_need_a_template_around_it():
    inner = template("inner")(lambda x: -times(2.0)(x))
    x = keras.Input([2])
    with pytest.raises(TemplateError, match="Call it in another template"):
        inner.with_outputs()(x)
    outer = template("outer")(lambda x: inner.with_outputs()(x)[1]["dense"][0])
    assert_close(keras.Model(x, outer(x))(X), 2 * X)


def test_a_method_of_a_layer():
    class Host(layers.Layer):
        @template
        def body(self, x):
            return times(2.0)(x) + get_variable("b", initializer=1.0)

        def call(self, x):
            return self.body(x)

    model = template("model")(lambda x, host: host(x))
    expected = {"host": [2 * X + 1], "body": [2 * X + 1], "body/dense": [2 * X]}
    assert_outputs(model.with_outputs()(X, Host())[1], expected)


def test_templates_as_layers_and_cells_have_one_path():
    child, unnamed = template("child")(lambda x: times(2.0)(x)), template("")(lambda x: plus(1.0)(x))

    @template
    def model(x):
        wrap_cell(layers.SimpleRNNCell(2), "cell")(x, [x])
        return plus(2.0)(unnamed(as_layer(child)(x)))

    for _ in range(2):
        outputs = model.with_outputs()(X)[1]
        assert [len(outputs.pop(path)) for path in ("cell", "simple_rnn_cell")] == [1, 1]
        expected = {"child": [2 * X], "child/dense": [2 * X], "rescaling": [2 * X + 1], "rescaling_": [2 * X + 3]}
        assert_outputs(outputs, expected)


@both_modes
def test_an_exposed_variable_gives_its_value_at_that_point(mode):
    model = template(lambda: expose(expose(tf.Variable(0.0, name="n"), "before").assign_add(1.0), "after") + 0)
    history = [mode(model.with_outputs())()[1] for _ in range(2)]
    assert_close(history, [{"before": [0], "after": [1]}, {"before": [1], "after": [2]}])


@both_modes
def test_a_python_if_on_one_of_tensorflows_settings(mode):
    @template
    def model(x):
        if tf.keras.backend.image_data_format() == "channels_last" and tf.config.list_physical_devices("CPU"):
            x = expose(2 * x, "twice")
        return x

    assert_close(mode(model.with_outputs("twice"))(1.0)[1], {"twice": [2]})
