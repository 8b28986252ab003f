"""Whether an object is newer than a call does not depend on when the garbage collector runs."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf
from support import assert_close, both_orders, keras

from templates import template
from templates._engine.call import running
from templates._frames import object_ages


class Thing:
    pass


@pytest.fixture(params=["default", "disabled", "eager"])
def collector(request):
    threshold = gc.get_threshold()
    if request.param == "disabled":
        gc.disable()
    elif request.param == "eager":
        gc.set_threshold(20, 10, 10**9)
    yield
    gc.set_threshold(*threshold)
    gc.enable()


@pytest.fixture
def ages(collector):
    ages = object_ages.Ages()
    gc.callbacks.append(ages.callback)
    yield ages
    gc.callbacks.remove(ages.callback)


@pytest.mark.parametrize("generation", [None, 0, 1])
def test_order_across_a_collection(ages, generation):
    old, call, early = Thing(), Thing(), Thing()
    if generation is not None:
        gc.collect(generation)
    late = Thing()
    assert [ages.is_newer(item, call) for item in (old, early, late)] == [False, True, True]
    assert ages.is_newer(late, early) and not ages.is_newer(early, late)


def test_order_across_a_full_collection(collector):
    old = Thing()

    @template
    def model():
        mark, new = Thing(), Thing()
        gc.collect()
        return running.ages.is_newer(old, mark), running.ages.is_newer(new, mark)

    assert model() == (False, True)


def test_nested_calls(ages):
    outer, between, inner, last = Thing(), Thing(), Thing(), Thing()
    assert [ages.is_newer(item, call) for item in (between, last) for call in (outer, inner)] == [1, 0, 1, 1]


def test_many_objects_that_use_the_ids_of_older_ones(ages):
    old = [Thing() for _ in range(20_000)]
    gc.collect(0)
    call = Thing()
    del old[::2]
    new = [Thing() for _ in range(20_000)]
    is_new = ages.newer_than(call)
    assert all(map(is_new, new)) and not any(map(is_new, old))


def test_a_collection_in_another_thread(ages):
    old, call, new = Thing(), Thing(), Thing()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gc.collect, 0).result()
    assert (ages.is_newer(old, call), ages.is_newer(new, call)) == (False, True)


@both_orders
def test_inline_and_passed_layers_are_told_apart(collector, first, then):
    def dense(start):
        return keras.layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(start))

    @template
    def model(passed):
        inline = dense(1.0)
        gc.collect(0)
        return [inline(tf.ones([1, 1])), passed(tf.ones([1, 1]))]

    assert_close(first(model)(dense(2.0)), [1, 2])
    model.variables[0].assign([[5.0]])
    assert_close(then(model)(dense(3.0)), [5, 3])


def test_another_thread_can_fill_a_tuple_meanwhile():
    """Python fails to resize a tuple that anything else refers to, as a list of the young objects would."""
    paused, asked = threading.Event(), threading.Event()

    def items():
        yield 1
        paused.set()
        asked.wait(5)

    def let_the_other_finish(frame, event, argument):
        if event == "c_return" and argument in (gc.get_objects, next):
            asked.set()
            future.exception()

    with ThreadPoolExecutor() as pool:
        gc.collect()
        future = pool.submit(lambda: tuple(items()))
        paused.wait()
        try:
            sys.setprofile(let_the_other_finish)
            object_ages.Ages().is_newer(paused, asked)
        finally:
            sys.setprofile(None)
        assert future.result() == (1,)


def test_a_call_that_outlasts_many_collections(ages):
    old, call, early = Thing(), Thing(), Thing()
    for _ in range(1500):
        gc.collect(0)
    assert [ages.is_newer(item, call) for item in (old, early, Thing())] == [False, True, True]
    assert len(ages.lists) < 1000


def test_no_callback_stays_and_none_runs_python():
    before, frames = gc.callbacks[:], []

    def collect():
        sys.setprofile(lambda frame, event, _: frames.append(frame.f_globals["__name__"]) if event == "call" else None)
        gc.collect(0)
        sys.setprofile(None)
        return gc.callbacks[len(before) :]

    assert len(template(collect)()) == 1 and gc.callbacks == before
    assert not [module for module in frames if module.startswith("templates")]


def test_what_another_callback_allocates_is_not_missed():
    """Another thread can run during such a callback."""
    made = []

    @template
    def model():
        gc.collect(0)
        return made.pop().weight()

    class Inline(tf.Module):
        def weight(self):
            self.w = tf.Variable(1.0)
            return self.w

    gc.callbacks.append(other := lambda phase, _: phase == "start" and made.append(Inline()))
    try:
        assert model() is model()
    finally:
        gc.callbacks.remove(other)
