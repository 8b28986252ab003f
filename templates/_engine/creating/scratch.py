"""`scratch()`: which of the variables that are made under it start afresh on each call."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ..._compat.bytecode import first_argument
from ..._compat.keras import keras_layers
from ..._frames import idioms
from ..._frames.owners import is_optimizer, kind_of
from ..._frames.stack import follow
from ..call import Call, Mode
from .creation import create_scratch


class _Openers(list[FrameType]):
    """For one call: the frames that have a `scratch()` open, innermost last."""


@contextlib.contextmanager
def scratching(call: Call, opener: FrameType) -> Iterator[None]:
    openers, before = call.part(_Openers), call.mode
    openers.append(opener)
    block: list[list[None]] = [[]]
    call.part(_Blocks).append(block)
    call.has_used_scratch = True
    try:
        call.mode = Mode.SCRATCH
        yield
    finally:
        openers.pop()
        block.append([])
        call.mode = before


class _Blocks(list[list[list[None]]]):
    """For one call: objects that were made as each `scratch()` began and ended, which date those made in it."""


class _Fresh(dict[int, Any]):
    """For one call: the variables that it has made afresh, by id."""


def make_fresh(call: Call, options: dict[str, Any]) -> Any:
    variable = create_scratch(options)
    return call.part(_Fresh).setdefault(id(variable), variable)


def is_fresh(call: Call, frame: FrameType) -> bool:
    """False if an object from outside or from `once` is making its own weights. It would not ask for them again."""
    if call.mode is not Mode.SCRATCH:
        return call.mode is Mode.RECORD and _is_for_a_fresh_object(call, frame)
    opener = call.part(_Openers)[-1]
    frames = (outer for outer, _ in traceback.walk_stack(frame))
    stack = follow(frame, next((outer for outer in frames if outer is opener or outer is call.frame), None))
    is_cached = any(idioms.is_cache_miss(step.site) for step in stack.steps[:2])
    for method in stack.methods:
        owner, name = first_argument(method), method.f_code.co_name.removeprefix("tf__")
        if kind_of(owner) == "optimizer":
            # A slot is as fresh as its variable.
            return not call.is_outside(owner) or any(_is_for_a_fresh_one(call, each) for each in stack.methods)
        if (is_cached or (name != "__init__" and keras_layers.is_building(owner, name))) and call.is_outside(owner):
            return False
    return True


def _is_for_a_fresh_one(call: Call, method: FrameType) -> bool:
    code = method.f_code
    is_slots = code.co_argcount > 1 and re.search("slot$|from_reference$", code.co_name)
    return bool(is_slots) and id(method.f_locals.get(code.co_varnames[1])) in call.part(_Fresh)


def _is_for_a_fresh_object(call: Call, frame: FrameType) -> bool:
    """An optimizer or a metric that was constructed under `scratch()` may make its state when it is first used."""
    owners = map(first_argument, follow(frame, call.frame).methods)
    late = [owner for owner in owners if is_optimizer(owner) or keras_layers.is_metric(owner)]
    is_newer = call.ages.is_newer
    return any(is_newer(owner, start) and is_newer(end, owner) for owner in late for start, end in call.part(_Blocks))
