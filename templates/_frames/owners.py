"""The owners of a variable: the objects whose methods are making it, such as layers and optimizers."""

import functools
import inspect
import sys
from types import FrameType
from typing import Any

import tensorflow as tf

from .._compat.bytecode import first_argument, has_own_locals
from .._compat.keras import keras_layers
from .sites import describe, known

_TENSORFLOW_KINDS = {
    tf.Module: "layer",
    tf.random.Generator: "generator",
    tf.compat.v1.train.Optimizer: "optimizer",
    tf.train.ExponentialMovingAverage: "optimizer",
}


@functools.lru_cache(maxsize=1024)
def _kind_of_class(cls: type) -> str | None:
    kinds = (kind for base, kind in _TENSORFLOW_KINDS.items() if issubclass(cls, base))
    return keras_layers.kind_of(cls) or next(kinds, None)


def kind_of(item: object) -> str | None:
    """What a library's object is, if it is one that keeps the variables it makes."""
    cls: type = type(item)
    return _kind_of_class(cls)


def is_optimizer(item: object) -> bool:
    return kind_of(item) == "optimizer" or issubclass(type(item), getattr(sys.modules.get("sonnet"), "Optimizer", ()))


def has_folder(item: object) -> bool:
    """Whether an object's name is a part of its variables' paths."""
    return kind_of(item) in ("layer", "optimizer")


def owners_in(methods: list[FrameType], instance: object) -> list[Any]:
    """The objects of these method frames, outermost first, but for the template's own `instance`."""
    owners, outer = {}, instance
    for frame in reversed(methods):
        owner = first_argument(frame)
        if owner is outer or owner is instance:
            continue
        is_relevant = kind_of(owner) or not known[id(frame.f_code)].is_library
        if is_relevant and not keras_layers.is_engine_of(outer, owner):
            owners[id(owner)] = outer = owner
    return list(owners.values())


def all_methods(frame: FrameType | None, stop: FrameType | None) -> list[FrameType]:
    """A stack's `methods`, and also those that have another name for `self`. Their objects have no part in a path."""
    methods = []
    while frame is not stop and frame is not None:
        code = describe(frame.f_code, frame.f_globals)
        if code.is_method or (not code.is_library and _is_method_of_its_first_argument(frame)):
            methods.append(frame)
        frame = frame.f_back
    return methods


def _is_method_of_its_first_argument(frame: FrameType) -> bool:
    if not has_own_locals(frame.f_code):
        return False
    method = getattr(type(first_argument(frame)), frame.f_code.co_name.removeprefix("tf__"), None)
    code = getattr(inspect.unwrap(method), "__code__", None) if callable(method) else None
    return code is not None and code.co_varnames[:1] == frame.f_code.co_varnames[:1]
