"""`copy.deepcopy` and `pickle`."""

import copy
import pickle

import numpy as np
import pytest
import sonnet as snt
import stored_models
import tensorflow as tf
from stored_models import Holder, X, every_kind
from support import assert_close, both_modes, keras, python

from templates import TemplateError, get_variable, make_template, once, template, wrap_cell

both_ways = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)


def assert_independent(original, twin, call=lambda model: model(X)):
    expected = call(original)
    assert list(twin.named_variables) == list(original.named_variables)
    assert_close(call(twin), expected)
    for variable in twin.variables:
        variable.assign(variable + 1)
    assert_close(call(original), expected)
    changed = call(twin)
    assert not np.allclose(changed, expected)
    for variable in original.variables:
        variable.assign(variable + 1)
    assert_close(call(original), changed)


@both_ways
@both_modes
@pytest.mark.parametrize("options", [{}, {"compile": True}])
def test_every_kind(duplicate, mode, options):
    model = template(**options)(every_kind)
    model(X)
    assert_independent(model, duplicate(duplicate(model)), lambda model: mode(model)(X))


@both_ways
def test_captured_children_and_recursion(duplicate):
    stored_models.parent(X)
    assert_independent(stored_models.parent, duplicate(duplicate(stored_models.parent)))


@both_ways
def test_an_instance_with_its_templates(duplicate):
    holder = Holder()
    holder.forward(X)
    twin = duplicate(holder)
    assert_independent(holder.forward, twin.forward)
    assert len(twin.variables) == len(holder.variables)


@both_ways
def test_a_cell(duplicate):
    cell = wrap_cell(keras.layers.GRUCell(3))
    cell(X, [X])
    assert_independent(cell, duplicate(cell), lambda cell: cell(X, [X])[0])


@both_ways
def test_unbuilt(duplicate):
    model = template(every_kind)
    twin = duplicate(model)
    twin(X)
    assert (model.built, twin.built) == (False, True)


def with_a_table_and_a_lambda(x):
    table = once(lambda: tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [0.5]), 0.0))
    return x * get_variable("w", [3], regularizer=lambda w: tf.reduce_sum(w)) + table.lookup(tf.constant(1))


@both_ways
def test_tables_and_lambda_regularizers(duplicate):
    model = template(with_a_table_and_a_lambda)
    model(X)
    twin = duplicate(model)
    assert_independent(model, twin)
    assert_close(twin.losses, model.losses)


def test_a_captured_layer_cannot_be_copied():
    layer = snt.Linear(3)
    model = template("model")(lambda x: layer(x))
    model(X)
    with pytest.raises(TemplateError, match=r"would share 'linear/w'.*once"):
        copy.deepcopy(model)


MODULE = """
import tensorflow as tf
from templates import template
{before}
@template
def model(flag):
    if flag:
        return tf.Variable(lambda: tf.random.normal([{shape}]), trainable=False) + 0
    {comment}
    return tf.Variable(lambda: tf.random.normal([]), trainable=False) + 0
"""


def test_a_pickle_after_the_code_has_moved_or_changed(tmp_path):
    file = tmp_path / "moving.py"
    file.write_text(MODULE.format(before="", comment="", shape=""))
    dump = (
        "import pickle; from moving import model; print(model(True), model(False)); pickle.dump(model, open('p', 'wb'))"
    )
    expected = python("-B", "-c", dump, cwd=tmp_path)
    file.write_text(MODULE.format(before="def other():\n    return tf.Variable(0)\n", comment="# new", shape=""))
    load = "import pickle; model = pickle.load(open('p', 'rb')); b = model(False); print(model(True), b)"
    assert python("-B", "-c", load, cwd=tmp_path) == expected
    file.write_text(MODULE.format(before="", comment="", shape="1"))
    with pytest.raises(AssertionError, match="stood for other variables"):
        python("-B", "-c", load, cwd=tmp_path)
    file.write_text(MODULE.format(before="", comment="", shape="").replace("False)", "False, shape=[])"))
    with pytest.raises(AssertionError, match="the code that made it has changed"):
        python("-B", "-c", load, cwd=tmp_path)


def test_a_deep_copy_with_a_keras_model_as_a_bound_argument():
    model = make_template("model", lambda x, layer: layer(x), layer=keras.Sequential([keras.layers.Dense(2)]))
    expected, twin = model(X), copy.deepcopy(model)
    model.variables[1].assign_add([1.0, 1.0])
    assert_close(twin(X), expected)


def with_a_head(x):
    return once(lambda: keras.layers.Dense(1, dtype="mixed_bfloat16"), "head")(x)


@both_ways
def test_mixed_precision(duplicate):
    model = template(with_a_head)
    model(X)
    twin = duplicate(model)
    assert_independent(model, twin, lambda model: tf.cast(model(X), tf.float32))
    with tf.GradientTape() as tape:
        y = twin(X)
    assert all(gradient is not None for gradient in tape.gradient(y, twin.trainable_variables))


@both_ways
def test_a_template_that_was_built_under_a_strategy(duplicate):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = template(every_kind)
        model(X)
    assert_independent(model, duplicate(model))
