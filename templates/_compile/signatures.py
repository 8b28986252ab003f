"""`input_signature`: converts and checks the leading arguments of a compiled template, as `tf.function` does."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from .._compat.keras import keras_calls
from .._compat.tf.tf_graphs import EagerTensor, array_to_tensor, shape_tuple
from .._errors import refusal
from . import nests
from .nests import Arguments


def check(template_name: str, specs: Any, is_compiled: bool) -> None:
    if not is_compiled:
        raise refusal(template_name, "input_signature is for a template that runs a graph. Pass compile=True too.")
    if not (type(specs) in (list, tuple) and all(isinstance(leaf, tf.TypeSpec) for leaf in nests.leaves(specs))):
        raise refusal(
            template_name,
            f"input_signature takes a list of specs, as in [tf.TensorSpec([None, 4])]; got {specs!r}.",
        )


def fitted(template_name: str, function: Callable[..., Any], specs: Any, args: Any, kwargs: Any) -> Arguments:
    """The arguments, with those that have a spec converted to it and passed by position."""
    if len(args) < len(specs):
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        names = list(bound.arguments)[: len(specs)]
        args, kwargs = bound.args[: len(specs)], {name: item for name, item in kwargs.items() if name not in names}
    try:
        return (*_fitted(specs, args[: len(specs)]), *args[len(specs) :]), kwargs
    except (TypeError, ValueError) as error:
        raise refusal(
            template_name, f"its arguments do not fit its input_signature: {error}. Cast or reshape them."
        ) from None


def _fitted(spec: Any, value: Any) -> Any:
    if type(spec) is tf.TensorSpec and type(value) in (np.ndarray, EagerTensor):
        tensor = value if type(value) is EagerTensor else array_to_tensor(value, spec.dtype)
        if tensor.dtype is spec.dtype and _has_shape(spec.shape, shape_tuple(tensor)):
            return tensor
    if isinstance(spec, tf.TypeSpec):
        if isinstance(spec, tf.TensorSpec) and not isinstance(value, tf.TypeSpec):
            value = tf.convert_to_tensor(value, dtype_hint=spec.dtype)
        if spec.is_compatible_with(value):
            return value
        value = value if isinstance(value, tf.TypeSpec) else tf.type_spec_from_value(value)
    elif isinstance(spec, dict):
        if isinstance(value, Mapping) and spec.keys() == value.keys():
            return {key: _fitted(part, value[key]) for key, part in spec.items()}
    elif isinstance(value, (list, tuple)) and len(value) == len(spec):
        return getattr(type(spec), "_make", type(spec))(map(_fitted, spec, value))
    raise ValueError(f"it has {spec}, and got {value!r}")


def _has_shape(wanted: tf.TensorShape, shape: tuple[int, ...]) -> bool:
    """A tenth of the cost of `is_compatible_with`."""
    if wanted.rank != len(shape):
        return wanted.rank is None
    return all(known is None or known == size for known, size in zip(wanted.as_list(), shape, strict=True))


def relaxed(specs: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """In another trace: hides the sizes that the specs leave unknown, so that the function sees what its graph does."""

    def relax(spec: tf.TensorSpec, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.shape == spec.shape:
            return tensor
        unknown = tf.compat.v1.placeholder_with_default(tf.ensure_shape(tensor, spec.shape), spec.shape)
        return keras_calls.with_mask(unknown, keras_calls.mask_of(tensor))

    pairs = zip(*(tf.nest.flatten(each, expand_composites=True) for each in (specs, args[: len(specs)])), strict=True)
    return (*tf.nest.pack_sequence_as(specs, [relax(*pair) for pair in pairs], True), *args[len(specs) :])
