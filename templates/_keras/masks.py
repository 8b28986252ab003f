"""Whether a Keras mask goes on with a template's output, or its steps have been pooled away."""

import contextlib
from typing import Any

import tensorflow as tf

from .._compat.tf.tf_tracing import trace_once
from .._engine.run import run
from .._state.store import HasStore
from .losses import KeepsLosses, keeping_latest


class Steps:
    """What a layer has learned of the steps of its template's output."""

    def __init__(self) -> None:
        self.are_kept = True  # In the latest output.
        self._is_pooled: bool | None = None

    def note_call(self, template: HasStore, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> None:
        mask, output = _first_shape(kwargs["mask"]), _first_shape(outputs)
        if not (mask and output):
            self.are_kept = True
            return
        pairs = zip(output.as_list()[1:], mask.as_list()[1:], strict=False)
        self.are_kept = output.rank >= mask.rank and all(size in (None, count) for size, count in pairs)
        # This may be a score for each step, or a pooled vector that happens to be as wide as the input is long.
        if self.are_kept and output.rank == mask.rank == 2 and output[1]:
            if self._is_pooled is None:
                self._is_pooled = _keeps_its_width(template, args, kwargs, mask[0] or 1, mask[1])
            self.are_kept = not self._is_pooled


def _first_shape(nest: Any) -> tf.TensorShape:
    return tf.TensorShape(getattr(next(iter(tf.nest.flatten(nest)), None), "shape", None))


def _keeps_its_width(template: HasStore, args: tuple[Any, ...], kwargs: dict[str, Any], batch: int, steps: int) -> bool:
    """Whether the output is as wide for other steps. The batch is known, or a reshape to `[-1, steps]` would pass."""

    def resized(leaf: Any) -> Any:
        if not tf.is_tensor(leaf) or not leaf.shape or leaf.shape[1:2] != [steps]:
            return leaf
        return tf.TensorSpec([batch, steps - 1 or 2, *leaf.shape[2:]], leaf.dtype)

    def measure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        shapes.append(_first_shape(run(template, template._func, args, kwargs, KeepsLosses())))

    shapes: list[tf.TensorShape] = []
    with keeping_latest(template._store), contextlib.suppress(Exception):
        trace_once(measure, *tf.nest.map_structure(resized, (args, kwargs)))
    return any(shape.rank == 2 and shape[0] in (batch, None) and shape[1] == steps for shape in shapes)
