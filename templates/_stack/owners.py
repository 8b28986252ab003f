"""The owners of a variable: the objects whose methods are making it, such as layers and optimizers."""

import functools
from types import FrameType
from typing import Any

import tensorflow as tf

from .._compat import keras_layers
from .sites import known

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


def has_folder(item: object) -> bool:
    """Whether an object's name is a part of its variables' paths."""
    return kind_of(item) in ("layer", "optimizer")


def owners_in(methods: list[FrameType], instance: object) -> list[Any]:
    """The objects of these method frames, outermost first, but for the template's own `instance`."""
    owners, outer = {}, instance
    for frame in reversed(methods):
        owner = frame.f_locals.get("self")
        if owner is outer or owner is instance:
            continue
        is_relevant = kind_of(owner) or not known[id(frame.f_code)].is_library
        if is_relevant and not keras_layers.is_engine_of(outer, owner):
            owners[id(owner)] = outer = owner
    return list(owners.values())
