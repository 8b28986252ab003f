"""`get_variable` and `scratch`, which a template's body calls."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from ._call import Call, current_call, running
from ._names import replay
from ._tf import unconverted


@unconverted
def get_variable(
    name: str,
    shape: Any = None,
    dtype: Any = None,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: bool | None = None,
    constraint: Any = None,
) -> tf.Variable:
    """The template's variable of this name, made on the first call.

    It has the names and rules of `tf.compat.v1.get_variable`. Initializers, regularizers and
    constraints may also be Keras's, or their names.

    >>> @template
    ... def shift(x):
    ...     return x + get_variable("bias", [2], initializer="ones")
    >>> shift(tf.zeros(2)).numpy().tolist()
    [1.0, 1.0]
    """
    call = running.call or current_call("get_variable")
    scope = call.scopes.current_scope
    variable = replay(call, scope, name, shape, dtype, initializer, None, sys._getframe(1))
    if variable is not None:
        return variable
    if not isinstance(name, str):
        raise call.refuse(f"a variable's name must be a string, as in get_variable('w', [3]); got {name!r}.")
    return scope.get_variable(
        None, name, shape, dtype, initializer, regularizer, None, trainable, constraint=constraint
    )


@unconverted
def scratch() -> contextlib.AbstractContextManager[None]:
    """Variables made in this context start afresh on every call, and are not recorded.

    >>> @template
    ... def total(x):
    ...     with scratch():
    ...         accumulator = tf.Variable(0.0)
    ...     return accumulator.assign_add(x)
    >>> float(total(2.0)), float(total(2.0))
    (2.0, 2.0)
    """
    return scratching(current_call("scratch"), True)


@contextlib.contextmanager
def scratching(call: Call, active: bool) -> Iterator[None]:
    before, call.is_scratching = call.is_scratching, active
    try:
        yield
    finally:
        call.is_scratching = before
