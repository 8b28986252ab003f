"""What copies need of `tf.function`: traces of their own, and to see which variables a call has used."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

try:
    from tensorflow.python.eager.record import VariableWatcher
except ImportError:  # Before TensorFlow 2.13.
    from tensorflow.python.eager.tape import VariableWatcher

_Function = tf.__internal__.function.Function


def is_retraceable(item: object) -> bool:
    """Whether it is a `tf.function` of Python code. One from a SavedModel has only its graphs."""
    return type(item) is _Function


def options_of(function: Any) -> dict[str, Any]:
    """The arguments of `tf.function` that make another like it."""
    return {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }


def divert(function: Any, choose: Callable[[Any], Any]) -> None:
    """Has this one `tf.function` ask `choose(function)` on each call for another to run in its place."""
    vars(function).setdefault("_call", functools.partial(_call_chosen, choose, function))


def _call_chosen(choose: Callable[[Any], Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    other = choose(function)
    return _Function._call(function, *args, **kwargs) if other is None else other(*args, **kwargs)


def pickle_without_traces(function: Any, reduce: Callable[[Any, int], Any]) -> None:
    """Has `reduce(function, protocol)` copy this one `tf.function`. TensorFlow's own way fails on its graphs."""
    vars(function).setdefault("__reduce_ex__", functools.partial(reduce, function))


def watch_variables() -> Callable[[], list[tf.Variable]]:
    """Returns a function that ends the watch, and lists the trainable variables that this thread has used."""
    watcher = VariableWatcher()
    watcher.__enter__()

    def stop() -> list[tf.Variable]:
        watcher.__exit__(None, None, None)
        return list(watcher.watched_variables())

    return stop
