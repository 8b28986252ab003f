"""Rules 6, 8 and 10: who keeps what a call makes, whatever else is on the heap or running in other threads."""

import collections
import contextlib
import functools
import gc
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf
from support import assert_close, both_modes, both_orders, keras

from templates import TemplateError, make_template, once, template
from templates._frames import heap_walk

X = tf.ones([1, 2])
PATIENCE = 20  # Seconds. Only a test that fails waits that long.


def dense():
    return keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")


def scale(x):
    return x * tf.Variable(lambda: 1.0)


class Learner:
    def __init__(self, size):
        self.history = collections.deque({"step": [step]} for step in range(size))
        self.latest = types.SimpleNamespace(layers={})
        self.captured = dense()

    @template
    def inline(self, x):
        return dense()(x)

    @template
    def stored(self, x):
        self.latest.layers["head"] = head = dense()
        return head(x)

    @template
    def outside(self, x):
        return self.captured(x)

    @template
    def kept(self, x):
        return once(dense)(x)


@both_orders
@pytest.mark.parametrize("size", [0, 400, 3000])
def test_unrelated_data_does_not_change_who_owns_a_layer(first, then, size):
    model = Learner(size).stored
    first(model)(X)
    model.variables[0].assign([[2.0], [3.0]])
    assert_close([then(model)(X), model(X)], [5, 5])


@pytest.mark.parametrize("method", ["inline", "stored", "outside", "kept"])
def test_later_calls_do_not_visit_unrelated_data(method, monkeypatch):
    learner, visited, parts = Learner(100), set(), heap_walk._parts
    model = getattr(learner, method)
    model(X)
    monkeypatch.setattr(heap_walk, "_parts", lambda item: visited.add(id(item)) or parts(item))
    assert_close([model(X), model(X), tf.function(model)(X)], [2, 2, 2])
    assert id(learner.history) not in visited
    heap_walk.Reach([learner]).everything()
    assert id(learner.history) in visited


def in_a_dict(make):
    cache = {"nested": {}}

    def get(key):
        if key not in cache["nested"]:
            cache["nested"][key] = make()
        return cache["nested"][key]

    return get


def in_a_list(make):
    cache = [None, None]

    def get(key):
        if cache[key] is None:
            cache[key] = make()
        return cache[key]

    return get


def in_attributes(make):
    cache = types.SimpleNamespace()

    def get(key):
        if not hasattr(cache, f"item{key}"):
            setattr(cache, f"item{key}", make())
        return getattr(cache, f"item{key}")

    return get


def in_a_defaultdict(make):
    cache = collections.defaultdict(make)
    return lambda key: cache[key]


def in_an_lru_cache(make):
    return functools.lru_cache(maxsize=8)(lambda key: make())


every_cache = pytest.mark.parametrize(
    "cached", [in_a_dict, in_a_list, in_attributes, in_a_defaultdict, in_an_lru_cache]
)


@both_orders
@every_cache
def test_a_cache_that_the_first_call_fills(first, then, cached):
    get = cached(lambda: tf.Variable(1.0))
    model = template("model")(lambda keys: [get(key) + 0 for key in keys])
    first(model)([0, 1])
    model.variables[1].assign(3.0)
    assert_close(then(model)([1, 0]), [3, 1])


@both_modes
@every_cache
@pytest.mark.parametrize("make", [lambda: tf.Variable(1.0), dense, lambda: make_template("child", scale)])
def test_a_cache_that_a_later_call_fills(mode, cached, make):
    get = cached(make)

    @template
    def model(key):
        item = get(key)
        return tf.reduce_sum(item(X) if callable(item) else item * X)

    assert_close([mode(model)(0), model(0)], [2, 2])
    with pytest.raises(TemplateError, match="two keys would share one variable"):
        mode(model)(1)
    model.variables[0].assign(model.variables[0] * 3)
    with contextlib.suppress(TemplateError):  # What the refused call left in the cache is not the first key's.
        assert_close(model(1), 2)


@both_modes
def test_a_cache_that_is_passed_as_an_argument(mode):
    @template
    def model(cache, key):
        if key not in cache:
            cache[key] = tf.Variable(1.0)
        return cache[key] + 0

    cache = {}
    assert_close([mode(model)(cache, "a"), model(cache, "a")], [1, 1])
    for given in ({}, cache):
        with pytest.raises(TemplateError, match="two keys would share one variable"):
            mode(model)(given, "b")


@both_modes
def test_a_parent_keeps_only_the_children_that_it_made(mode):
    @template
    def parent(passed):
        return passed(2.0) + make_template("own", scale)(3.0)

    passed = make_template("passed", scale)
    assert_close(mode(parent)(passed), 5)
    assert list(parent.named_variables) == ["passed/Variable", "own/Variable"]
    references = [weakref.ref(passed), weakref.ref(passed.variables[0])]
    del passed
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert list(parent.named_variables) == ["own/Variable"]


@pytest.mark.parametrize("method", ["inline", "outside", "kept"])
def test_a_first_call_does_not_hold_up_an_unrelated_one(method):
    inside, finished, layer = threading.Event(), threading.Event(), dense()

    @template
    def slow():
        result = layer(X) + once(dense)(X)
        inside.set()
        return result, finished.wait(PATIENCE)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(slow)
        assert inside.wait(PATIENCE)
        assert_close(getattr(Learner(0), method)(X), 2)
        finished.set()
        assert_close(future.result(), [4, True])


def test_children_in_a_thread_pool():
    heads = [make_template("head", lambda x: once(dense)(x)) for _ in range(3)]

    @template
    def parent(x):
        x = scale(x)
        with ThreadPoolExecutor(3) as pool:
            futures = [pool.submit(head, x) for head in reversed(heads)]
            return [future.result(PATIENCE) for future in futures]

    parent(X)
    assert sorted(parent.named_variables) == ["Variable", *(f"head{n}/dense/kernel" for n in ("", "_1", "_2"))]
    assert {id(head.variables[0]) for head in heads} < set(map(id, parent.variables))
    heads[0].variables[0].assign([[2.0], [3.0]])
    assert_close(parent(X), [2, 2, 5])
