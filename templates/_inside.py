"""`get_variable`, `once`, `scope` and `scratch`, which a template's body calls."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from ._compat.tf.tf_graphs import SCOPE
from ._compat.tf.tf_tracing import unconverted
from ._engine.call import current_call, running
from ._engine.creating.scratch import scratching
from ._engine.once import keep
from ._engine.tf1.by_name import replay
from ._engine.tf1.scopes import named_scope
from ._errors import TemplateError

T = TypeVar("T")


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
    current = call.scopes[SCOPE]
    if current.given_getter is None:
        variable = replay(call, current, name, shape, dtype, initializer, None, sys._getframe(1))
        if variable is not None:
            return variable
    if not isinstance(name, str):
        raise call.refuse(f"a variable's name must be a string, as in get_variable('w', [3]); got {name!r}.")
    return current.get_variable(
        None, name, shape, dtype, initializer, regularizer, None, trainable, constraint=constraint
    )


@unconverted
def once(factory: Callable[[], T], name: str | None = None) -> T:
    """Calls `factory` the first time, outside any trace, and returns the same object on every later call.

    The object is known by `name` if it has one, and otherwise by the line that asks for it. The template lists
    and saves its variables and lookup tables.

    >>> @template
    ... def head(x):
    ...     return once(lambda: tf.keras.layers.Dense(3), "out")(x)
    >>> _ = head(tf.ones([1, 2]))
    >>> list(head.named_variables)
    ['out/kernel', 'out/bias']
    """
    call = running.call or current_call("once")
    if not callable(factory) or not (name is None or isinstance(name, str)):
        raise TemplateError(
            "once takes a function and an optional name, as in once(lambda: Dense(4), 'dense'); "
            f"got {factory!r} and {name!r}."
        )
    return keep(call, factory, name, sys._getframe(1))


@unconverted
def scope(name: str) -> contextlib.AbstractContextManager[None]:
    """A context that puts `name/` before the path of every variable, layer, child and `once` object made in it.

    In a graph it names their ops too. It gives the same paths as `tf.compat.v1.variable_scope(name)`, and either
    may be used inside the other. Entering a name again leads to the same folder. A layer or child counts as made where
    it is first called.

    >>> @template
    ... def stack(x):
    ...     for i in range(2):
    ...         with scope(f"block_{i}"):
    ...             x += get_variable("bias", [])
    ...     return x
    >>> _ = stack(0.0)
    >>> list(stack.named_variables)
    ['block_0/bias', 'block_1/bias']
    """
    call = running.call or current_call("scope")
    context = named_scope(name) if isinstance(name, str) else None
    if context is None:
        raise call.refuse(
            f"a scope's name must be a string with no empty part, as in scope(f'block_{{i}}'); got {name!r}."
        )
    return context


@unconverted
def scratch() -> contextlib.AbstractContextManager[None]:
    """Variables made in this context start afresh on every call or run of a graph, and are not recorded.

    A layer or optimizer from outside or from `once` keeps its weights, also if it first builds in this context.

    >>> @template
    ... def total(x):
    ...     with scratch():
    ...         accumulator = tf.Variable(0.0)
    ...     return accumulator.assign_add(x)
    >>> float(total(2.0)), float(total(2.0))
    (2.0, 2.0)
    """
    return scratching(current_call("scratch"), sys._getframe(1))
