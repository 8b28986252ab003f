"""Keeps a constructor that assigns a starting value from overwriting a trained one."""

import sys
import weakref
from types import FrameType
from typing import Any

import tensorflow as tf

from .._compat.keras_layers import BUILDING_METHODS
from .._errors import refusal
from .._stack.frames import location
from .._state.entries import VariableEntry
from .call import Call, running
from .creation import lift_or_refuse

_LOADING = {"set_weights", "load_weights", "load_own_variables", "adapt"}
_COMPUTING = {"call", "__call__"}


def guard(entry: VariableEntry, template_name: str) -> None:
    """Gives this one variable an `assign` that knows who is calling it."""
    reference, plain = weakref.ref(entry), type(entry.value).assign
    variable = weakref.ref(entry.value)

    def assign(value: Any, *args: Any, **kwargs: Any) -> Any:
        call, entry = running.call, reference()
        purpose = _purpose(sys._getframe(1), call) if call else None
        if call is None or entry is None or purpose is None:
            return plain(variable(), value, *args, **kwargs)
        is_first_value = entry.making_call is not None and entry.restored_at is None
        if purpose == "loading" and not (is_first_value or entry.is_kept):
            raise refusal(
                template_name,
                f"{location(sys._getframe(1))} sets {entry.path!r} on every call, which would undo its training. "
                "Make the layer and set its weights in a function, and call that through once(function).",
            )
        if is_first_value or purpose == "loading":
            value = lift_or_refuse(call, entry, value)
            with tf.init_scope():
                plain(variable(), value)
        return variable()

    vars(entry.value)["assign"] = assign


def _purpose(frame: FrameType | None, call: Call) -> str | None:
    purpose = None
    while frame is not call.frame and frame is not None:
        name = frame.f_code.co_name.removeprefix("tf__")
        if frame.f_code.co_varnames[:1] == ("self",):
            if name in BUILDING_METHODS and frame.f_locals.get("self") is not call.instance:
                return "building"
            if name in _COMPUTING:
                break
            if name in _LOADING:
                purpose = "loading"
        frame = frame.f_back
    return purpose
