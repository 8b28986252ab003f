"""`scope` gives the paths of `variable_scope`, which is the oracle, and tells the turns of a loop apart."""

import itertools
import random

import pytest
import tensorflow as tf
from support import assert_close, both_modes, both_orders, keras, v1

from templates import TemplateError, get_variable, make_template, once, scope, template

X = tf.ones([1, 1])


def numbered(start=1.0):
    with v1.variable_scope(None, default_name="part"):
        return v1.get_variable("w", initializer=start) + 0


def variable(start):
    return tf.Variable(lambda: start) + 0


def layer(start):
    return keras.layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(start))(X)[0, 0]


def child(start):
    return make_template("child", variable)(start)


def kept(start):
    return once(lambda: tf.Variable(start)) + 0


def everything(outer, inner):
    found = []
    for i in range(2):
        with outer(f"block_{i}"):
            found += [get_variable("w", initializer=1.0) + 0, variable(2.0), layer(3.0), child(4.0), kept(5.0)]
            with inner("a/b"):
                found += [numbered(6.0), numbered(7.0), once(lambda: tf.Variable(8.0), "named") + 0]
    with outer("part"), inner("twice"):
        found.append(variable(9.0))
    with outer("part"), inner("twice"):
        found.append(variable(10.0))
    return [*found, numbered(11.0)]


@both_orders
@pytest.mark.parametrize("contexts", [(scope, scope), (scope, v1.variable_scope), (v1.variable_scope, scope)])
def test_the_paths_of_variable_scope(first, then, contexts):
    model, oracle = template(everything), template(everything)
    expected = oracle(v1.variable_scope, v1.variable_scope)
    assert_close(first(model)(*contexts), expected)
    assert list(model.named_variables) == list(oracle.named_variables)
    assert {"block_1/a/b/part_1/w", "part/twice/Variable_1", "part_1/w"} < set(model.named_variables)
    for each in model.variables:
        each.assign(-each)
    assert_close(then(model)(*contexts), [-value for value in expected])


def test_compiled_and_in_a_v1_graph():
    expected = template(everything)(scope, scope)
    model = template(compile=True)(lambda: everything(scope, scope))
    assert_close([model(), model()], [expected] * 2)
    with tf.Graph().as_default(), v1.Session() as session:

        @template
        def net():
            with scope("a"), scope("b"):
                return get_variable("w", initializer=2.0) + variable(3.0)

        results = [net(), net()]
        session.run(v1.global_variables_initializer())
        assert session.run(results) == [5, 5]
        assert [each.name for each in v1.global_variables()] == ["net/a/b/w:0", "net/a/b/Variable:0"]


@pytest.mark.parametrize(
    "name, in_graph", [("block", "block"), ("layer 1", "layer_1"), ("(3, 3)", "3_3"), ("é", "scope")]
)
def test_it_names_ops(name, in_graph):
    @template
    def net(x):
        with scope(name), scope("inner"):
            x = tf.sin(x * get_variable("w", []))
        return tf.cos(x)

    names = [op.name for op in tf.function(net).get_concrete_function(X).graph.get_operations()]
    assert {f"{net.variable_scope_name}{rest}" for rest in (f"{in_graph}/inner/Sin", "Cos")} < set(names)
    assert_close(net(X), tf.function(net)(X))
    assert list(net.named_variables) == [f"{name}/inner/w"]


@both_modes
def test_one_name_twice(mode):
    def twice(reuse):
        again = scope("block")
        with v1.variable_scope("all", reuse=reuse, initializer=tf.ones_initializer()):
            with again:
                first = get_variable("w", []) + numbered()
            with again:
                return first + get_variable("w", []) + numbered()

    with pytest.raises(TemplateError, match="'all/block/w' already exists"):
        mode(template(twice))(None)
    model = template(twice)
    assert_close([mode(model)(v1.AUTO_REUSE), model(v1.AUTO_REUSE)], [4, 4])
    assert list(model.named_variables) == ["all/block/w", "all/block/part/w"]


@both_modes
def test_an_error_leaves_the_scope(mode):
    @template
    def model():
        try:
            with scope("block"):
                raise KeyError
        except KeyError:
            return get_variable("w", []) + 0

    mode(model)()
    assert list(model.named_variables) == ["w"]


@pytest.mark.parametrize("name", ["", "a/", "/a", "a//b", 3, None, b"a"])
def test_a_bad_name(name):
    with pytest.raises(TemplateError, match="a scope's name must be a string with no empty part"):
        template(lambda: scope(name))()


def test_outside_a_template():
    with pytest.raises(TemplateError, match="scope works only inside a template"):
        scope("block")


class Block:
    def __init__(self, name, start):
        self.name, self.start = name, start


BLOCKS = [Block(name, start) for name, start in zip("abc", (2.0, 3.0, 5.0))]


def in_scope(make, name, start):
    with scope(name):
        return make(start)


def mapped(make, blocks):
    return list(map(lambda block: in_scope(make, block.name, block.start), blocks))


def guarded(make, blocks):
    found = []
    for block in blocks:
        if block.start:
            with scope(block.name):
                found.append(make(block.start))
    return found


def at_random(make, blocks):
    return [in_scope(make, f"{block.name}", block.start) for block in iter(blocks) if random.random() < 1]


@both_orders
@pytest.mark.parametrize(
    "body, make", itertools.product([mapped, guarded, at_random], [variable, layer, child, numbered])
)
def test_it_tells_turns_apart(first, then, body, make):
    model = template(body)
    assert_close(first(model)(make, BLOCKS), [2, 3, 5])
    others = [Block(name, 1.0) for name in "ca"]
    assert_close(then(model)(make, others), [5, 2])


@both_modes
def test_one_scope_for_all_turns_does_not(mode):
    with pytest.raises(TemplateError, match=r"skips turns at random.*with scope\(item.name\)"):
        mode(template(lambda: [in_scope(variable, "a", b.start) for b in iter(BLOCKS) if random.random() < 1]))()

    @template
    def model(skipped):
        return [in_scope(variable, "all", block.start) for block in BLOCKS if block.name != skipped]

    assert_close([model(""), mode(model)("a")], [2, 3, 5, 3, 5])


@both_modes
def test_it_tells_equal_names_apart(mode):
    @template(allow_new=True)
    def model(phases):
        found = []
        for phase, start in phases.items():
            with scope(phase):
                found.append(tf.Variable(lambda start=start: start, name="w") + 0)
        return found

    assert_close([model({"train": 2.0}), mode(model)({"test": 3.0}), model({"train": 0.0})], [2, 3, 2])
