"""Notices when a later call would give a variable another initial value, because of its arguments (rule 1)."""

import functools
import inspect
import zlib
from collections.abc import Hashable, Mapping
from types import FunctionType
from typing import Any

import numpy as np
import tensorflow as tf

from ..._frames.dataflow import trace_back
from ..._frames.heap_walk import captured_by
from ..._frames.stack import follow
from ..._state.entries import Check, Spec, VariableEntry
from ..call import Call
from ..checks import check_fits
from ..creating import lifting
from ..creating.creation import traced_shape_and_dtype
from ..place.requests import Request
from .op_watch import Origin, origin_of


class FirstValue:
    """What the first call knew of a value that is used once: an initial value, or a constructor's `assign`."""

    def __init__(self, call: Call, value: Any, frame: Any) -> None:
        origin = origin_of(call, value)
        self.is_from_tensors = Origin.ARGUMENTS in origin
        outermost = _outermost(call)
        steps = follow(frame, outermost.frame).steps
        self._names, is_random = trace_back(steps, only_numbers=False)
        self.is_random = is_random or Origin.RANDOM in origin
        if self.is_random and self._names != set():
            self._names = trace_back(steps, only_numbers=True)[0] or set()
        # Whether it may come from an argument that no op shows, such as a number or an array.
        self.may_be_from_arguments = self._names != set()
        self._arguments = self._digest_of_arguments(outermost) if self.may_be_from_arguments else None
        self._digest: Hashable = None

    def as_data(self) -> dict[str, Any]:
        """For a pickle. The keys are a part of its format."""
        return {
            "is_from_tensors": self.is_from_tensors,
            "is_random": self.is_random,
            "parameters": None if self._names is None else sorted(self._names),
            "arguments_digest": self._arguments,
            "value_digest": self._digest,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "FirstValue":
        first = object.__new__(cls)
        first.is_from_tensors, first.is_random = data["is_from_tensors"], data["is_random"]
        first._names = None if data["parameters"] is None else set(data["parameters"])
        first.may_be_from_arguments = first._names != set()
        first._arguments, first._digest = data["arguments_digest"], data["value_digest"]
        return first

    def note_value(self, call: Call, value: Any) -> None:
        self._digest = None if self.is_random or self.is_from_tensors else digest_of_value(call, value)

    def _digest_of_arguments(self, call: Call) -> Hashable:
        function, args, kwargs = call.roots
        try:
            given = inspect.signature(function).bind(*args, **kwargs).arguments
        except (TypeError, ValueError):
            given = {}
        if self._names is None or not self._names - {"self"} <= given.keys():
            # Unknown, or left at its default. A partial's own keywords never change.
            return _digest([given[name] for name in sorted((self._names or set()) & given.keys())] or [args, kwargs], 3)
        return _digest([given[name] for name in sorted(self._names - {"self"})], 3)

    def has_changed(self, call: Call, value: Any) -> bool:
        return not self.is_random and digest_of_value(call, value) != self._digest

    def is_changed_by_arguments(self, call: Call, value: Any) -> bool:
        if self.is_from_tensors or (call.graph and Origin.ARGUMENTS in origin_of(call, value)):
            return True
        if not self.may_be_from_arguments or not (self.is_random or self.has_changed(call, value)):
            return False
        return self._digest_of_arguments(_outermost(call)) != self._arguments


def _outermost(call: Call) -> Call:
    """A template that is made anew on each call may close over its parent's arguments."""
    return _outermost(call.parent) if call.store.is_inner and call.parent and not call.is_threads_first else call


def digest_of_value(call: Call, value: Any) -> Hashable:
    try:
        value = lifting.lift(call, value, None)
    except lifting.DependsOnInputs:
        return object()
    if lifting.is_symbolic(value):  # In a v1 graph.
        value = tf.get_static_value(value)
    array = np.asarray(value)
    # A Python number and the tensor that is made from it must agree.
    return _digest(array.astype({"f": np.float32, "i": np.int64}.get(array.dtype.kind, array.dtype), copy=False), 1)


def _digest(value: Any, depth: int) -> Hashable:
    if lifting.is_symbolic(value):
        return object()
    if isinstance(value, (np.ndarray, tf.Tensor, tf.Variable)):
        with tf.init_scope():
            array = (
                np.asarray(value) if isinstance(value, np.ndarray) or tf.executing_eagerly() else np.array(id(value))
            )
        return array.shape, zlib.crc32(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    if isinstance(value, (int, float, complex, str, bytes, np.generic)) or value is None:
        return repr(value)
    if isinstance(value, (list, tuple)):
        return tuple(_digest(item, depth) for item in value)
    if isinstance(value, Mapping):
        return frozenset((repr(key), _digest(item, depth)) for key, item in value.items())
    return _digest(dict(vars(value)), 0) if depth and hasattr(value, "__dict__") and not callable(value) else id(value)


class CallableShape(Check):
    """A callable initial value does not run again, unless a shape or size that it refers to has changed."""

    def __init__(self, entry: VariableEntry, initializer: Any) -> None:
        self._is_scalar = entry.value.shape.rank == 0
        self._shapes = shapes_behind(initializer, self._is_scalar)

    def asked_again(self, request: Request, entry: VariableEntry, initializer: Any) -> None:
        if self._shapes and self._shapes != (shapes := shapes_behind(initializer, self._is_scalar)):
            wanted = Spec(*traced_shape_and_dtype(initializer, entry.asked and entry.asked[1]))
            check_fits(request.call, entry, wanted, request.frame)
            self._shapes = shapes


def shapes_behind(initializer: Any, is_scalar: bool, depth: int = 2) -> list[Any]:
    """The shapes and sizes that a callable initial value refers to. While they stay, so does its own shape."""
    if type(initializer) is FunctionType:
        values = [*captured_by(initializer).values(), *(initializer.__defaults__ or ())]
        names = initializer.__code__.co_names
    elif isinstance(initializer, functools.partial):
        values, names = [*initializer.args, *initializer.keywords.values()], ()
    else:
        return []
    found: list[Any] = []
    for value in values:
        if isinstance(value, (tf.Tensor, tf.Variable, np.ndarray)):
            found += (str(value.shape), value.dtype)
        elif isinstance(value, (int, tf.TensorShape, tf.DType)):
            found += () if is_scalar and isinstance(value, int) else (repr(value),)
        elif isinstance(value, (list, tuple)):
            values += value if len(value) < 9 else [len(value)]
        elif isinstance(value, (FunctionType, functools.partial)):
            found += shapes_behind(value, is_scalar, depth - 1) if depth else ()
        elif isinstance(value, dict) and len(value) < 33 and len(values) < 99:
            values += value.values()
        elif len(values) < 99 and value is not tf:
            attributes = getattr(value, "__dict__", {})
            values += [attributes[name] for name in names if name in attributes and not callable(attributes[name])]
    return found
