"""The specs that were passed to `build`, and which of them fit a call."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from .._compat.tf.tf_boxes import Boxed
from .._state.store import Store
from . import nests
from .nests import Arguments


class Specs:
    """The specs of each `build`, by their place among the arguments."""

    def __init__(self, store: Store) -> None:
        self._builds: list[dict[tuple[Any, ...], tf.TypeSpec]] = []
        self._names: list[str] = []  # Of the parameters that may be passed by position or by name.

    def add(self, function: Callable[..., Any], arguments: Arguments) -> None:
        if any(isinstance(leaf, tf.TypeSpec) for leaf in nests.leaves(arguments)):
            self._names = _positional_names(function)
            specs = {place: leaf for place, leaf in self._places(arguments) if isinstance(leaf, tf.TypeSpec)}
            self._builds = [*(other for other in self._builds if other != specs), specs]

    def fitting(self, arguments: Arguments) -> list[tf.TypeSpec | None] | None:
        """For each leaf of the arguments, its spec in the latest build that fits. An argument may be left out."""
        places = self._places(arguments) if self._builds else []
        for build in reversed(self._builds):
            specs = [None if type(leaf) in nests.PLAIN else build.get(place) for place, leaf in places]
            pairs = [(spec, leaf) for spec, (_, leaf) in zip(specs, places, strict=True) if spec is not None]
            if pairs and all(_fits(spec, leaf) for spec, leaf in pairs):
                return specs
        return None

    def _places(self, arguments: Arguments) -> list[tuple[tuple[Any, ...], Any]]:
        args, kwargs = arguments
        names = [*self._names, *range(len(self._names), len(args))]
        found: list[tuple[tuple[Any, ...], Any]] = []
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            nests.map_leaves(lambda place, leaf: found.append((place, leaf)), value, (name,))
        return found


def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have none.
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _fits(spec: tf.TypeSpec, leaf: Any) -> bool:
    """A dense input fits by its shape alone, and keeps its dtype."""
    if isinstance(spec, tf.TensorSpec):
        return isinstance(leaf, (tf.Tensor, np.ndarray)) and spec.shape.is_compatible_with(leaf.shape)
    return isinstance(leaf, spec.value_type) and spec.is_compatible_with(leaf)


def opened(spec: tf.TypeSpec, value: Any) -> tf.TypeSpec:
    """What to trace with in place of a value that fits this spec."""
    return tf.TensorSpec(spec.shape, value.dtype) if isinstance(spec, tf.TensorSpec) else spec


def boxed(arguments: Arguments, specs: list[tf.TypeSpec | None]) -> Arguments:
    """The arguments in a form that `tf.function` traces for these specs. `tracing.for_any_size` undoes it."""
    remaining = iter(specs)

    def box(_: Any, leaf: Any) -> Any:
        if (spec := next(remaining)) is None:
            return leaf
        value = tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf
        return Boxed(value, opened(spec, value))

    return nests.map_leaves(box, arguments)


def conversions(specs: list[Any], inputs: list[Any]) -> dict[int, tf.DType]:
    """The dtypes to which an input signature would convert the NumPy arrays among the inputs, by position."""
    return {
        position: spec.dtype
        for position, (spec, array) in enumerate(zip(specs, inputs, strict=True))
        if spec is not None and type(array) is np.ndarray and array.dtype.kind in "iufc"
        if array.dtype != spec.dtype.as_numpy_dtype and np.can_cast(array.dtype, spec.dtype.as_numpy_dtype, "same_kind")
    }
