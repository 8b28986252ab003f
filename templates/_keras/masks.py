"""Whether the mask that `as_layer` gives to a function still fits its output: it does if that has the mask's steps."""

import contextlib
from typing import Any

import tensorflow as tf

from .._compat.keras import keras_calls
from .._compat.tf.tf_tracing import trace_once
from .._engine.run import run
from .._state.store import HasStore
from .losses import KeepsLosses, keeping_latest

_ANY_LENGTH = 62  # For a length that is unknown. One less is a prime, which no pooled width is likely to be.


def fits(mask: Any, outputs: Any) -> bool | None:
    """What one call shows. None if only the sizes agree, which they may by chance."""
    mask, output = _first(mask), _first(outputs)
    if keras_calls.mask_of(output) is not None or not (_shape(mask) and _shape(output)):
        return True
    pairs = zip(output.shape[1:], mask.shape[1:], strict=False)
    differ = any(None not in pair and pair[0] != pair[1] for pair in pairs)
    return False if differ or output.shape.rank < mask.shape.rank else None


def follows_the_length(template: HasStore, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
    """Traces the function with another number of steps, to see if its output has that many. None if it cannot tell."""
    mask = _shape(_first(kwargs["mask"]))
    if mask.rank < 2:
        return True
    # The batch is known, or a reshape to `[-1, steps]` would pass.
    batch, steps, other = mask[0] or 1, mask[1], (mask[1] or _ANY_LENGTH) - 1 or 2

    def resized(leaf: Any) -> Any:
        if not tf.is_tensor(leaf) or not leaf.shape or leaf.shape[1:2].as_list() != [steps]:
            return leaf
        return tf.TensorSpec([batch, other, *leaf.shape[2:]], leaf.dtype)

    def measure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        shapes.append(_shape(_first(run(template, template._func, args, kwargs, KeepsLosses()))))

    shapes: list[tf.TensorShape] = []
    with keeping_latest(template._store), contextlib.suppress(Exception):
        trace_once(measure, *tf.nest.map_structure(resized, (args, kwargs)))
    lengths = [shape[1] for shape in shapes if (shape.rank or 0) > 1 and shape[0] in (batch, None) and shape[1]]
    return lengths[0] == other if lengths else None


def _first(nest: Any) -> Any:
    return next(iter(tf.nest.flatten(nest)), None)


def _shape(tensor: Any) -> tf.TensorShape:
    return tf.TensorShape(getattr(tensor, "shape", None))
