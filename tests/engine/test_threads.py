"""Calls from several threads at once."""

import functools
import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf
from stored_models import PATHS, X, every_kind
from support import assert_close, both_modes, imported, is_ours, same_objects, traced, v1

from templates import get_variable, make_template, template


def race(*calls):
    barrier = threading.Barrier(len(calls))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(calls)) as pool:
            futures = [pool.submit(lambda call=call: (barrier.wait(), call())[1]) for call in calls]
            return [future.result(timeout=120) for future in futures]
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("attempt", range(3))
@pytest.mark.parametrize("options", [{}, {"compile": True}])
def test_eight_threads_make_one_set(attempt, options):
    model = template(**options)(every_kind)
    calls = [lambda: model(X)] * 5 + [lambda: traced(model)(X)] * 2
    calls.append(lambda: list(tf.data.Dataset.from_tensors(X).repeat(8).map(model, num_parallel_calls=4))[-1])
    outputs = race(*calls) + race(*calls)
    assert sorted(model.named_variables) == sorted(PATHS)
    assert_close(outputs, [model(X)] * 16)


@pytest.mark.parametrize("attempt", range(5))
def test_two_templates_that_call_each_other(attempt):
    @template
    def ping(turns):
        return tf.Variable(2.0) * (pong(turns - 1) if turns else 1.0)

    @template
    def pong(turns):
        return tf.Variable(3.0) * (ping(turns - 1) if turns else 1.0)

    assert_close(race(lambda: ping(3), lambda: pong(3)), [36, 36])
    assert (len(ping.variables), len(pong.variables)) == (2, 2)


def stumbling(function):
    """Lets the other threads run at each line of the library, but for those that walk a syntax tree."""

    lines = set()

    def pause(frame, event, argument):
        if is_ours(frame) and not frame.f_code.co_filename.endswith(("source.py", "bytecode.py")):
            lines.add((frame.f_code, frame.f_lineno))
            time.sleep(0)
            return pause

    def call():
        sys.settrace(pause)
        try:
            return function()
        finally:
            sys.settrace(None)
            assert len(lines) > 100

    return call


UNREAD = """import tensorflow as tf

def function():
    return [tf.Variable({number}), tf.Variable({number}), tf.Variable({number})]
"""


@both_modes
def test_threads_that_are_the_first_to_read_a_file(tmp_path, mode):
    for number in range(10):
        text = UNREAD.format(number=number) + "unused = 1 + 2\n" * 200
        model = template(imported(tmp_path / f"unread{number}.py", text).function)
        found = []
        race(*[stumbling(lambda model=model, found=found: mode(lambda: found.append(model()))())] * 8)
        assert len(model.variables) == 3
        assert all(same_objects(variables, model.variables) for variables in found)


def in_every_order(prepare, fewest_points=100):
    """Pauses one thread as each function of the library returns, while this one makes a whole call.

    `prepare` gives the two calls and a check of their results, anew for each point.
    """
    seen = set()

    def interleave(first, second, check):
        paused, done = threading.Event(), threading.Event()

        def pause(frame, event, argument):
            if event == "return" and is_ours(frame) and not paused.is_set():
                place = (frame.f_code, frame.f_back and (frame.f_back.f_code, frame.f_back.f_lasti))
                if place not in seen:
                    seen.add(place)
                    paused.set()
                    done.wait(0.02)  # The other may be waiting for a lock of ours.

        def watched():
            sys.setprofile(pause)
            try:
                return first()
            finally:
                sys.setprofile(None)
                paused.set()

        with ThreadPoolExecutor() as pool:
            future = pool.submit(watched)
            paused.wait()
            result = second()
            done.set()
            check(future.result(), result)

    points = -1
    while points < len(seen):
        points = len(seen)
        interleave(*prepare())
    assert points >= fewest_points


def weight():
    return tf.Variable(lambda: tf.random.normal([]))


class Helper:
    kept = None

    def new_weight(self):
        return weight()

    def kept_weight(self):
        if self.kept is None:
            self.kept = weight()
        return self.kept

    def childs_weight(self):
        return make_template("child", weight)()


@pytest.mark.parametrize("method", ["new_weight", "kept_weight", "childs_weight"])
def test_a_plain_helper_object(method):
    def prepare():
        helper = Helper()
        model = template("model")(lambda: getattr(helper, method)())

        def check(*found):
            assert same_objects(found, model.variables * 2)

        return model, model, check

    in_every_order(prepare)


def test_children_of_one_name_that_start_at_once():
    def shared():
        with v1.variable_scope("scope", reuse=v1.AUTO_REUSE):
            return get_variable("w", [])

    def prepare():
        parent = make_template("parent", lambda child: child(), create_scope_now_=True)

        def check(one, other):
            assert one is not other

        return *(functools.partial(parent, make_template("child", shared)) for _ in range(2)), check

    in_every_order(prepare)


def test_freeing_a_template_leaves_anothers_variable_in_the_collections():
    def prepare():
        model = template("model")(lambda: get_variable("w", []))
        dropped = [model.clone()]
        dropped[0]()

        def check(_, variable):
            for listed in (v1.global_variables(), v1.trainable_variables()):
                assert any(variable is other for other in listed)

        return lambda: (dropped.clear(), gc.collect()), model, check

    in_every_order(prepare, fewest_points=2)
