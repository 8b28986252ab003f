"""Applies a block's regularizer or constraint to each slice of a stacked variable."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

OfWeight = Callable[[Any], Any] | None


def penalty(regularizer: OfWeight, rank: int | None) -> OfWeight:
    """`rank` is that of a slice, or None for a variable that is no stack."""
    if regularizer is None or rank is None:
        return regularizer
    return lambda stack: tf.reduce_sum(_each(regularizer, rank, stack))


def limit(constraint: OfWeight, rank: int | None) -> OfWeight:
    return constraint if constraint is None or rank is None else functools.partial(_each, constraint, rank)


def _each(function: Callable[[Any], Any], rank: int, stack: Any) -> tf.Tensor:
    if len(stack.shape) == rank:  # In its block, a stack reads as a slice.
        return function(stack)
    return tf.map_fn(functools.partial(_each, function, rank), tf.convert_to_tensor(stack))
