"""Watches the writes to some of a template's variables, through methods that only those variables are given.

A temporary is refused when it is written. And an object that is made anew on each call would set its starting
values again each time, undoing its training: those count on the first call only.
"""

import enum
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import tensorflow as tf

from ..._compat.bytecode import first_argument
from ..._compat.keras import keras_layers
from ..._compat.roles import Role
from ..._compat.tf import tf_variables
from ..._frames import idioms
from ..._frames.owners import all_methods, kind_of, owners_in
from ..._frames.stack import Stack, follow
from ..._state.entries import Check, VariableEntry
from ..call import Call, Plugin, running
from ..creating.creation import lift_or_refuse
from ..place.requests import Request
from .initial_values import FirstValue
from .op_watch import Origin, is_computed_from, origin_of
from .temporaries import Asked, Suspect

_LOADING = {"set_weights", "load_weights", "load_own_variables", "adapt"}


class _Purpose(enum.Enum):
    """Why an object writes to a variable."""

    UPDATE = enum.auto()
    LOAD = enum.auto()  # `set_weights` and its kin.
    BUILD = enum.auto()  # An object from outside is building, which it does only once.
    START = enum.auto()  # In a constructor, in Keras's `build`, or behind a flag of the object's.
    START_OR_RESET = enum.auto()  # State, in the method that has made it.
    SET_UP = enum.auto()  # A weight, anywhere else, as in `layer.kernel.assign(pretrained)`.


class _AskedFor(set["Writes"]):
    """For one call: the watched variables that it has asked for."""


class _Started(set[VariableEntry]):
    """For one call: the variables whose starting value the user's code has set."""


class _Adjusted(Plugin):
    """A weight that was computed from itself and not from data, as in `kernel.assign(kernel * 0.1)`.

    After its layer's last use that is an update, such as clipping. Before a use it may be meant as a starting value.
    """

    def __init__(self, entry: VariableEntry, error: Exception) -> None:
        self._variable, self._error = entry.value, error

    def layer_called(self, call: Call, layer: Any) -> None:
        if any(variable is self._variable for variable, _, _ in keras_layers.own_weights(layer)):
            raise self._error


class Writes(Check):
    """Hears of each write to one variable."""

    def __init__(
        self, entry: VariableEntry, has_owner: bool, made_in: set[Any] | None = None, is_librarys: bool = True
    ) -> None:
        """`has_owner` says whether an object may give it a starting value, and `made_in` which functions made it."""
        self._entry, self.has_owner, self._made_in = weakref.ref(entry), has_owner, made_in
        self._is_librarys = is_librarys
        self._starts: dict[str, FirstValue | None] = {}  # By site. None for an update.
        self._calls = 0  # How many calls have asked for the variable.
        self._runs: dict[str, tuple[int, int]] = {}  # For a site under a condition: its number of calls, and the last.
        tf_variables.intercept_writes(entry.value, self._write)

    def asked_again(self, request: Request, entry: VariableEntry, initial_value: Any) -> None:
        if self.has_owner and self not in (asked := request.call.part(_AskedFor)):
            asked.add(self)
            self._calls += 1

    def _write(self, kind: str, value: Any, frame: FrameType, perform: Callable[[], Any]) -> Any:
        call, entry = running.call, self._entry()
        if call is None or entry is None:
            return perform()
        stack = follow(frame, call.frame)._replace(methods=all_methods(frame, call.frame))
        if any(kind_of(owner) == "optimizer" for owner in owners_in(stack.methods, None)):
            _check_temporary(call, entry, is_partial=False)
            return perform()
        is_users = _is_users(stack, frame)
        is_weight = is_users and entry.value.trainable and not entry.is_kept
        purpose = _purpose(call, stack, self._made_in, is_weight) if self.has_owner else _Purpose.UPDATE
        if purpose is _Purpose.LOAD:
            return self._load(call, entry, value, frame) if kind == "assign" else perform()
        is_start = purpose is _Purpose.START or (
            purpose is _Purpose.SET_UP and idioms.assigns_to_self(stack.steps[0].site)
        )
        if is_start and kind == "partial" and not entry.is_kept:
            raise _undoing(call, entry, frame, "writes a part of")
        if purpose is not _Purpose.UPDATE and kind == "assign":
            is_certain = not is_users or purpose is _Purpose.BUILD or entry.is_kept
            if is_certain or self._is_start(call, entry, purpose, value, stack):
                return self._set_once(call, entry, value)
        if is_users:
            self._check_not_started(call, entry)
        _check_temporary(call, entry, is_partial=kind == "partial")
        return perform()

    def _is_start(self, call: Call, entry: VariableEntry, purpose: _Purpose, value: Any, stack: Stack) -> bool:
        """Whether the user's `assign` gives a starting value. If not it is an update, and if in doubt it is refused."""
        frame, site = stack.steps[0]
        is_sure, trainable = purpose is _Purpose.START, entry.value.trainable
        if idioms.reads_its_target(site, frame) or (not is_sure and is_computed_from(value, entry.value)):
            self._starts[site.name] = None
            if is_sure and trainable and not keras_layers.is_layer(first_argument(frame)):
                raise _undoing(call, entry, frame, "changes")
            is_made_here = entry.making_call is call or self in call.part(_AskedFor)
            if (
                purpose is _Purpose.SET_UP
                and is_made_here
                and call.is_first
                and not origin_of(call, value) & Origin.ARGUMENTS
            ):
                call.attach(_Adjusted(entry, _undoing(call, entry, frame, "changes")))
            return is_sure and trainable
        is_new = site.name not in self._starts
        first = FirstValue(call, value, frame) if is_new else self._starts[site.name]
        if first is None or (
            first.is_from_tensors and not trainable and not (is_sure and idioms.assigns_to_self(site))
        ):
            self._starts[site.name] = None
            return False
        if purpose is _Purpose.SET_UP and self._is_on_request(call, entry, stack):
            return False
        # A copy does not know which lines the original's first call ran.
        is_late = is_new and entry.making_call is None and self._made_in is not None
        differs = not is_new and (first.has_changed(call, value) or first.is_changed_by_arguments(call, value))
        if first.is_from_tensors or is_late or differs:
            raise _undoing(call, entry, frame, "gives another starting value to")
        if is_new:
            first.note_value(call, value)
            self._starts[site.name] = first
        call.part(_Started).add(entry)
        return True

    def _is_on_request(self, call: Call, entry: VariableEntry, stack: Stack) -> bool:
        """Whether a weight is reset because this call asks for it. A line that all calls have run gives a start."""
        if any(mark.role is Role.BRANCH for mark in stack.marks):
            return True
        if not any(step.site.guards for step in stack.steps):
            return False
        frame, site = stack.steps[0]
        count, last = self._runs.get(site.name, (0, -1))
        self._runs[site.name] = (count := count + (last != self._calls), self._calls)
        if count == self._calls and self._is_librarys:
            return False
        # A graph would run it on each of its calls.
        is_repeated = call.graph or last == self._calls - 1
        if is_repeated and (self._is_librarys or count == self._calls):
            raise _undoing(call, entry, frame, "may set")
        return True

    def _check_not_started(self, call: Call, entry: VariableEntry) -> None:
        """A value that is set and then updated in one call may be a start, or a reset on each call."""
        if entry in call.part(_Started):
            raise call.refuse(
                f"{entry.path!r} (from {entry.where}) is set and then updated in one call, so it cannot tell a "
                "starting value from a reset. For a starting value, make the object with once(lambda: ...). For a "
                "reset, make the object under `with scratch():`."
            )

    def _load(self, call: Call, entry: VariableEntry, value: Any, frame: FrameType) -> Any:
        if not (entry.is_kept or (entry.making_call is not None and entry.restored_at is None)):
            raise _undoing(call, entry, frame, "sets")
        return _assign_now(call, entry, value)

    def _set_once(self, call: Call, entry: VariableEntry, value: Any) -> Any:
        is_first_value = entry.making_call is not None and entry.restored_at is None
        return _assign_now(call, entry, value) if is_first_value else entry.value


def _check_temporary(call: Call, entry: VariableEntry, is_partial: bool) -> None:
    suspect = entry.check_of(Suspect)
    for asking in (call, *call.ancestors()):
        if suspect and entry in asking.part(Asked):
            suspect.written(asking, entry, is_partial)


def _is_users(stack: Stack, frame: FrameType | None) -> bool:
    """Whether the user's line does the write, and not a library's layer that it calls."""
    while stack.steps and frame and frame is not stack.steps[0].frame:
        if frame in stack.methods and kind_of(first_argument(frame)) in ("layer", "generator"):
            return False
        frame = frame.f_back
    return bool(stack.steps)


def _assign_now(call: Call, entry: VariableEntry, value: Any) -> Any:
    value = lift_or_refuse(call, entry, value)
    with tf.init_scope():
        type(entry.value).assign(entry.value, value)
    return entry.value


def _undoing(call: Call, entry: VariableEntry, frame: FrameType, verb: str) -> Exception:
    return call.refuse(
        f"{call.where(frame)} {verb} {entry.path!r} on every call, which would undo its training. "
        "Make the layer and set its weights in a function, and call that through once(function). To reset a weight "
        "on request, make its layer or variable with once, and assign to that."
    )


def _purpose(call: Call, stack: Stack, made_in: set[Any] | None, is_weight: bool) -> _Purpose:
    owners = [owner for owner in owners_in(stack.methods, call.instance) if kind_of(owner) != "variable"]
    methods = [(frame, owner) for frame in stack.methods for owner in owners if first_argument(frame) is owner]
    sites, is_loading = [step.site for step in stack.steps], False
    for frame, owner in methods:
        name = frame.f_code.co_name.removeprefix("tf__")
        if keras_layers.is_building(owner, name):
            return _Purpose.BUILD if call.is_outside(owner) else _Purpose.START
        if name in ("call", "__call__"):
            break
        is_loading |= name in _LOADING and bool(kind_of(owner))
    if is_loading:
        return _Purpose.LOAD
    is_inline = bool(owners and sites) and not call.is_outside(owners[-1])
    if is_inline and any(map(idioms.is_behind_a_flag, sites[:2])):
        return _Purpose.START
    if is_weight:
        return _Purpose.SET_UP
    is_its_maker = is_inline and (made_in is None or sites[0].function in made_in)
    return _Purpose.START_OR_RESET if is_its_maker and idioms.assigns_to_self(sites[0]) else _Purpose.UPDATE
