"""Interrupted calls, and memory."""

import gc
import inspect
import itertools
import pathlib
import sys
import tracemalloc
import weakref

import pytest
import sonnet as snt
import tensorflow as tf
from stored_models import PATHS, X, every_kind
from support import assert_close, both_modes, eagerly, is_ours, v1
from tensorflow.python.framework import op_callbacks

from templates import TemplateError, get_variable, make_template, once, template


def small(x, check=lambda: None):
    check()
    with v1.variable_scope("scope"):
        x = x * get_variable("w", [3])
        check()
        x = x + tf.Variable(lambda: (check(), tf.random.normal([3]))[1], name="b")
    x = once(lambda: (check(), snt.Linear(3))[1])(x)
    x = make_template("inner", lambda: (x * get_variable("w", [3]), check())[0])()
    check()
    return x


def thread_state():
    scope = v1.get_variable_scope()
    return id(scope), scope.name, list(v1.get_default_graph()._variable_creator_stack), tf.executing_eagerly()


def prepare(saved, path, pending):
    model = saved.clone()
    if pending == "load":
        model.load(saved.named_variables)
        return model, None
    return model, tf.train.Checkpoint(m=model).restore(path)


def assert_recovers(model, status, saved, before, mode=eagerly):
    assert thread_state() == before
    with pytest.raises(TemplateError, match="only inside"):
        get_variable("w", [])
    assert_close(mode(model)(X), saved(X))
    assert list(model.named_variables) == list(saved.named_variables)
    if status:
        status.assert_consumed()


@pytest.fixture
def stored(tmp_path):
    saved = template(small)
    saved(X)
    return saved, tf.train.Checkpoint(m=saved).save(str(tmp_path / "state"))


@both_modes
@pytest.mark.parametrize("pending", ["restore", "load"])
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_failure_at_each_point_of_the_users_code(stored, mode, pending, error):
    for point in range(6):
        model, status = prepare(*stored, pending)
        before, passed = thread_state(), itertools.count()

        def check(point=point, passed=passed):
            if next(passed) >= point:
                raise error

        with pytest.raises(error):
            mode(model)(X, check)
        assert (model.built, model.variables) == (False, [])
        assert_recovers(model, status, stored[0], before, mode)


@pytest.mark.parametrize("pending", ["restore", "load"])
def test_an_interrupt_as_each_function_of_the_library_starts(stored, pending):
    """Ctrl-C arrives where Python checks for signals, which is mostly on entering a function."""
    seen = set()

    def interrupt(frame, event, argument):
        place = (frame.f_code, frame.f_back.f_code, frame.f_back.f_lasti)
        if is_ours(frame) and place not in seen and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            seen.add(place)
            raise KeyboardInterrupt

    for count in itertools.count():
        model, status = prepare(*stored, pending)
        before, tracer = thread_state(), sys.gettrace()
        gc.disable()
        sys.settrace(interrupt)
        try:
            model(X)
            break
        except KeyboardInterrupt:
            pass
        except RuntimeError as error:
            # TensorFlow's own reply to any failure while it opens a scope.
            assert "Improper nesting" in str(error)
        finally:
            sys.settrace(tracer)
            gc.enable()
        assert_recovers(model, status, stored[0], before)
        assert count < 2000
    assert count > 200
    assert {pathlib.Path(code.co_filename).parent.name for code, _, _ in seen} >= {"_engine", "_state", "place"}


@both_modes
@pytest.mark.parametrize("options", [{}, {"compile": True}])
def test_a_dropped_template_frees_its_variables(mode, options):
    def use_and_drop():
        model = template(**options)(every_kind)
        mode(model)(X), model(X)
        return [weakref.ref(variable) for variable in model.variables]

    variables = use_and_drop()
    # TensorFlow takes a dropped graph apart over several collections.
    for _ in range(1 if mode is eagerly and not options else 4):
        gc.collect()
    assert [variable() is None for variable in variables] == [True] * len(PATHS)


def test_arguments_are_not_kept():
    model, x = template(small), X + 0
    model(x)
    argument = weakref.ref(x)
    del x
    gc.collect()
    assert argument() is None


@pytest.mark.parametrize("options", [{}, {"compile": True}])
def test_memory_is_flat(options):
    model = template(**options)(small)

    def held_after(calls):
        for _ in range(calls):
            model(X)
        gc.collect()
        sys._clear_type_cache()  # It keeps the names that TensorFlow looks up from C.
        # TensorFlow 2.15 loses 40 bytes with each tensor, which would count against the line that runs a graph.
        filters = [tracemalloc.Filter(True, "*/templates/_*.py"), tracemalloc.Filter(False, "*/tf_runners.py")]
        ours = tracemalloc.take_snapshot().filter_traces(filters)
        return sum(trace.size for trace in ours.traces)

    model(X)
    tracemalloc.start()
    try:
        # Python 3.10 gives a function a cache after 1,024 calls.
        warm = held_after(1100)
        assert held_after(1000) - warm < 12_000  # Less than one object for each call.
    finally:
        tracemalloc.stop()


def test_a_dropped_template_leaves_no_kernel_for_its_names():
    """TensorFlow keeps a kernel for each name that a variable's handle is made with."""
    names, see = (
        [],
        lambda kind, _, attributes, *more, **named: names.append(attributes) if "VarHandle" in str(kind) else None,
    )
    models = [template("leaking", compile=True)(lambda: v1.get_variable("w", [2])) for _ in range(2)]
    op_callbacks.add_op_callback(see)
    try:
        models[0](), models[1]()
    finally:
        op_callbacks.remove_op_callback(see)
    assert len(names) == 2 and names[0] == names[1]
    assert [model.variables[0].name for model in models] == [f"{model.variable_scope_name}w:0" for model in models]
