"""What Keras 3's recurrent layers do for a cell only if it is a Keras layer."""

import itertools
import traceback
from types import FrameType
from typing import Any, NamedTuple

_BUILDERS = ("keras.src.layers.rnn.rnn", "keras.src.layers.rnn.stacked_rnn_cells")


class Build(NamedTuple):
    """A recurrent layer that is being built."""

    layer: Any
    step_shape: tuple[int | None, ...]  # Of the cell's input.
    input_dtype: str | None  # None if Keras was given only a shape.
    is_called_next: bool  # Whether it is about to run on real tensors.


def build_in_progress(frame: FrameType) -> Build | None:
    """For a frame that asks whether a cell is a layer: what it is building, if that is why it asks."""
    if frame.f_code.co_name != "build" or frame.f_globals["__name__"] not in _BUILDERS:
        return None
    own = frame.f_locals
    shape: Any = own.get("step_input_shape", own.get("input_shape"))
    frames = (outer for outer, _ in traceback.walk_stack(frame))
    in_keras = itertools.takewhile(lambda outer: outer.f_globals["__name__"].startswith("keras."), frames)
    spec = next((outer.f_locals["call_spec"] for outer in in_keras if "call_spec" in outer.f_locals), None)
    given = getattr(spec, "first_arg", None)
    # The call may be that of a layer around this one, and a cell in a stack may get another's output.
    is_ours = tuple(getattr(given, "shape", ())[2:]) == tuple(shape[1:]) and own.get("output_dim") is None
    dtype = getattr(given.dtype, "name", given.dtype) if given is not None and is_ours else None
    return Build(own["self"], tuple(shape), dtype, bool(spec and spec.eager))


def keeps_dropout_masks(layer: Any) -> bool:
    return hasattr(type(layer), "reset_dropout_mask") and bool(layer.dropout or layer.recurrent_dropout)
