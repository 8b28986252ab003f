"""A call has the same site eagerly and in a trace, however it is wrapped, named or compiled."""

import contextlib
import functools
import sys
import warnings

import pytest
import tensorflow as tf
from support import assert_close, both_modes, both_orders, imported, keras, python

from templates import TemplateError, template

X = tf.ones([1, 1])


def count():
    return tf.Variable(0.0, trainable=False).assign_add(1.0) * tf.Variable(2.0)


def wrapped(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        defaults = {}
        return function(*args, **defaults, **kwargs)

    return wrapper


class Wrapper:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self):
        return self.__wrapped__()


@contextlib.contextmanager
def context():
    yield


@both_orders
@pytest.mark.parametrize("decorate", [wrapped, lambda function: wrapped(wrapped(function)), Wrapper, context()])
def test_a_decorated_helper(first, then, decorate):
    helper = decorate(count)

    @template
    def model(twice):
        extra = helper() if twice else 0.0
        return [extra, helper()]

    assert_close([first(model)(True), then(model)(False), then(model)(True)], [2, 2, 0, 4, 4, 6])
    assert len(model.variables) == 4


@both_orders
def test_a_decorated_body(first, then):
    model = template(wrapped(count))
    assert_close([first(model)(), then(model)()], [2, 4])


@both_modes
def test_with_values_in_a_converted_function(mode):
    @template
    def model(x):
        return keras.layers.Dense(1, name="out", kernel_initializer="ones")(x) * tf.Variable(2.0, name="gain")

    @tf.function
    def shifted(bias):
        return model.with_values({"out/bias": bias, "gain": 3.0})(X)

    mode(model)(X)
    assert_close([shifted(tf.ones(1)), shifted(tf.zeros(1)), model(X)], [6, 3, 2])


@both_modes
def test_a_tuple_of_a_generator_expression(mode):
    model = template("model")(lambda: tuple(count() for _ in range(2)))
    assert_close([mode(model)(), mode(model)()], [2, 2, 4, 4])
    assert len(model.variables) == 4


def in_all():
    found = []
    assert all(found.append(count()) is None for _ in range(2))
    return found


def in_any():
    found = []
    assert not any(found.append(count()) for _ in range(2))
    return found


@both_orders
@pytest.mark.parametrize("body", [in_all, in_any])
def test_builtins_that_python_3_14_runs_without_a_call(first, then, body):
    model = template(body)
    assert_close([first(model)(), then(model)()], [2, 2, 4, 4])
    assert len(model.variables) == 4


METHOD = """import tensorflow as tf

class Model:
    def {name}(self, x):
        total = tf.Variable(0.0, trainable=False)
        total.assign(total + x)
        return total * tf.Variable(x * 2, name="first")
"""


@both_orders
@pytest.mark.parametrize("name", ["_call", "build", "call", "_initialize"])
def test_a_methods_name_does_not_matter(tmp_path, first, then, name):
    cls = imported(tmp_path / "method.py", METHOD.format(name=name)).Model
    model = template("model")(lambda x: getattr(cls(), name)(x))
    assert_close([first(model)(tf.constant(1.0)), then(model)(tf.constant(3.0))], [2, 8])


@both_orders
def test_a_constructor_may_update_a_variable(first, then):
    class Step:
        def __init__(self):
            steps = tf.Variable(0, trainable=False)
            self.number = steps.assign(steps + 1) + 0

    model = template("model")(lambda: Step().number)
    assert_close([first(model)(), then(model)(), model()], [1, 2, 3])


@both_orders
def test_a_layer_with_a_name_that_keras_will_count_to(first, then):
    keras.layers.Dense(1)
    name = f"dense_{int(keras.layers.Dense(1).name.rpartition('_')[2]) + 3}"
    model = template("model")(lambda: keras.layers.Dense(1)(X) + keras.layers.Dense(1, name=name)(X))
    expected = first(model)()
    assert_close([model(), model(), then(model)(), model()], [expected] * 4)
    assert list(model.named_variables)[::2] == ["dense/kernel", f"{name}/kernel"]


WARNS = """import tensorflow as tf

PATTERN = "\\d+"

def function(flag):
    return tf.Variable(2.0) + 0 if flag else tf.Variable(3.0) + 0
"""


@both_orders
def test_a_file_that_warns_when_it_is_parsed(tmp_path, first, then):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        function = imported(tmp_path / "warns.py", WARNS).function
        warnings.filterwarnings("error", message=".*invalid escape")
        model = template(function)
        assert_close([first(model)(True), then(model)(True)], [2, 2])
        with pytest.raises(TemplateError, match="is new"):
            then(model)(False)


BLIND = """import tensorflow as tf
from templates import TemplateError, get_variable, once, template

def by_place(flag):
    return tf.Variable(2.0) + 0 if flag else tf.Variable(3.0) + 0

def by_name(flag):
    return get_variable("a", initializer=2.0) + 0 if flag else get_variable("b", initializer=3.0) + 0

def by_once(flag):
    layer = once(lambda: tf.keras.layers.Dense(1, kernel_initializer="ones"), "a" if flag else "b")
    return layer(tf.ones([1, 2 if flag else 3]))[0, 0]

for body in (by_place, by_name, by_once):
    for is_traced_first in (False, True):
        model = template(allow_new=True)(body)
        calls = [tf.function(model), model] if is_traced_first else [model, tf.function(model)]
        try:
            print([float(call(flag)) for call in calls for flag in (True, False)], len(model.variables))
        except TemplateError as error:
            print("no source positions" in str(error))
"""


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 has no -X no_debug_ranges")
def test_without_columns_places_are_refused_and_names_work(tmp_path):
    (tmp_path / "blind.py").write_text(BLIND, "utf-8")
    # With -B, so that no bytecode without columns is left for other runs.
    lines = python("-B", "-X", "no_debug_ranges", tmp_path / "blind.py").splitlines()
    assert lines == ["True"] * 2 + ["[2.0, 3.0, 2.0, 3.0] 2"] * 2 + ["[2.0, 3.0, 2.0, 3.0] 4"] * 2
