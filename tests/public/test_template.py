"""Rules 7 to 10, `build`, `clone`, and bad input."""

import argparse
import copy
import gc
import inspect
import weakref

import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
from support import assert_close, both_modes, both_orders, keras, same_objects, traced, v1

from templates import Template, TemplateError, as_layer, get_variable, make_template, once, scratch, template

X = tf.ones([2, 3])


def linear(x):
    return x @ get_variable("w", [x.shape[-1], 3])


def centre(x):
    return x - tf.Variable(tf.reduce_mean(x), name="mean")


# Rule 7


@pytest.mark.parametrize(
    "call", [lambda f, x: f(x), lambda f, x: tf.function(f)(x), lambda f, x: (f.build(x), f(x))[1]]
)
def test_initial_value_from_the_inputs(call):
    model = template(centre)
    assert_close(call(model, tf.constant([1.0, 3.0])), np.array([-1, 1]))
    assert_close(model(tf.constant([2.0, 2.0])), np.zeros(2))


def in_later_trace(model):
    maybe = tf.function(lambda x, call: model(x) if call else x)
    maybe(X, False), maybe(X, True)


@pytest.mark.parametrize(
    "call",
    [
        in_later_trace,
        lambda model: model.build(tf.TensorSpec([2])),
        lambda model: tf.data.Dataset.from_tensors(X).map(model),
        lambda model: tf.function(lambda x: tf.while_loop(lambda _: False, lambda y: [model(y)], [x]))(X),
        lambda model: tf.function(model, jit_compile=True)(X),
    ],
)
def test_initial_value_that_cannot_be_evaluated(call):
    model = template(centre)
    with pytest.raises(TemplateError, match=r"'mean'.*once eagerly"):
        call(model)
    assert not model.built


def test_initial_value_from_other_variables_and_functions():
    @template
    def model():
        w = tf.Variable(tf.random.normal([2]), name="w")
        doubled = tf.function(lambda x: 2 * x)(tf.concat([w, [1.0]], 0))
        return tf.Variable(doubled, name="twice"), tf.Variable(lambda: doubled + 1, name="more")

    model.build()
    w, twice, more = model.variables
    assert_close([twice, more], [np.append(2 * w, 2), np.append(2 * w + 1, 3)])


@pytest.mark.parametrize(
    "call", [lambda f, x: tf.function(f)(x), lambda f, x: next(iter(tf.data.Dataset.from_tensors(x).map(f)))]
)
def test_autograph_converts_the_function(call):
    @template
    def absolute(x):
        if x < 0:
            x = -x
        return x * tf.Variable(2.0)

    assert float(call(absolute, tf.constant(-3.0))) == 6


@both_modes
def test_the_users_exceptions_arrive_unchanged(mode):
    class Odd(Exception):
        def __init__(self, code, detail):
            super().__init__(code, detail)

    @template
    def model():
        raise Odd(3, "three")

    with pytest.raises(Odd) as caught:
        mode(model)()
    assert caught.value.args == (3, "three")


# Rule 8


@both_orders
def test_a_shared_child_is_listed_by_each_parent(first, then):
    child = template("child")(linear)
    one, two = template("one")(lambda x: child(child(x))), template("two")(lambda x: child(x) * tf.Variable(2.0))
    first(one)(X), then(two)(X)
    assert (list(one.named_variables), list(two.named_variables)) == (["child/w"], ["child/w", "Variable"])
    assert one.variables[0] is two.variables[0] is child.variables[0]


@both_orders
def test_recursion(first, then):
    @template
    def power(n):
        w = tf.Variable(2.0)
        return w * power(n - 1) if n else 1.0

    assert (float(first(power)(3)), float(then(power)(5)), len(power.variables)) == (8, 32, 1)


@both_orders
def test_children_made_anew_get_their_variables_back(first, then):
    @template
    def parent(x, skip):
        extra = 0.0 if skip else make_template("block", linear)(x)
        return extra, [make_template("block", linear)(x) for _ in range(2)]

    assert_close(first(parent)(X, False)[1], then(parent)(X, True)[1])
    assert list(parent.named_variables) == ["block/w", "block_1/w", "block_2/w"]


def test_children_of_one_name_first_called_in_different_calls():
    children = [template("child")(linear) for _ in range(2)]
    parent = template("parent")(lambda index: children[index](X))
    assert not np.allclose(parent(0), parent(1))
    assert list(parent.named_variables) == ["child/w", "child_1/w"]


class Model(tf.Module):
    @template
    def forward(self, x):
        return linear(x)

    @tf.function
    @template
    def compiled(self, x):
        return linear(x)


class Derived(Model):
    @template
    def forward(self, x):
        return super().forward(x) * tf.Variable(2.0)


@pytest.mark.parametrize("method", ["forward", "compiled"])
def test_each_instance_owns_tracks_and_frees_a_template(method):
    one, two = Model(), Model()
    outputs = [getattr(model, method)(X) for model in (one, two, one)]
    assert_close(outputs[0], outputs[2])
    assert not np.allclose(outputs[0], outputs[1])
    variable = weakref.ref(*one.variables)
    del one
    gc.collect()
    assert variable() is None


def test_overriding_and_shallow_copies():
    derived = Derived()
    assert_close(derived.forward(X), 2 * Model.forward(derived, X))
    assert list(derived.forward.named_variables) == ["forward/w", "Variable"]
    assert copy.copy(derived).forward is not derived.forward


@both_orders
def test_methods_of_captured_and_inline_instances(first, then):
    captured = [Model(), Model()]
    parent = template("parent")(lambda x: [model.forward(x) for model in (*captured, Model())])
    outputs = first(parent)(X)
    assert_close(then(parent)(X), outputs)
    assert_close([model.forward(X) for model in captured], outputs[:2])
    assert len(parent.variables) == 3


def test_an_instance_passed_in_later_has_its_own_template():
    parent = template("parent")(lambda model: model.forward(X))
    assert not np.allclose(parent(Model()), parent(Model()))


# Rule 9


def test_paths_have_no_process_wide_counters():
    def body(x):
        x = keras.layers.Dense(3)(keras.layers.Dense(3, use_bias=False)(x))
        return snt.Linear(3, with_bias=False)(keras.layers.Dense(3, use_bias=False, name="head")(x))

    for _ in range(2):
        model = template(body)
        model(X)
        assert list(model.named_variables) == [
            "dense/kernel",
            "dense_1/kernel",
            "dense_1/bias",
            "head/kernel",
            "linear/w",
        ]


# Rule 10


@both_orders
def test_a_failed_first_call_starts_clean(first, then):
    @template
    def model(x, fail):
        x = make_template("inner", linear)(x) + linear(x) + keras.layers.Dense(3)(x) + once(lambda: snt.Linear(3))(x)
        if fail:
            raise KeyError("stop")
        return x

    with pytest.raises(KeyError):
        first(model)(X, True)
    assert (model.built, model.variables) == (False, [])
    then(model)(tf.ones([2, 5]), False)
    assert list(model.named_variables) == ["inner/w", "w", "dense/kernel", "dense/bias", "linear/w", "linear/b"]


def test_what_a_captured_layer_built_in_a_failed_call_is_listed_after_the_retry():
    layer = snt.Linear(3)
    model = template("model")(lambda x, divisor: layer(x) * (1 / divisor))
    with pytest.raises(ZeroDivisionError):
        model(X, 0)
    assert model.variables == []
    model(X, 1)
    assert same_objects(model.variables, [layer.w, layer.b])


def test_what_a_failed_call_left_on_self_is_listed_after_the_retry():
    class Lazy:
        kept = None

        @template
        def forward(self, size):
            if self.kept is None:
                self.kept = tf.Variable(1.0, name="kept")
            self.latest = tf.Variable(tf.ones(size), name="latest")
            return 1 / (size - 1)

    lazy = Lazy()
    with pytest.raises(ZeroDivisionError):
        lazy.forward(1)
    lazy.forward(2)
    assert same_objects(
        [lazy.forward.named_variables.pop(path) for path in ("kept", "latest")], [lazy.kept, lazy.latest]
    )
    assert len(lazy.forward.variables) == 2


def test_a_template_from_once_is_a_child():
    parent = template("parent")(lambda x: once(lambda: make_template("inner", linear))(x))
    assert_close(parent(X), parent(X))
    assert list(parent.named_variables) == ["inner/w"]


# build and clone


@pytest.mark.parametrize("argument", [tf.TensorSpec([None, 3]), X, np.ones([2, 3], np.float32)])
def test_build_traces_both_branches_and_runs_nothing(argument):
    @template
    def model(inputs):
        tf.Variable(0, trainable=False, name="calls").assign_add(1)
        tf.debugging.assert_equal(tf.reduce_sum(inputs["x"]), -1.0 + tf.random.uniform([]))
        return tf.cond(inputs["x"][0, 0] > 0, lambda: get_variable("a", []) + 0, lambda: get_variable("b", []) + 0)

    model.build({"x": argument})
    assert (model.built, list(model.named_variables), int(model.named_variables["calls"])) == (
        True,
        ["calls", "a", "b"],
        0,
    )


def test_clone_is_unbuilt_and_independent():
    model = template(linear)
    model(X)
    twin = model.clone()
    assert (twin.built, twin.func, twin.name) == (False, linear, "linear")
    assert twin(tf.ones([1, 5])).shape == (1, 3)


@both_modes
def test_templates_of_one_tf_function_are_independent(mode):
    function = tf.function(linear)

    class Traced:
        @template
        @tf.function
        def forward(self, x):
            return linear(x)

    first = template(function)
    models = [first, template(function), first.clone(), Traced().forward, Traced().forward]
    assert_close([mode(model)(X) for model in models], [X @ model.named_variables["w"] for model in models])
    assert len({id(model.variables[0]) for model in models}) == 5


def test_looks_like_its_function():
    def body(x, scale=2):
        """Scales."""

    model = template(body)
    assert (model.__name__, model.__doc__, inspect.signature(model)) == ("body", "Scales.", inspect.signature(body))
    assert isinstance(model, Template) and isinstance(model, tf.Module)


@pytest.mark.parametrize("name", ["two words", "a/b", "_private", "größe", ""])
@both_orders
def test_any_string_is_a_name(name, first, then):
    model = template(name)(lambda x: linear(x) * tf.Variable(1.0))
    assert_close(first(model)(X), then(model)(X))
    assert (model.name, list(model.named_variables)) == (name, ["w", "Variable"])


def test_tf_function_reads_the_signature():
    model = tf.function(template("model")(lambda x, scale=2.0: x * scale))
    assert_close([model(x=X), model(X, scale=3.0)], [2 * X, 3 * X])


@pytest.mark.parametrize("signature", [None, [tf.TensorSpec(X.shape)]])
def test_tf_function_leaves_bound_keywords_as_they_are(signature):
    def body(x, flags, sizes, scale=1.0):
        return x * tf.Variable(flags.gain) * float(sizes.sum()) * scale

    model = make_template("model", body, flags=argparse.Namespace(gain=2.0), sizes=np.array([1, 2]))
    assert_close([tf.function(model, input_signature=signature)(X), model(X)], [6 * X, 6 * X])
    assert_close(tf.function(lambda x: model(x, sizes=np.array([4]), scale=0.5))(X), 4 * X)


def test_tf_function_may_override_a_bound_keyword():
    model = make_template("model", lambda x, sizes: x * len(sizes), sizes=[1, 2])
    assert_close([tf.function(model)(X), tf.function(model)(X, sizes=[1, 2, 3])], [2 * X, 3 * X])


def test_an_argument_that_contains_itself():
    settings = {"gain": 2.0}
    settings["root"] = settings
    assert_close(template("model")(lambda x, settings: x * tf.Variable(1.0) * settings["gain"])(X, settings), 2 * X)


def test_a_template_can_be_an_argument_of_a_function():
    model = template(linear)
    assert_close(tf.function(lambda f, x: f(x))(model, X), model(X))


# Bad input


def generator():
    yield


async def coroutine():
    pass


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: template(3), "must be a string"),
        (lambda: make_template(None, linear), "must be a string"),
        (lambda: make_template(linear), "must be a string"),
        (lambda: make_template("name", 3), "3 is not callable"),
        (lambda: template("name")("text"), "not callable"),
        (lambda: make_template("name", linear, custom_getter_=3), "3 is not callable"),
        (lambda: template(generator), "generator"),
        (lambda: template("name")(coroutine), "coroutine"),
        (lambda: get_variable("w", []), "only inside a template"),
        (lambda: traced(get_variable)("w", []), "only inside a template"),
        (scratch, "only inside a template"),
        (lambda: once(list), "only inside a template"),
        (template("name")(lambda: once(3)), "takes a function"),
        (lambda: as_layer(linear), "takes a template"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(TemplateError, match=message):
        attempt()


def test_another_graph():
    model = template(linear)
    with tf.Graph().as_default():
        model(tf.ones([2, 3]))
    with pytest.raises(TemplateError, match=r"clone\(\)"):
        model(X)
    with tf.Graph().as_default():
        with pytest.raises(TemplateError, match=r"another graph.*clone\(\)"):
            model(tf.ones([2, 3]))
        model.clone()(tf.ones([2, 3]))
        assert len(v1.global_variables()) == 1


def test_a_template_without_variables_works_in_any_graph():
    double = template(lambda x: make_template("inner", lambda: x * 2)())
    for _ in range(2):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            assert session.run(double(tf.constant(2.0))) == 4
    assert float(double(tf.constant(3.0))) == 6


@pytest.mark.parametrize("dtype", [tf.int32, tf.bool, tf.float64])
def test_an_initializers_name_with_any_dtype(dtype):
    model = template("model")(lambda: get_variable("n", [], dtype, "zeros", trainable=False))
    assert model() is model() and (model().dtype, float(model().numpy())) == (dtype, 0)
