"""`Template.children`, and `submodules`."""

import gc
import weakref

import pytest
import tensorflow as tf
from support import assert_close, both_modes, same_objects

from templates import TemplateError, get_variable, make_template, once, scope, template


def scale(x, by=2.0):
    return x * get_variable("w", initializer=by)


def block(x):
    return make_template("attention", scale, by=3.0)(x)


@both_modes
def test_every_kind_of_child_has_the_path_of_its_variables(mode):
    shared = template("shared")(scale)

    @template
    def model(x):
        for index in range(2):
            with scope(f"block_{index}"):
                x = block(shared(x))
        return once(lambda: make_template("outer", block))(x)

    assert model.children == {}
    mode(model)(1.0)
    children = model.children
    assert list(children) == ["block_0/shared", "block_0/attention", "block_1/attention", "outer", "outer/attention"]
    assert children["block_0/shared"] is shared
    for path, child in children.items():
        assert all(model.named_variables[f"{path}/{own}"] is each for own, each in child.named_variables.items())
    mode(model)(1.0)
    assert same_objects(model.children.values(), children.values())
    assert set(map(id, model.submodules)) == set(map(id, children.values()))
    children["block_1/attention"].load({"w": 5.0})
    assert_close([mode(children["block_1/attention"])(1.0), model(1.0)], [5, 180])


def test_an_inner_child_keeps_nothing_of_its_parents_call():
    @template
    def model(x):
        return make_template("child", lambda: scale(x))()

    model(x := tf.ones(2))
    with pytest.raises(TemplateError, match="a function that is gone when that call ends"):
        model.children["child"]()
    model(x := tf.ones(2))
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


@both_modes
def test_children_that_close_over_a_loops_variable(mode):
    @template
    def model(x):
        for rate in (2.0, 3.0):
            x = make_template(f"by_{rate:.0f}", lambda x: scale(x, 1.0) * rate)(x)  # noqa: B023
        return x

    mode(model)(1.0)
    assert [float(child(1.0)) for child in model.children.values()] == [2, 3]


def test_a_child_with_a_dict_among_its_keywords():
    def configured(x, config):
        return tf.cast(scale(x, config["by"]["first"]), config["dtype"])

    model = template(lambda x: make_template("child", configured, config={"by": {"first": 3.0}, "dtype": tf.int32})(x))
    assert_close([model(1.0), model.children["child"](2.0)], [3, 6])
