"""Each message's advice works: a program is refused, and gives the right value after each change that it suggests."""

import copy
import functools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf
from support import KERAS_3, assert_close, both_modes, both_orders, eagerly, keras, v1

from templates import TemplateError, as_layer, get_variable, make_template, once, scratch, template, wrap_cell

X = tf.ones([1, 2])
TWO, THREE = tf.constant(2.0), tf.constant(3.0)
one_graph = pytest.mark.parametrize("mode", [eagerly, tf.function])


def refused(words, function, *args, **kwargs):
    with pytest.raises(TemplateError, match=words):
        function(*args, **kwargs)


def dense(name=None, **options):
    return keras.layers.Dense(1, name=name, use_bias=False, kernel_initializer="ones", **options)


def scale(x, name=None):
    return x * tf.Variable(2.0, name=name)


def scale_by_name(x, name="w"):
    return x * get_variable(name, initializer=2.0)


def fresh(make):
    with scratch():
        return make()


def train(model):
    """Multiplies each weight by ten."""
    for variable in model.trainable_variables:
        variable.assign(variable * 10)
    return model


# Temporaries and starting values


@one_graph
@pytest.mark.parametrize(
    "body, expected",
    [
        (lambda x: fresh(lambda: tf.Variable(x)) + 0, [2, 3]),
        (lambda x: tf.Variable(lambda: x) + 0, [2, 2]),
        (lambda x: tf.Variable(x, name="v") + 0, [2, 2]),
    ],
)
def test_a_value_from_the_arguments(mode, body, expected):
    refused("starts from the call's arguments, so", mode(template(lambda x: tf.Variable(x) + 0)), TWO)
    model = mode(template(body))
    assert_close([model(TWO), model(THREE)], expected)


@one_graph
def test_a_value_from_the_arguments_under_once(mode):
    model = template(lambda x: once(lambda: tf.Variable(x)) + 0)
    assert_close([model(TWO), mode(model)(THREE)], [2, 2])


@both_modes
@pytest.mark.parametrize(
    "make, expected",
    [
        (lambda value: fresh(lambda: tf.Variable(value)), 3),
        (lambda value: tf.Variable(lambda: value), 5),
        (lambda value: tf.Variable(value, name="v"), 5),
        (lambda value: once(lambda: tf.Variable(value)), 5),
    ],
)
def test_a_write_by_slice(mode, make, expected):
    def put(make, index, x):
        v = make([0.0, 0.0])
        v[index].assign(x)
        return tf.reduce_sum(v)

    refused("is written by slice or scatter", mode(template(put)), tf.Variable, 0, 2.0)
    model = mode(template(put))
    assert_close([model(make, 0, 2.0), model(make, 1, 3.0)], [2, expected])


@both_modes
@pytest.mark.parametrize(
    "make, expected",
    [
        (lambda x: fresh(lambda: tf.Variable(x, name="v")), 6),
        (lambda x: tf.Variable(lambda: x, name="v"), 4),
        (lambda x: once(lambda: tf.Variable(x, name="v")), 4),
    ],
)
def test_a_named_value_that_is_then_written(mode, make, expected):
    refused("and is then written", template(lambda x: tf.Variable(x, name="v").assign_add(1.0)), TWO)
    model = mode(template(lambda x: make(x).assign_add(1.0) + 0))
    assert_close([model(2.0), model(5.0)], [3, expected])


@one_graph
@pytest.mark.parametrize("keep, expected", [(fresh, 3), (once, 2.5)])
def test_a_metric(mode, keep, expected):
    refused("would average over all calls", mode(template(lambda x: keras.metrics.Mean()(x))), TWO)
    model = mode(template(lambda x: keep(keras.metrics.Mean)(x)))
    assert_close([model(TWO), model(THREE)], [2, expected])


@pytest.mark.parametrize("keep, expected", [(fresh, 3), (once, 4)])
def test_a_copy_of_a_variable(keep, expected):
    duplicate = functools.partial(copy.deepcopy, tf.Variable(2.0))
    refused("without TensorFlow's variable creators", template(lambda: duplicate().assign_add(1.0)))
    model = template(lambda: keep(duplicate).assign_add(1.0) + 0)
    assert_close([model(), model()], [3, expected])


class Counter:
    def __init__(self, start=0.0, assigned=None):
        self.count = tf.Variable(start, trainable=False)
        if assigned is not None:
            self.count.assign(assigned)

    def step(self):
        return self.count.assign_add(1.0) + 0


@both_modes
@pytest.mark.parametrize("make, expected", [(lambda: Counter(5.0), 7), (lambda: fresh(lambda: Counter(0.0, 5.0)), 6)])
def test_a_value_that_is_set_and_then_updated(mode, make, expected):
    refused("is set and then updated", mode(template(lambda: Counter(0.0, 5.0).step())))
    model = mode(template(lambda: make().step()))
    assert_close([model(), model()], [6, expected])


def loaded():
    layer = dense()
    layer.build(X.shape)
    layer.set_weights([X.numpy().T * 3])
    return layer


class Sliced(tf.Module):
    def __init__(self):
        self.w = tf.Variable([2.0, 0.0])
        self.w[1].assign(4.0)

    def __call__(self, x):
        return tf.reduce_sum(x * self.w)


class Tripled(Sliced):
    def __init__(self):
        self.w = tf.Variable([1.0, 1.0])
        self.w.assign(self.w * 3)


@both_orders
@pytest.mark.parametrize("make, verb", [(loaded, "sets"), (Sliced, "writes a part of"), (Tripled, "changes")])
def test_weights_that_are_set_on_every_call(first, then, make, verb):
    model = template(lambda: make()(X))
    refused(f"{verb} .* would undo its training", lambda: (model(), model()))
    model = template(lambda: once(make)(X))
    assert_close([first(model)(), then(train(model))()], [6, 60])


@both_orders
def test_another_starting_value(first, then):
    model = template(lambda x: Counter(0.0, x).count + 0)
    first(model)(2.0)
    refused("gives another starting value to", then(model), 3.0)
    model = template(lambda x: once(lambda: Counter(0.0, x)).count + 0)
    assert_close([first(model)(2.0), then(model)(3.0)], [2, 2])


def test_an_initial_value_from_inputs_that_the_trace_lacks():
    model, data = template(lambda x: x * tf.Variable(x, name="first")), tf.data.Dataset.from_tensors(3.0)
    refused("Call the template once eagerly first", data.map, model)
    model(TWO)
    assert_close(list(data.map(model)), 6)


def test_an_initial_value_that_reads_a_changed_variable():
    def snapshot(is_callable):
        source = tf.Variable(1.0, trainable=False)
        source.assign(4.0)
        return tf.Variable((lambda: source * 2) if is_callable else source * 2) + 0

    refused("reads a variable that this trace has changed", tf.function(template(snapshot)), True)
    assert_close(tf.function(template(snapshot))(False), 8)
    model = template(snapshot)
    assert_close([model(True), tf.function(model)(True)], [8, 8])


def test_a_saved_model_that_is_loaded_on_every_call(tmp_path):
    tf.saved_model.save(tf.train.Checkpoint(w=tf.Variable(2.0)), str(tmp_path))
    refused("has no initial value", template(lambda: tf.saved_model.load(str(tmp_path)).w + 0))
    model = template(lambda: once(lambda: tf.saved_model.load(str(tmp_path))).w + 0)
    assert_close([model(), tf.function(train(model))()], [2, 20])


@both_modes
def test_a_template_under_scratch(mode):
    refused("Make it outside scratch", mode(template(lambda: fresh(lambda: template(scale))(1.0))))

    @template
    def model():
        child = template(scale)
        with scratch():
            return child(1.0)

    assert_close([mode(model)(), train(model)()], [2, 20])


# Names


@both_modes
@pytest.mark.parametrize(
    "name, scope, reuse, expected", [("u", "a", None, 2), ("w", "b", None, 2), ("w", "a", v1.AUTO_REUSE, 1)]
)
def test_one_name_twice(mode, name, scope, reuse, expected):
    def twice(name, scope, reuse):
        with v1.variable_scope("a"):
            x = scale_by_name(1.0)
        with v1.variable_scope(scope, reuse=reuse):
            return scale_by_name(x, name)

    refused("already exists: it was made at", mode(template(twice)), "w", "a", None)
    model = template(twice)
    assert_close([mode(model)(name, scope, reuse), len(model.variables)], [4, expected])


@pytest.mark.parametrize("name, reuse, expected", [("other", None, 2), ("taken", True, 7)])
def test_a_name_from_outside(name, reuse, expected):
    with tf.Graph().as_default(), v1.Session() as session:
        v1.get_variable("taken/w", initializer=7.0)
        refused("already exists outside", make_template("model", scale_by_name, unique_name_="taken"), 1.0)
        with v1.variable_scope("", reuse=reuse):
            result = make_template("model", scale_by_name, unique_name_=name)(1.0)
        session.run(v1.global_variables_initializer())
        assert_close(session.run(result), expected)


@both_modes
@pytest.mark.parametrize("is_made, reuse", [(True, True), (False, v1.AUTO_REUSE)])
def test_reuse_of_nothing(mode, is_made, reuse):
    def body(is_made, reuse):
        if is_made:
            scale_by_name(1.0)
        with v1.variable_scope(v1.get_variable_scope(), reuse=reuse):
            return scale_by_name(3.0)

    refused("does not exist", mode(template(body)), False, True)
    assert_close(mode(template(body))(is_made, reuse), 6)


@both_modes
def test_a_layer_under_reuse(mode):
    def towers(make):
        with v1.variable_scope("tower"):
            left = make()(X)
        with v1.variable_scope("tower", reuse=True):
            return left + make()(X)

    refused(r"under reuse.*once\(lambda: ..., 'out'\)", mode(template(towers)), lambda: dense("out"))
    model = make_template("model", towers, make=lambda: once(lambda: dense("out"), "out"))
    assert_close([mode(model)(), train(model)(), len(model.variables)], [4, 40, 1])


def test_a_unique_name_that_is_taken():
    taken = make_template("model", scale, unique_name_="advised")
    taken(1.0)
    refused("another template has unique_name_", make_template("model", scale, unique_name_="advised"), 1.0)
    assert_close([train(taken)(1.0), make_template("model", scale, unique_name_="advised_too")(1.0)], [20, 2])


# Later calls


@both_modes
def test_another_shape(mode):
    model = template(lambda x: dense()(x))
    model(X)
    refused("was recorded as", mode(train(model)), tf.ones([1, 3]))
    assert_close([mode(model)(X * 2), mode(model.clone())(tf.ones([1, 3]))], [40, 3])


def branches(flag, names=(None, None)):
    return tf.cond(flag, lambda: scale(1.0, names[0]), lambda: scale(3.0, names[1]))


def test_a_new_variable():
    yes, no = tf.constant(True), tf.constant(False)
    plain, built, allowing = template(branches), template(branches), template(allow_new=True)(branches)
    plain(yes), built.build(yes), allowing(yes, "ab")
    refused("is new: the first call did not make it", plain, no)
    assert_close([train(built)(no), train(allowing)(no, "ab"), allowing(yes, "ab")], [60, 6, 20])


@both_modes
def test_a_new_variable_without_a_name(mode):
    model = template(allow_new=True)(lambda deep, name: scale(scale(1.0), name) if deep else 0.0)
    model(False, None)
    refused("has no name", mode(model), True, "outer")
    model = template(allow_new=True)(lambda deep: scale(scale(1.0, "inner"), "outer") if deep else 0.0)
    assert_close([model(False), mode(model)(True)], [0, 4])


def two_heads(make, phases):
    outputs = [make("train")(X)] if "train" in phases else []
    return outputs + ([make("test")(X)] if "test" in phases else [])


@both_modes
@pytest.mark.parametrize(
    "make, first_phases, allow_new, expected",
    [
        (lambda _: once(dense, "out"), ["train"], False, 20),
        (dense, ["train", "test"], False, 20),
        (dense, ["train"], True, 2),
    ],
)
def test_one_name_at_two_places(mode, make, first_phases, allow_new, expected):
    model = template(allow_new=allow_new)(lambda phases: two_heads(lambda _: dense("out"), phases))
    model(["train"])
    refused(r"one name at two places.*once\(lambda: ..., 'out'\)", mode(model), ["test"])
    model = template(allow_new=allow_new)(lambda phases: two_heads(make, phases))
    model(first_phases)
    assert_close(mode(train(model))(["test"]), expected)


def test_another_graph():
    model = template(scale)
    model(1.0)
    with tf.Graph().as_default(), v1.Session() as session:
        refused("its variables were made eagerly", model, 1.0)
        result = model.clone()(3.0)
        session.run(v1.global_variables_initializer())
        assert_close(session.run(result), 6)


# Loops


def over_a_tensor(step):
    x = tf.constant(1.0)
    for _ in tf.range(3):
        x = step(x)
    return x


def over_a_range():
    x = 1.0
    for _ in range(3):
        x = scale(x)
    return x


def before_the_loop():
    w = tf.Variable(2.0)
    return over_a_tensor(lambda x: x * w)


def in_a_while_loop():
    return tf.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, scale(x)), (0, 1.0))[1]


def in_a_child():
    return over_a_tensor(template(scale))


def numbered(x):
    with v1.variable_scope(None, default_name="block"):
        return scale_by_name(x)


@both_modes
@pytest.mark.parametrize("step", [scale, scale_by_name, numbered])
def test_a_loop_over_tensors(mode, step):
    refused("loop over tensors", mode(template(over_a_tensor)), step)


@both_orders
@pytest.mark.parametrize(
    "body, count", [(over_a_range, 3), (before_the_loop, 1), (in_a_while_loop, 1), (in_a_child, 1)]
)
def test_in_place_of_a_loop_over_tensors(first, then, body, count):
    model = template(body)
    assert_close([first(model)(), then(train(model))(), len(model.variables)], [8, 8000, count])


def weight(start, name=None):
    return tf.Variable(lambda: start, name=name) + 0


def alike(rates):
    return [weight(1.0) for rate in rates if random.random() < rate]


def by_index(rates):
    return [weight(i + 1.0) for i in range(len(rates)) if random.random() < rates[i]]


@both_modes
def test_turns_that_are_skipped_at_random(mode):
    refused("skips turns at random", mode(template(alike)), [1.0, 1.0])
    model = mode(template(by_index))
    assert_close([model([1.0, 1.0]), model([0.0, 1.0])], [1, 2, 2])


@both_modes
@pytest.mark.parametrize(
    "body",
    [
        lambda starts: [weight(start) for i, start in enumerate(starts) if start],
        lambda starts: list(map(lambda start: weight(start, f"w{start}"), filter(None, starts))),
    ],
)
def test_turns_that_look_alike(mode, body):
    model = template(lambda starts: list(map(weight, filter(None, starts))))
    model([2.0, 3.0])
    refused("this call passed it 1 times", mode(model), [None, 3.0])
    model = template(body)
    assert_close([model([2.0, 3.0]), mode(model)([None, 3.0])], [2, 3, 3])


@pytest.mark.skipif(sys.version_info >= (3, 11), reason="Only Python 3.10 gives equal lambdas one code object")
def test_equal_lambdas():
    def together():
        makers = [lambda: tf.Variable(2.0), lambda: tf.Variable(2.0)]
        return makers[0]() + makers[1]()

    def apart():
        makers = [lambda: tf.Variable(2.0)]
        makers += [lambda: tf.Variable(2.0)]
        return makers[0]() + makers[1]()

    refused("cannot tell apart the equal lambdas", template(together))
    model = template(apart)
    assert_close([model(), tf.function(train(model))(), len(model.variables)], [4, 40, 2])


# Who keeps what


@both_modes
def test_a_cache(mode):
    get = functools.cache(lambda key: dense())
    model = template(lambda key: get(key)(X))
    model("a")
    refused("and both are kept", mode(model), "b")
    keyed = template(allow_new=True)(lambda key: once(dense, name=key)(X))
    layers = {"a": dense(), "b": dense()}
    ready = template(lambda key: layers[key](X))
    for model in (keyed, ready):
        assert_close([model("a"), mode(train(model))("b"), model("a")], [2, 2, 20])


class Lazy:
    w = None

    def __call__(self, x):
        if self.w is None:
            self.w = tf.Variable(2.0)
        return x * self.w


@both_modes
def test_a_keeper_that_the_parent_makes_anew(mode):
    def parent(make):
        child = template(lambda keeper: keeper(1.0))
        return template(lambda: child(make()))

    refused("that the calling template makes anew", mode(parent(Lazy)))
    model = parent(lambda: once(Lazy))
    assert_close([mode(model)(), train(model)()], [2, 20])


@both_modes
@pytest.mark.parametrize(
    "wrong, right",
    [
        (lambda: (dense()(X) for _ in range(1)), lambda: [dense()(X) for _ in range(1)]),
        (lambda: map(scale, [1.0]), lambda: list(map(scale, [1.0]))),
    ],
)
def test_a_returned_generator(mode, wrong, right):
    refused("Return a list of its items", mode(template(wrong)))
    model = template(right)
    assert_close([mode(model)(), train(model)()], [2, 20])


def called(layer):
    layer(X)
    return layer


@both_modes
@pytest.mark.parametrize("body", [lambda: called(dense()), lambda: once(dense)])
def test_a_returned_layer(mode, body):
    refused("Call it before you return it", mode(template(lambda: dense())))
    model, layers = template(body), []
    assert_close(mode(lambda: layers.append(model()) or layers[0](X))(), 2)
    train(layers[0])
    assert_close(model()(X), 20)


@both_modes
def test_a_function_that_runs_again_for_its_gradient(mode):
    refused("Make that function a template too", mode(template(lambda x: tf.recompute_grad(scale)(x))), THREE)
    model = template(lambda x: tf.recompute_grad(template(scale))(x))

    def gradients():
        with tf.GradientTape() as tape:
            tape.watch(THREE)
            y = model(THREE)
        return tape.gradient(y, [THREE, *model.variables])

    model(THREE)
    train(model)
    assert_close(mode(gradients)(), [20, 3])


def test_a_variable_in_a_replicas_thread():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def summed(step):
        return template(lambda: strategy.reduce("SUM", strategy.run(step, (THREE,)), None))

    refused("is made in another thread", summed(scale))
    model = summed(template(scale))
    assert_close([model(), train(model)(), len(model.variables)], [12, 120, 1])


def in_two_threads(model, *arguments):
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(model, argument) for argument in arguments]
        return [future.result(20) for future in futures]


def test_two_threads_that_wait_for_each_other():
    def crossing(names, barrier):
        first = once(lambda: keras.optimizers.SGD(2.0), names[0])
        barrier.wait(20)
        return first.learning_rate * once(lambda: keras.optimizers.SGD(2.0), names[1]).learning_rate

    model = make_template("model", crossing, barrier=threading.Barrier(2))
    refused("each wait for what the other is making", in_two_threads, model, "ab", "ba")
    model = make_template("model", crossing, barrier=threading.Barrier(2))
    assert_close([model("ab", barrier=threading.Barrier(1)), in_two_threads(model, "ab", "ba")], [4, 4, 4])


def test_two_threads_that_make_one_variable():
    class Helper:
        def scale(self, barrier):
            result = scale(3.0)
            barrier.wait(20)
            return result

    def new_model():
        model, barrier = template(lambda helper, barrier: helper.scale(barrier)), threading.Barrier(2)

        def in_scope(helper, barrier=barrier):
            with tf.distribute.OneDeviceStrategy("CPU:0").scope():
                return model(helper, barrier)

        return in_scope

    refused("two threads made", in_two_threads, new_model(), Helper(), Helper())
    model = new_model()
    assert_close([model(Helper(), threading.Barrier(1)), in_two_threads(model, Helper(), Helper())], [6, 6, 6])


def test_a_child_in_a_graph_that_ran_before_its_saved_values():
    def restoring():
        child = make_template("child", scale_by_name)
        graph = tf.function(lambda x: child(x))
        graph(THREE)
        parent = template(lambda x: graph(x))
        parent.load({"child/w": 5.0})
        return parent

    again, built = restoring(), restoring()
    refused("before it could give that its saved values", again, THREE)
    built.build(THREE)
    assert_close([again(THREE), built(THREE)], [15, 15])


# with_values, losses and Keras


def test_with_values_and_wrong_arguments():
    called, built = make_template("called", scale_by_name), make_template("built", scale_by_name)
    refused("no variables to replace yet", called.with_values, {"w": 5.0})
    called(1.0), built.build(TWO)
    refused("takes the paths of named_variables", called.with_values, {"called/w": 5.0})
    refused("Pass a value like the variable", called.with_values, {"w": [5.0, 5.0]})
    for model in (called, built):
        assert_close(model.with_values(dict.fromkeys(model.named_variables, 5.0))(3.0), 15)


@both_modes
def test_with_values_under_recomputation(mode):
    model = template(lambda x, wrap: wrap(template(scale_by_name))(x))
    model(THREE, tf.recompute_grad)

    def gradient(wrap):
        with tf.GradientTape() as tape:
            tape.watch(TWO)
            y = model.with_values({"scale_by_name/w": TWO * TWO})(THREE, wrap)
        return tape.gradient(y, TWO)

    assert_close([mode(gradient)(tf.recompute_grad), mode(gradient)(eagerly)], [12, 12])


def test_with_values_under_an_inner_function():
    child = make_template("child", scale_by_name)
    graph = tf.function(lambda x: child(x))
    model = template(lambda x, step: step(x))
    model(THREE, child)
    refused("Put tf.function around the template", model.with_values({"child/w": 5.0}), THREE, graph)
    plain = template(lambda x: make_template("child", scale_by_name)(x))
    plain(THREE)
    outer = tf.function(lambda w: plain.with_values({"child/w": w})(THREE))
    assert_close([outer(TWO * 2), outer(THREE), plain(THREE)], [12, 9, 6])


@both_modes
def test_with_values_of_a_kept_layer(mode):
    kept, inline = template(lambda: once(dense, "out")(X)), template(lambda: dense("out")(X))
    kept(), inline()
    values = {"out/kernel": [[2.0], [3.0]]}
    assert_close([mode(kept.with_values(values))(), mode(inline.with_values(values))()], [5, 5])


def test_losses_of_another_graph():
    model = template(lambda x: dense(activity_regularizer=keras.regularizers.L1(0.5))(x))
    tf.function(model)(X)
    refused("cannot be read from here", lambda: model.losses)
    assert_close(tf.function(lambda x: (model(x), model.losses))(X * 3), [6, 3])


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no stateless_call")
def test_stateless_call():
    model = template(scale_by_name)
    layer = as_layer(model)
    layer(X)
    refused("stateless_call and StatelessScope cannot replace", layer.stateless_call, [5.0], [], X)
    assert_close(model.with_values({"w": 5.0})(X), X * 5)


def test_a_cell_with_dropout():
    cell, steps = keras.layers.SimpleRNNCell(2, dropout=0.5), tf.ones([1, 1, 2])
    refused("Give it the Keras cell itself", keras.layers.RNN(wrap_cell(cell)), steps)
    assert_close(keras.layers.RNN(cell)(steps), tf.tanh(X @ cell.kernel))


def test_a_clone_of_a_cell():
    def new_cell():
        return wrap_cell(keras.layers.SimpleRNNCell(1, activation=None, kernel_initializer="ones"))

    one, other, state = new_cell(), new_cell(), [tf.zeros([1, 1])]
    one(X, state)
    refused("Wrap a new cell instead", one.clone)
    assert_close([train(one)(X, state)[0], other(X, state)[0]], [20, 2])


# Wrong arguments


@pytest.mark.parametrize("body", [lambda: scale_by_name(1.0), lambda: once(dense)(X), lambda: fresh(lambda: scale(1))])
def test_outside_a_template(body):
    refused("works only inside a template", body)
    assert_close(template(body)(), 2)


@pytest.mark.parametrize(
    "words, wrong, right",
    [
        ("name must be a string", lambda: get_variable([3], "w"), lambda: get_variable("w", [3]).shape[0] - 1),
        ("once takes a function", lambda: once("dense", dense), lambda: once(dense, "dense")(X)),
        ("name must be a string", lambda: template(7)(scale), lambda: template("seven")(scale)(1.0)),
        ("is not callable", lambda: make_template("model", TWO), lambda: make_template("model", scale)(1.0)),
        ("as_layer takes a template", lambda: as_layer(scale), lambda: as_layer(template(scale))(X[:, :1])),
    ],
)
def test_a_wrong_argument(words, wrong, right):
    refused(words, template(wrong))
    assert_close(template(right)(), 2)


def test_a_generator_function():
    def powers(step):
        x = 1.0
        for _ in range(2):
            yield (x := step(x))

    refused("a generator or coroutine", template, powers)
    step = template(scale)
    assert_close([list(powers(step)), list(powers(train(step)))], [2, 4, 20, 400])


def test_an_instance_without_a_dict():
    class Slotted:
        __slots__ = ()

        @template
        def method(self, x):
            return scale(x)

    class WithDict(Slotted):
        __slots__ = ("__dict__",)

    refused("Add '__dict__' to __slots__", lambda: Slotted().method)
    instance = WithDict()
    assert_close([instance.method(1.0), train(instance.method)(1.0)], [2, 20])
