"""Lets a variable read and write another value in some threads, whoever holds it.

While any thread has it bound, the variable's class is a subclass that asks for this thread's cell. With a cell it has
no handle of its own, so a use that is not listed here cannot get at its own value.
"""

import collections
import functools
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

Lookup = Callable[[Any], Any]  # Gives this thread's cell for a variable, or None.

# What each method gives, from the variable's value and the method's arguments.
_READS: dict[str, Callable[..., Any]] = {
    "value": lambda value: value,
    "read_value": lambda value: value,
    "_get_as_operand": lambda value: value,
    "numpy": lambda value: value.numpy(),
    "_read_variable_op": lambda value, no_copy=False: value,
    "_dense_var_to_tensor": lambda value, dtype=None, *_, **__: tf.convert_to_tensor(value, dtype) if dtype else value,
    "sparse_read": lambda value, indices, name=None: tf.gather(value, indices, name=name),
    "gather_nd": lambda value, indices, name=None: tf.gather_nd(value, indices, name=name),
}


def _like(old: tf.Tensor, new: Any) -> tf.Tensor:
    return tf.convert_to_tensor(new, old.dtype)


def _scatter_nd(scatter: Callable[..., Any]) -> Callable[..., Any]:
    return lambda old, indices, updates, *_, **__: scatter(old, indices, _like(old, updates))


def _scatter(scatter: Callable[..., Any]) -> Callable[..., Any]:
    def by_rows(old: tf.Tensor, sparse_delta: tf.IndexedSlices, *_: Any, **__: Any) -> tf.Tensor:
        rows = tf.reshape(sparse_delta.indices, [-1, 1])
        values = tf.broadcast_to(_like(old, sparse_delta.values), tf.shape(tf.gather(old, sparse_delta.indices)))
        return scatter(old, rows, tf.reshape(values, tf.shape(tf.gather_nd(old, rows))))

    return by_rows


# What each method leaves in the variable. Other writes go through the cell's handle.
UPDATES: dict[str, Callable[..., Any]] = {
    "assign": lambda old, value, *_, **__: _like(old, value),
    "assign_add": lambda old, delta, *_, **__: old + _like(old, delta),
    "assign_sub": lambda old, delta, *_, **__: old - _like(old, delta),
    "scatter_update": _scatter(tf.tensor_scatter_nd_update),
    "scatter_add": _scatter(tf.tensor_scatter_nd_add),
    "scatter_nd_update": _scatter_nd(tf.tensor_scatter_nd_update),
    "scatter_nd_add": _scatter_nd(tf.tensor_scatter_nd_add),
    "_strided_slice_assign": lambda old, value, **where: tf.raw_ops.TensorStridedSliceUpdate(
        input=old, value=_like(old, value), **where
    ),
}
_REFUSED = {
    "__tf_tracing_type__": "it is passed to a tf.function. Pass tf.convert_to_tensor(variable) instead.",
    "_update": "it is distributed, and the call writes it in an unusual way. Use assign or scatter_update.",
}
# These ask for the handle to say where the variable is or to tell a tape of it, and not for its value.
_HARMLESS = ("device", "graph", "op", "_colocate_with", "variable_accessed", "watch_variable")
_ENGINE = f"{__name__.partition('.')[0]}._engine."  # It tells variables apart by their handles.

users = collections.Counter[int]()  # How many bindings each variable is in, by its id.
_lock = threading.RLock()


@functools.cache
def _bound_class(cls: Any, lookup: Lookup) -> type:
    def method(name: str) -> Callable[..., Any]:
        def bound(variable: Any, /, *args: Any, **kwargs: Any) -> Any:
            if (cell := lookup(variable)) is None:
                own = getattr(cls, name, None)  # A distributed variable gets some from its component.
                return own(variable, *args, **kwargs) if own else cls.__getattr__(variable, name)(*args, **kwargs)
            if name in _REFUSED:
                raise cell.refuse(_REFUSED[name])
            return _READS[name](cell.read(), *args, **kwargs) if name in _READS else cell.write(name, args, kwargs)

        vars(bound)["autograph_info__"] = None
        return bound

    def handle(variable: Any) -> Any:
        caller: Any = sys._getframe(1)
        while caller.f_code.co_name in ("handle", "__getattr__"):  # Keras's wrappers.
            caller = caller.f_back
        is_harmless = caller.f_code.co_name in _HARMLESS or caller.f_globals.get("__name__", "").startswith(_ENGINE)
        if is_harmless or (cell := lookup(variable)) is None:
            return vars(variable).get("_handle") if "_handle" in vars(variable) else cls.handle.fget(variable)
        if caller.f_code.co_name == "_op_to_colocate_with":
            raise AttributeError("handle")  # It then goes by the value.
        return cell.handle()

    def hidden_handle(variable: Any) -> Any:
        """Without it, an eager op converts the variable in Python."""
        if "_handle" not in vars(variable):
            raise AttributeError("_handle")
        return None if lookup(variable) else vars(variable)["_handle"]

    members: dict[str, Any] = {name: method(name) for name in (*_READS, *UPDATES, *_REFUSED)}
    members["shape"] = property(lambda variable: cell.shape if (cell := lookup(variable)) else cls.shape.fget(variable))
    members |= {"handle": property(handle), "_handle": property(hidden_handle)}
    return type(cls)(cls.__name__, (cls,), {**members, "__slots__": ()})


def hold(variables: Iterable[tf.Variable], lookup: Lookup) -> None:
    """Has these variables ask `lookup`, until each `hold` has had its `release`."""
    with _lock:
        for variable in variables:
            if id(variable) not in users:
                cls: Any = type(variable)
                variable.__class__ = _bound_class(cls, lookup)
            users[id(variable)] += 1


def release(variables: Iterable[tf.Variable]) -> None:
    with _lock:
        for variable in variables:
            if count := users.pop(id(variable)) - 1:
                users[id(variable)] = count
            else:
                variable.__class__ = type(variable).__base__


def own_handles(variable: tf.Variable) -> list[Any]:
    """What a graph captures when it uses the variable itself. A distributed one has a handle for each replica."""
    return [vars(part).get("_handle") for part in vars(variable).get("_values", [variable])]


def sizes(variable: tf.Variable) -> Any:
    """A tenth of the cost of `tuple(variable.shape)`."""
    return variable.shape._dims
