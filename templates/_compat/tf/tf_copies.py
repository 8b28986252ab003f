"""What copies need of TensorFlow: traces of their own, variables that pickle, and to see which ones a call uses."""

import copy
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from . import tf_graphs

try:
    from tensorflow.python.eager.record import VariableWatcher
except ImportError:  # Before TensorFlow 2.13.
    from tensorflow.python.eager.tape import VariableWatcher

_Function = tf.__internal__.function.Function
_RUN = "_call"  # The method that `__call__` hands over to.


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
    vars(function).setdefault(_RUN, functools.partial(_call_chosen, choose, function))


def _call_chosen(choose: Callable[[Any], Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    other = choose(function)
    return getattr(_Function, _RUN)(function, *args, **kwargs) if other is None else other(*args, **kwargs)


def pickle_without_traces(function: Any, reduce: Callable[[Any, int], Any]) -> None:
    """Has `reduce(function, protocol)` copy this one `tf.function`. TensorFlow's own way fails on its graphs."""
    vars(function).setdefault("__reduce_ex__", functools.partial(reduce, function))


def make_copyable(variable: tf.Variable) -> None:
    """Mends the copies of one variable, if it is of a kind that TensorFlow or Keras 2 fails to copy."""
    own = vars(variable)
    if module := next((cls.__module__ for cls in type(variable).__mro__ if cls.__name__ == "AutoCastVariable"), None):
        # Keras 2's wrapper for mixed precision would turn into a second, plain variable.
        wrap, inner = sys.modules[module].create_autocast_variable, own["_variable"]
        own.update(__reduce_ex__=lambda _: (wrap, (inner,)), __deepcopy__=lambda memo: wrap(copy.deepcopy(inner, memo)))
        make_copyable(inner)
    elif isinstance(variable, tf.distribute.DistributedValues):  # Its pickle is a plain variable, as in Keras.
        own["__reduce_ex__"] = functools.partial(_reduce_as_plain, weakref.ref(variable))


def _reduce_as_plain(reference: Callable[[], Any], protocol: int) -> Any:
    variable, name = reference(), reference().name.partition(":")[0]
    with tf_graphs.creators([]):
        return tf.Variable(variable.numpy(), variable.trainable, name=name, constraint=variable.constraint).__reduce__()


class VariableWatch:
    """Lists the trainable variables that this thread uses."""

    def __init__(self) -> None:
        self._watcher = VariableWatcher()
        self.used: list[tf.Variable] = []

    def start(self) -> None:
        """Starts to watch."""
        self._watcher.__enter__()

    def stop(self) -> None:
        """Fills `used`. It does no harm before `start`, or a second time."""
        if self._watcher._variable_watcher is not None:
            self._watcher.__exit__(None, None, None)
            self.used = list(self._watcher.watched_variables())
