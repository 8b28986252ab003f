"""Rules 1 to 6: which variable a request gets."""

import gc
import weakref

import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
from support import assert_close, both_modes, both_orders, eagerly, keras, same_objects, traced, v1

from templates import TemplateError, get_variable, make_template, once, scratch, template

X = tf.ones([2, 3])


def weight():
    return tf.Variable(lambda: tf.random.normal([]))


def dense(units=3, **options):
    return keras.layers.Dense(units, **options)


# Rule 1


@both_orders
def test_state_persists(first, then):
    @template
    def count():
        return tf.Variable(0, trainable=False).assign_add(1) + 0

    assert [int(first(count)()), int(then(count)()), int(count())] == [1, 2, 3]


@both_orders
def test_generator_advances(first, then):
    noise = template("noise")(lambda: tf.random.Generator.from_seed(1).normal([2]))
    reference = tf.random.Generator.from_seed(1)
    assert_close([first(noise)(), then(noise)()], [reference.normal([2]), reference.normal([2])])


@both_orders
def test_callable_initial_value_runs_once(first, then):
    runs = []
    model = template("model")(lambda: tf.Variable(lambda: runs.append(1) or 1.0) + 0)
    first(model)(), then(model)()
    assert runs == [1]


def test_global_generator_is_not_the_templates():
    tf.random.set_global_generator(None)
    model = template("model")(lambda: tf.random.get_global_generator().normal([]))
    model()
    assert model.variables == []


@both_orders
@pytest.mark.parametrize("captured", [True, False])
@pytest.mark.parametrize("make", [weight, lambda: get_variable("w", [])])
def test_inner_function_has_one_set_over_its_traces(first, then, captured, make):
    def scale(x):
        return x * make()

    shared = tf.function(scale)

    @template
    def model(x):
        inner = shared if captured else tf.function(scale)
        return inner(x), inner(x[0])

    outputs = [first(model)(tf.ones([2, 2])), then(model)(tf.ones([3, 1]))]
    (w,) = model.variables
    assert_close([tf.reduce_mean(y) for y in tf.nest.flatten(outputs)], [w] * 4)


@pytest.mark.parametrize("wrap", [eagerly, tf.function, lambda f: tf.function(f, jit_compile=True)])
@pytest.mark.parametrize("make", [lambda x: tf.Variable(x), lambda x: get_variable("w", initializer=x)])
def test_scratch_starts_afresh(wrap, make):
    @template
    def model(x):
        with scratch():
            total = make(x)
        total.assign_add(1.0)
        return total + 0

    call = wrap(model)
    assert [float(call(tf.constant(x))) for x in (1.0, 1.0, 5.0)] == [2, 2, 6]
    assert model.variables == []


@both_modes
def test_gradients_pass_a_function_with_scratch_variables(mode):
    @template
    def model():
        with scratch():
            offset = tf.Variable(2.0)
        return offset * tf.Variable(3.0)

    with tf.GradientTape() as tape:
        y = mode(model)()
    assert_close(tape.gradient(y, model.variables), [2.0])


# Rule 2


@both_modes
def test_one_name_twice_needs_reuse(mode):
    twice = template("twice")(lambda: get_variable("w", []) + v1.get_variable("w", []))
    with pytest.raises(TemplateError, match=r"'w' already exists.*test_requests.py:\d+.*AUTO_REUSE"):
        mode(twice)()


def test_one_name_twice_is_refused_on_later_calls_too():
    model = template("model")(lambda turns: [get_variable("w", []) for _ in range(turns)])
    model(1)
    with pytest.raises(TemplateError, match="already exists"):
        model(2)


@both_orders
@pytest.mark.parametrize("reuse", [True, v1.AUTO_REUSE])
def test_reuse(first, then, reuse):
    @template
    def model():
        with v1.variable_scope("a"), v1.variable_scope("b"):
            made = v1.get_variable("w", [2])
        with v1.variable_scope("a", reuse=reuse), v1.variable_scope("b"):
            assert v1.get_variable("w") is made
        with v1.variable_scope("a") as scope:
            scope.reuse_variables()
            assert get_variable("b/w", [2]) is made

    first(model)(), then(model)()
    assert list(model.named_variables) == ["a/b/w"]


@both_modes
def test_reuse_of_nothing(mode):
    @template
    def model():
        with v1.variable_scope("a", reuse=True):
            return v1.get_variable("w", [])

    with pytest.raises(TemplateError, match=r"'a/w'.*does not exist"):
        mode(model)()


@both_orders
def test_default_names_restart(first, then):
    @template
    def model():
        for _ in range(2):
            with v1.variable_scope(None, default_name="block"):
                for _ in range(2):
                    with v1.variable_scope(None, default_name="part"):
                        get_variable("w", [])

    first(model)(), then(model)()
    assert list(model.named_variables) == ["block/part/w", "block/part_1/w", "block_1/part/w", "block_1/part_1/w"]


@pytest.mark.parametrize(
    "initializer", ["ones", keras.initializers.Ones(), keras.initializers.Ones, tf.ones_initializer()]
)
def test_initializers(initializer):
    model = template("model")(lambda: get_variable("w", [2], initializer=initializer))
    assert_close(model(), np.ones(2))


def test_a_name_and_a_variable_of_that_name_are_two():
    model = template("model")(lambda: (tf.Variable(1.0, name="v"), get_variable("v", initializer=2.0)))
    assert same_objects(model(), model())
    assert {path: float(value) for path, value in model.named_variables.items()} == {"v": 1, "v_1": 2}


# Rule 3


def by_statement(flag):
    if flag:
        return weight() + 0
    return weight() + 0


def by_expression(flag):
    return (weight() if flag else weight()) + 0


def by_lambda(flag):
    return tf.cond(tf.convert_to_tensor(flag), lambda: weight() + 0, lambda: weight() + 0)


def by_different_lambdas(flag):
    return tf.cond(tf.convert_to_tensor(flag), lambda: weight() * 1, lambda: weight() + 0)


def by_long_statement(flag):
    return tf.add(
        0.0,
        weight()
        if flag
        else weight(),
    )  # fmt: skip


@pytest.mark.parametrize("body", [by_statement, by_expression, by_lambda, by_different_lambdas, by_long_statement])
def test_branches_have_their_own_variables(body):
    model = template(body)
    model.build(tf.TensorSpec([], tf.bool))
    assert len(model.variables) == 2
    for flag, variable in zip((True, False), model.variables, strict=True):
        assert_close([model(flag), traced(model)(flag), tf.function(model)(tf.constant(flag))], [variable] * 3)


@pytest.mark.parametrize("body", [by_statement, by_expression, by_lambda, by_long_statement])
@both_modes
def test_an_unseen_branch_never_gets_the_other_ones_variable(body, mode):
    model = template(body)
    model(True)
    with pytest.raises(TemplateError, match="is new"):
        mode(model)(False)


@both_orders
def test_loops_and_comprehensions_make_one_variable_a_turn(first, then):
    @template
    def model():
        found = [weight() for _ in range(2)]
        for _ in range(2):
            found.append(tf.Variable(lambda: tf.random.normal([]), name="w"))
        return [variable + 0 for variable in (*found, *(weight() for _ in range(2)))]

    assert_close(first(model)(), then(model)())
    assert list(model.named_variables) == ["Variable", "Variable_1", "w", "w_1", "Variable_2", "Variable_3"]


@both_orders
def test_a_function_without_source(first, then):
    namespace = {"weight": weight}
    exec("def body(flag):\n    a = weight() if flag else 0.\n    return a + weight()", namespace)
    model = template(namespace["body"])
    first(model)(True)
    assert_close(then(model)(False), model.variables[1])


@both_orders
def test_layer_names_that_look_automatic(first, then):
    @template
    def model(x, numbers):
        return [dense(name=f"dense_{number}")(x) for number in numbers]

    _, second = first(model)(X, [1, 2])
    assert_close(then(model)(X, [2]), [second])
    assert "dense_2/kernel" in model.named_variables


# Rule 4


def with_while_loop(make, x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y + make()), (0, x[0]))[1]


def with_map_fn(make, x):
    return tf.reduce_sum(tf.map_fn(lambda y: y + make(), x))


def with_scan(make, x):
    return tf.scan(lambda total, y: total + make(), x, 0.0)[-1]


def with_foldl(make, x):
    return tf.foldl(lambda total, y: total + make(), x, 0.0)


def with_maximum_iterations(make, x):
    return tf.while_loop(lambda _: True, lambda y: [y + make()], [x[0]], maximum_iterations=3)[0]


def with_nested_loops(make, x):
    return tf.reduce_sum(tf.map_fn(lambda y: with_while_loop(make, y[None]), x)) / 3


def numbered_scope():
    with v1.variable_scope(None, default_name="part"):
        return v1.get_variable("w", [])


@both_orders
@pytest.mark.parametrize(
    "loop", [with_while_loop, with_map_fn, with_scan, with_foldl, with_maximum_iterations, with_nested_loops]
)
@pytest.mark.parametrize(
    "make",
    [
        weight,
        numbered_scope,
        lambda: get_variable("w", []),
        lambda: dense(1, use_bias=False)(tf.ones([1, 1]))[0, 0],
        lambda: make_template("inner", weight)(),
        lambda: once(weight),
    ],
)
def test_a_tensorflow_loop_has_one_set(first, then, loop, make):
    model = template("model")(lambda x: loop(make, x))
    outputs = [first(model)(tf.zeros(3)), then(model)(tf.zeros(3))]
    (w,) = model.variables
    assert_close(outputs, [3 * tf.reduce_sum(w)] * 2)


@both_orders
@pytest.mark.parametrize("make", [lambda: tf.Variable(3.0), lambda: get_variable("limit", initializer=3.0)])
def test_a_loops_condition_has_one_set(first, then, make):
    model = template("model")(lambda: tf.while_loop(lambda i: i < make(), lambda i: [i + 1], [0.0])[0])
    assert float(first(model)()) == 3
    (limit,) = model.variables
    limit.assign(5.0)
    assert float(then(model)()) == float(model()) == 5


@both_orders
def test_python_loops_in_and_around_a_tensorflow_loop(first, then):
    @template
    def model(x):
        return [with_while_loop(lambda: sum(weight() for _ in range(2)), x) for _ in range(2)]

    assert_close(first(model)(tf.zeros(1)), then(model)(tf.zeros(1)))
    assert len(model.variables) == 4


@both_modes
@pytest.mark.parametrize("make", [weight, lambda: get_variable("w", [])])
def test_a_for_loop_over_a_tensor_is_refused(mode, make):
    @template
    def model(n):
        total = 0.0
        for _ in tf.range(n):
            total += make()
        return total

    with pytest.raises(TemplateError, match="loop over tensors"):
        mode(model)(tf.constant(3))


def test_turns_that_a_tensor_skips():
    @template
    def model(flags):
        return [tf.cond(flags[i], lambda: weight() + 0, lambda: tf.zeros([])) for i in range(2)]

    model.build(tf.TensorSpec([2], tf.bool))
    assert_close(model(tf.constant([True, True])), model.variables)
    assert_close(model(tf.constant([False, True])), [0, model.variables[1]])


@both_orders
def test_a_layer_that_makes_variables_in_its_call(first, then):
    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = dense()

        def call(self, x):
            return dense()(self.inner(x)) * weight()

    captured = Block()
    model = template("model")(lambda x: Block()(captured(x)))
    assert_close(first(model)(X), then(model)(X))
    assert len(model.variables) == 10


# Rule 5


@both_modes
@pytest.mark.parametrize(
    "make",
    [
        lambda x: tf.Variable(x, name="w"),
        lambda x: tf.Variable(tf.zeros_like(x)),
        lambda x: tf.Variable(lambda: tf.zeros_like(x)),
        lambda x: get_variable("w", x.shape, x.dtype),
        lambda x: get_variable("w", initializer=x),
    ],
)
@pytest.mark.parametrize("other, text", [(tf.ones(3), r"float32 \(3,\)"), (tf.ones(2, tf.float64), r"float64 \(2,\)")])
def test_another_shape_or_dtype(mode, make, other, text):
    model = template("model")(lambda x: make(x) + 0)
    model(tf.ones(2)), model(tf.ones(2))
    line = r"\S+test_requests.py:\d+"
    with pytest.raises(
        TemplateError, match=rf"'model'.* as float32 \(2,\) at {line}, but {line} asks for {text}.*clone"
    ):
        mode(model)(other)


@both_modes
def test_new_variables(mode):
    def body(name, trainable=True):
        return tf.Variable(1.0, name=name, trainable=trainable) + 0

    strict, lenient = template(body), template(allow_new=True)(body)
    strict("a"), lenient("a")
    with pytest.raises(TemplateError, match=r"'b' at .* is new.*\n  a at .*\n.*allow_new=True"):
        mode(strict)("b")
    with pytest.raises(TemplateError, match="has no name"):
        mode(lenient)(None)
    mode(strict)("state", trainable=False), mode(lenient)("b")
    assert (list(strict.named_variables), list(lenient.named_variables)) == (["a", "state"], ["a", "b"])


@pytest.mark.parametrize("late", [lambda: make_template("inner", weight)(), lambda: once(dense)(X), lambda: dense()(X)])
def test_new_children_and_layers_are_new_variables(late):
    model = template("model")(lambda more: late() if more else None)
    model(False)
    with pytest.raises(TemplateError, match="is new"):
        model(True)


# Rule 6


@both_orders
@pytest.mark.parametrize("make", [dense, lambda: snt.Linear(3)])
def test_captured_and_inline_layers_on_one_line(first, then, make):
    captured = make()

    @template
    def model(x):
        return [layer(x) for layer in (captured, make())]

    outputs = first(model)(X)
    assert_close(then(model)(X), outputs)
    assert len(model.variables) == 4
    assert not np.allclose(*outputs)


@both_orders
@pytest.mark.parametrize("make", [dense, lambda: snt.Linear(3)])
def test_objects_passed_in_turn_keep_their_own(first, then, make):
    model = template("model")(lambda x, layer=None: (layer or make())(x))
    inline, one, two = first(model)(X), make(), make()
    outputs = [inline, then(model)(X, one), first(model)(X, two)]
    assert len({float(y[0, 0]) for y in outputs}) == 3
    assert_close([model(X), one(X), two(X)], outputs)
    assert len(model.variables) == 2


@both_modes
def test_a_second_optimizer_gets_its_own_slots(mode):
    @template
    def step(optimizer):
        w = tf.Variable(1.0, name="w")
        optimizer.apply_gradients([(tf.constant(1.0), w)])

    one, two = keras.optimizers.Adam(0.1), keras.optimizers.Adam(0.1)
    for optimizer in (one, one, two):
        mode(step)(optimizer)
    assert (int(one.iterations.numpy()), int(two.iterations.numpy())) == (2, 1)
    assert_close(step.named_variables["w"], 0.7, 1e-4)


def test_a_layer_passed_in_later_is_not_kept_alive():
    model = template("model")(lambda layer: layer(X))
    model(snt.Linear(3))
    later = snt.Linear(3)
    model(later)
    variable = weakref.ref(later.w)
    del later
    gc.collect()
    assert variable() is None


@both_orders
def test_an_object_that_keeps_nothing_is_only_a_helper(first, then):
    class Helper:
        def apply(self, x):
            return dense()(x) * weight()

    model = template("model")(lambda x, helper: helper.apply(x))
    assert_close(first(model)(X, Helper()), then(model)(X, Helper()))
    assert len(model.variables) == 3


@both_orders
def test_a_layer_stored_on_each_call_is_still_inline(first, then):
    class Model:
        @template
        def forward(self, x):
            self.layer = dense()
            return self.layer(x)

    model = Model()
    assert_close([first(model.forward)(X), then(model.forward)(X)], [model.forward(X)] * 2)


@both_orders
def test_a_layer_made_by_the_parent_and_built_by_the_child(first, then):
    child = template("child")(lambda x, layer: layer(x))
    parent = template("parent")(lambda x: child(x, dense()))
    assert_close(first(parent)(X), then(parent)(X))
    assert list(parent.named_variables) == ["dense/kernel", "dense/bias"]


def test_a_captured_layer_behind_many_objects():
    table = [[object(), []] for _ in range(20_000)] + [[snt.Linear(3), snt.Linear(3)]]
    model = template("model")(lambda index: table[-1][index](X))
    assert not np.allclose(model(0), model(1))


def test_layers_that_the_function_caches_by_key_never_share():
    heads = {}

    @template
    def model(x, task):
        if task not in heads:
            heads[task] = snt.Linear(3)
        return heads[task](x)

    assert_close(model(X, "a"), model(X, "a"))
    with pytest.raises(TemplateError, match="both are kept"):
        model(X, "b")


def test_a_log_of_each_calls_layers_is_no_cache():
    log = []
    model = template("model")(lambda: log.append(snt.Linear(3)) or log[-1](X))
    assert_close(model(), model())


@both_orders
def test_a_captured_sequential_of_layers_that_make_variables_in_call(first, then):
    class Scale(keras.layers.Layer):
        def call(self, x):
            return x * weight()

    captured = keras.Sequential([Scale(), Scale()])
    model = template("model")(lambda x: captured(x))
    outputs = [first(model)(X), then(model)(X)]
    assert_close(outputs, [X * tf.reduce_prod(model.variables)] * 2)
    assert len(model.variables) == 2


@both_orders
def test_a_plain_constructor_starts_weights_once_and_updates_state_each_time(first, then):
    class Net:
        def __init__(self):
            self.w, self.calls = tf.Variable(0.0), tf.Variable(0.0, trainable=False)
            self.w.assign(5.0)
            self.calls.assign(self.calls + 1)

    model = template("model")(lambda: Net().w + 0)
    assert float(first(model)()) == 5
    model.variables[0].assign(7.0)
    then(model)()
    assert_close(model.variables, [7, 2])
