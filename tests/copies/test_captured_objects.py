"""Copies and clones of templates that capture templates, layers and `tf.function`s."""

import concurrent.futures
import copy
import functools
import gc
import pickle

import pytest
import sonnet as snt
import tensorflow as tf
from support import both_modes, keras

from templates import TemplateError, make_template, once, template

X = tf.ones([1, 2])
both_ways = pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: t.clone(share=False)], ids=["copy", "clone"])


def one():
    return tf.Variable(1.0, name="w") * 1


def calling(child, **options):
    return template("net", **options)(lambda: child())


def assert_apart(first, second, mode=lambda f: f):
    expected = float(mode(first)())
    assert float(mode(second)()) == expected
    assert first.variables and list(first.named_variables) == list(second.named_variables)
    for variable in first.variables:
        variable.assign(tf.fill(variable.shape, 5.0))
    assert float(mode(second)()) == expected != float(mode(first)())
    for variable in second.variables:
        variable.assign(tf.fill(variable.shape, 5.0))
    assert float(mode(second)()) == float(mode(first)())


def in_a_method():
    class Holder:
        @tf.function
        def traced(self):
            return self.child()

        @template
        def child(self):
            return one()

    holder = Holder()
    return lambda: holder.traced()


CHILDREN = {
    "plain": lambda: template(one),
    "deep": lambda: calling(template(one)),
    "compiled": lambda: template(compile=True)(one),
    "under tf.function": lambda: tf.function(template(one)),
    "of a tf.function": lambda: template(tf.function(one)),
    "only a tf.function": lambda: tf.function(one),
    "method": in_a_method,
}


@both_ways
@pytest.mark.parametrize("order", ["built", "original first", "twin first"])
@pytest.mark.parametrize("kind", CHILDREN)
def test_a_twin_has_its_own_children(duplicate, order, kind):
    net = calling(CHILDREN[kind]())
    if order == "built":
        net()
    twin = duplicate(net)
    assert_apart(*((twin, net) if order == "twin first" else (net, twin)))


@both_ways
@both_modes
@pytest.mark.parametrize("options", [{}, {"compile": True}])
def test_twins_of_twins(duplicate, mode, options):
    first = duplicate(calling(tf.function(template(one)), **options))
    mode(first)()
    assert_apart(first, duplicate(first), mode)


@both_ways
def test_captured_clones_stay_apart(duplicate):
    inner = calling(template(one))
    other = inner.clone(share=False)
    net = template(lambda: inner() + other())
    twin = duplicate(net)
    assert_apart(net, twin)
    assert len(twin.variables) == 2


@both_ways
def test_a_tf_function_from_once(duplicate):
    child = template(one)
    net = template(lambda: once(lambda: tf.function(lambda: child()))())
    net()
    assert_apart(net, duplicate(net))


def test_clone_asks_whether_to_share():
    child = template(one)
    net = calling(child)
    with pytest.raises(TemplateError, match=r"'one'.*share=False.*share=True"):
        net.clone()()
    assert not child.built
    net()
    with pytest.raises(TemplateError, match=r"'one'.*share=False.*share=True"):
        net.clone()
    shared = net.clone(share=True)
    shared()
    assert shared.variables[0] is child.variables[0]


def test_a_clone_that_shares_no_variables_just_runs():
    double, passed = template(lambda x: 2 * x), template(one)

    @template
    def net(other, turns=1):
        own = once(lambda: make_template("own", one))() + make_template("inner", one)()
        return net(other, 0) if turns else double(own) + other()

    net(passed)
    twin = net.clone()
    twin(passed)
    assert [a is b for a, b in zip(net.variables, twin.variables, strict=True)] == [False, False, True]


def test_a_clone_made_inside_a_template():
    inner = calling(template(one))
    net = template(lambda: inner.clone(share=False)())
    net()
    net.variables[0].assign(3.0)
    assert (float(net()), len(net.variables), inner.built) == (3.0, 1, False)


def test_twins_without_captures_pay_nothing():
    twin = template(one).clone()
    twin()
    assert twin._store.plugins == ()


@pytest.mark.parametrize("make", [lambda: keras.layers.Dense(1), lambda: snt.Linear(1)], ids=["keras", "sonnet"])
@pytest.mark.parametrize("built", ["never", "by the template", "before"])
def test_a_captured_layer_can_only_be_shared(make, built):
    layer = make()
    net = template(lambda: layer(X))
    twin = copy.deepcopy(net)
    {"never": list, "by the template": net, "before": lambda: layer(X)}[built]()
    for share in (None, False):
        with pytest.raises(TemplateError, match=r"would share.*once.*share=True"):
            net.clone(share=share)()
    with pytest.raises(TemplateError, match=r"would share.*once"):
        twin()
    shared = net.clone(share=True)
    shared()
    assert len(shared.variables) == 2 * (built == "never")


def in_a_pool(child):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(child, X).result()


@both_ways
@pytest.mark.parametrize(
    "call, cause", [(in_a_pool, "another thread"), (lambda f: tf.recompute_grad(f)(X), "tf.recompute_grad")]
)
def test_ways_around_a_stand_in_are_refused(duplicate, call, cause):
    child = template(lambda x: x * one())
    net = template(lambda: call(child))
    net()
    twin = duplicate(net)
    for _ in range(2):
        with pytest.raises(TemplateError, match=cause):
            twin()
    net()


@both_ways
def test_the_advice_for_recompute_grad(duplicate):
    child = template(lambda x: x * one())
    advised = template(lambda: tf.recompute_grad(once(lambda: child.clone(share=False), "child"))(X)[0, 0])
    advised()
    assert_apart(advised, duplicate(advised))


@both_ways
def test_a_captured_graph_is_refused(duplicate):
    function = tf.function(template(one))
    concrete = function.get_concrete_function()
    net = template(lambda: concrete())
    net()
    with pytest.raises(TemplateError, match="through a traced graph"):
        duplicate(net)()


@both_ways
def test_a_captured_graph_whose_variables_are_gone(duplicate):
    graphs = [tf.function(template(one)).get_concrete_function()]
    gc.collect()
    with pytest.raises(AssertionError, match="deleted"):
        list(graphs[0].variables)
    net = template(lambda: one() * len(graphs))
    net()
    twin = duplicate(net)
    net.variables[0].assign(3.0)
    assert (net(), twin()) == (3.0, 1.0)


class Scaled(tf.Module):
    scale = 1.0

    @template
    def __call__(self):
        return self.scale * one()


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_shallow_copy_shares_variables_and_is_its_own_self(duplicate):
    model = Scaled()
    model()
    other = copy.copy(model)
    other.scale = 2.0
    other()
    model, other = duplicate((model, other))
    model.variables[0].assign(7.0)
    assert (float(model()), float(other()), float(copy.copy(model.__call__)())) == (7.0, 14.0, 7.0)
    assert len(other.variables) == 1


HIDDEN = template("hidden")(lambda: tf.Variable(0.0))


def test_a_template_that_is_reached_by_a_hidden_way_is_not_shared_unasked():
    net = template("net")(lambda: globals()["HIDDEN"]())
    with pytest.raises(TemplateError, match="cannot be followed"):
        net.clone(share=False)()
    assert net.clone(share=True)() is net()


def cached_by_lru():
    return functools.cache(lambda: tf.Variable(1.0, name="w"))


def cached_in_a_dict():
    cache = {}

    def get():
        if "w" not in cache:
            cache["w"] = tf.Variable(1.0, name="w")
        return cache["w"]

    return get


@both_ways
@pytest.mark.parametrize("cached", [cached_by_lru, cached_in_a_dict])
def test_a_cached_variable_is_not_shared(duplicate, cached):
    model = calling(cached())
    model()
    with pytest.raises(TemplateError, match=r"would share 'w'.*once\(lambda"):
        duplicate(model)
    with pytest.raises(TemplateError, match="would share 'w'"):
        calling(cached()).clone()()
    model = calling(lambda: once(lambda: tf.Variable(1.0), "w") * 1)
    model()
    assert_apart(model, duplicate(model))


@both_ways
@both_modes
def test_a_copy_trains_its_own_child(duplicate, mode):
    child = template("child")(one)

    @template
    def step():
        value = child()
        for variable in child.trainable_variables:
            variable.assign_add(1.0)
        return value

    step.build()
    twin = duplicate(step)
    assert [float(mode(twin)()) for _ in range(3)] == [1, 2, 3] and float(child()) == 1


@pytest.mark.parametrize("wrap", [lambda base: base, lambda base: [keras.Sequential([base])]], ids=["itself", "inside"])
@pytest.mark.parametrize("order", ["built", "original first", "twin first"])
def test_a_pretrained_model_that_once_keeps_is_not_shared_unasked(wrap, order):
    base = keras.Sequential([keras.Input([2]), keras.layers.Dense(1, kernel_initializer="ones")])
    net = template(lambda: tf.nest.flatten(once(lambda: wrap(base), "base"))[0](X)[0, 0])
    if order == "built":
        net()
        assert_apart(net, copy.deepcopy(net))
    twins = [] if order == "built" else [copy.deepcopy(net), net.clone(share=False)]
    if order == "original first":
        net()
    for twin in [*twins, lambda: net.clone()()]:
        with pytest.raises(TemplateError, match=r"would share.*inside the factory"):
            twin()
    assert float(net.clone(share=True)()) == float(net())


BASE = keras.layers.Dense(1)


def on_the_base():
    return once(lambda: BASE, "base")(X)


def test_an_early_pickle_in_the_same_process_does_not_share_it_either():
    with pytest.raises(TemplateError, match="would share"):
        pickle.loads(pickle.dumps(template(on_the_base)))()


@both_ways
@both_modes
def test_in_a_twin_every_use_of_a_child_means_its_own(duplicate, mode):
    child, target = template("child")(one), template("target")(one)
    child()
    doubled = child.with_values({"w": 2.0})

    @template
    def net(freeze=False):
        child(), target()
        if freeze:
            child.trainable = False
        target.load(child)
        shifted = child.with_values({path: w + 1 for path, w in child.named_variables.items()})
        return shifted() + 10 * child.with_outputs()()[0] + 100 * doubled() + 1000 * target()

    assert float(net()) == 1212
    twin = duplicate(net)
    twin()
    twin.named_variables["child/w"].assign(3.0)
    assert (float(mode(twin)(freeze=True)), float(net())) == (3234, 1212)
    assert child.trainable and not twin.children["child"].trainable
