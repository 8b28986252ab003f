"""Takes plain arguments apart, and puts arguments and results together. `tf.nest` takes far longer."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .._compat.keras.keras_calls import mask_of
from .._compat.tf.tf_calls import OPAQUE
from .._compat.tf.tf_graphs import EagerTensor, array_to_tensor, dtype_number

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Builder = Callable[[Sequence[Any]], Any]

PLAIN = frozenset({int, float, bool, str, bytes, type(None)})


def describe(items: Any, kind: list[Any], tensors: list[Any], in_trace: bool = False) -> bool:
    """Adds to `kind` all that a graph depends on but shapes, and its inputs to `tensors`. False if not plain."""
    for item in items:
        cls = type(item)
        if cls is np.ndarray and not in_trace:
            tensors.append(tensor := array_to_tensor(item))
            kind.append(dtype_number(tensor))
        elif cls is EagerTensor or (in_trace and isinstance(item, tf.Tensor)):
            tensors.append(item)
            kind.append(dtype := item.dtype.as_datatype_enum if in_trace else dtype_number(item))
            if dtype in OPAQUE or mask_of(item) is not None:
                return False
        elif cls in PLAIN:
            kind += (cls, item.hex() if cls is float else item)
        elif _is_container(cls):
            kind += (cls, tuple(item) if cls is dict else len(item))
            if not describe(item.values() if cls is dict else item, kind, tensors, in_trace):
                return False
        else:
            return False
    return True


def _is_container(cls: type) -> bool:
    return cls is tuple or cls is list or cls is dict or (issubclass(cls, tuple) and hasattr(cls, "_make"))


def leaves(nest: Any) -> list[Any]:
    """What is in a nest of plain containers, in the order of `describe`."""
    if not _is_container(type(nest)):
        return [nest]
    return [leaf for item in (nest.values() if type(nest) is dict else nest) for leaf in leaves(item)]


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """A nest like this one, of `function(leaf)`."""
    cls = type(nest)
    if not _is_container(cls):
        return function(nest)
    if cls is dict:
        return {key: map_leaves(function, item) for key, item in nest.items()}
    return getattr(cls, "_make", cls)(map_leaves(function, item) for item in nest)


def has_only_tensors(nest: Any) -> bool:
    """Whether all that is not `None` in a nest is a tensor of numbers or strings."""
    found = (leaf for leaf in leaves(nest) if leaf is not None)
    return all(isinstance(leaf, tf.Tensor) and leaf.dtype.as_datatype_enum not in OPAQUE for leaf in found)


def with_inputs(arguments: Any, inputs: Sequence[Any]) -> Any:
    """Plain arguments like these, with other tensors."""
    remaining = iter(inputs)
    return map_leaves(lambda leaf: leaf if type(leaf) in PLAIN else next(remaining), arguments)


def outputs_builder(outputs: Any) -> Builder:
    """Makes a nest like a graph's outputs from the flat list that the graph gives."""
    tensors = (leaf for leaf in tf.nest.flatten(outputs) if leaf is not None)
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    return _builder(outputs, positions)


def _builder(nest: Any, positions: dict[int, int]) -> Builder:
    cls = type(nest)
    if not _is_container(cls):
        return (lambda _: None) if nest is None else operator.itemgetter(positions[id(nest)])
    parts = [_builder(item, positions) for item in (nest.values() if cls is dict else nest)]
    if cls is tuple and len(parts) == 1:
        # Each graph's outputs are one, unless it has masks or losses.
        return lambda tensors: (parts[0](tensors),)
    names = list(nest) if cls is dict else []
    make = (lambda values: dict(zip(names, values, strict=True))) if cls is dict else getattr(cls, "_make", cls)
    return lambda tensors: make([part(tensors) for part in parts])
