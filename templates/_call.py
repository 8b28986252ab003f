"""The state of one running call of a template."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from . import _keras
from ._errors import TemplateError, refusal
from ._places import Mark, Repetition, location
from ._reach import Reach
from ._store import Entry, Store
from ._tf import Role

if TYPE_CHECKING:
    from ._scopes import Scope

# What `with_values` puts in place of variables, by their ids.
Values = dict[int, Callable[[], Any]]

# How many objects are looked at before a call. The walk goes on later if it has to.
_STEPS_BEFORE_FIRST_CALL = 2000
_STEPS_BEFORE_LATER_CALLS = 200


class _Running(threading.local):
    call: Call | None = None


running = _Running()

# A layer cannot build in two threads at once. With one lock for all templates, two that call each
# other cannot deadlock; the limit is for a call that itself waits for another thread.
_layers_building = threading.RLock()
_LONGEST_WAIT_IN_SECONDS = 30


def current_call(what: str) -> Call:
    if running.call is None:
        raise TemplateError(f"{what} works only inside a template. Decorate the function that uses it with @template.")
    return running.call


def _stop_building() -> None:
    with contextlib.suppress(RuntimeError):  # The wait ran out, or was interrupted.
        _layers_building.release()


class Call:
    # Most calls change none of these, and setting each would cost more than the rest of entering.
    frame: FrameType | None = None
    parent: Call | None = None
    is_first = False
    # Whether its parent runs in another thread, as for a replica.
    is_threads_first = False
    is_scratching = False
    # While `once` runs its factory: what it has made, and under which objects.
    factory_made: list[tuple[Entry, Any]] | None = None
    stand_ins: dict[Store, Any] | None = None
    # The innermost Keras layer that is running, and that layer again if it makes this call itself.
    layer: Any = None
    host: Any = None
    is_frozen = False
    name_counters: _keras.Counters | None = None
    _has_waited = False
    _outside: Reach | None = None
    _kept: Reach | None = None
    _repetition: Repetition | None = None
    # What must be done when the call ends, and the layers that it has called.
    endings: collections.deque[Callable[[], None]] | None = None
    layers: dict[int, tuple[Any, list[Any]]] | None = None
    losses: tuple[Any, ...] = ()
    notes: dict[Hashable, Any] | None = None

    def __init__(self, store: Store, roots: tuple[Any, ...], scopes: Any = None, values: Values | None = None) -> None:
        self.store = store
        # The function, its arguments and its keyword arguments.
        self.roots = roots
        self.scopes = scopes
        self.values = values
        self.counts: dict[Hashable, int] = {}

    def inherit(self, parent: Call, in_same_thread: bool) -> None:
        self.parent, self.is_threads_first = parent, not in_same_thread
        self.stand_ins, self.is_frozen = parent.stand_ins, parent.is_frozen
        if parent.values:
            self.values = {**parent.values, **(self.values or {})}

    @property
    def scope(self) -> Scope:
        return self.scopes.current_scope

    @property
    def instance(self) -> object:
        """The `self` of the template's function, if that is a method."""
        function = self.roots[0]
        return getattr(getattr(function, "func", function), "__self__", None)

    def start_entry(self, value: Any, frame: FrameType) -> Entry:
        entry = Entry(value, self.where(frame), maker=self)
        self.at_end(functools.partial(setattr, entry, "maker", None))
        return entry

    def ancestors(self) -> Iterator[Call]:
        call = self.parent
        while call:
            yield call
            call = call.parent

    def thread_is_foreign(self) -> bool:
        call = running.call
        while call and call is not self:
            call = None if call.is_threads_first else call.parent
        return call is None

    def at_end(self, action: Callable[[], None], first: bool = False) -> None:
        if self.endings is None:
            self.endings = collections.deque()
        self.endings.insert(0 if first else len(self.endings), action)

    def finish(self) -> None:
        """Does what was left for the end of the call: all of it, also if a part refuses."""
        failure = None
        while self.endings:
            try:
                self.endings[0]()
            except TemplateError as error:
                failure = failure or error
            self.endings.popleft()
        if failure:
            raise failure

    def wait_for_layers_to_build(self) -> None:
        """Keeps other threads from building layers until this call ends. Replicas take turns anyway."""
        if not (self._has_waited or tf.distribute.has_strategy()):
            self._has_waited = True
            # After all else that is left for the end, which settles who keeps what was built.
            self.at_end(functools.partial(self.at_end, _stop_building))
            _layers_building.acquire(timeout=_LONGEST_WAIT_IN_SECONDS)

    def noted(self) -> dict[Hashable, Any]:
        if self.notes is None:
            self.notes = {}
        return self.notes

    def note_outside_objects(self) -> None:
        function, args, kwargs = self.roots
        steps = _STEPS_BEFORE_FIRST_CALL if self.is_first else _STEPS_BEFORE_LATER_CALLS
        self._outside = Reach([*args, *kwargs.values(), function], steps)
        self.name_counters = _keras.name_counters()

    def outside_objects(self) -> Iterable[Any]:
        return self._outside.seen.values() if self._outside else ()

    def is_outside(self, owner: object, thorough: bool = True) -> bool:
        """Whether an object was there before the call, or belongs to `once`."""
        if self._outside is None:
            self.note_outside_objects()
            self.store.meets_objects = True
        assert self._outside is not None
        if not thorough:
            return id(owner) in self._outside.seen
        return self.is_from_once(owner) or owner in self._outside

    def is_made_by_a_parent(self, owner: object) -> bool:
        if self.parent is None or self.is_from_once(owner):
            return False
        return not self.parent.is_outside(owner) or self.parent.is_made_by_a_parent(owner)

    def is_from_once(self, owner: object) -> bool:
        objects = self.store.objects
        if objects and (self._kept is None or id(objects[-1]) not in self._kept.seen):
            self._kept = Reach(objects)
        return self._kept is not None and owner in self._kept

    def repetitions(self, marks: list[Mark], sites: list[str]) -> list[Repetition]:
        """The repeated code that a request is under, outermost first.

        An inner `tf.function` is one place, whoever makes it trace: `sites` is changed to say so.
        """
        if self._repetition is None:
            self._repetition = Repetition()
        chain = [self._repetition]
        for index, (role, frame, callee, depth) in reversed(list(enumerate(marks))):
            if role is Role.LOOP:
                # By line: Python compiles the call of the loop's condition twice.
                chain.append(chain[-1].enter((frame, frame.f_lineno), callee))
            elif role is Role.LAYER_CALL and depth:
                # Keras may run a layer's `call` twice, the first time to build what is in it.
                chain.append(chain[-1].enter(frame, frame.f_lasti))
            elif role is Role.FUNCTION:
                function = frame.f_locals["self"]
                first_sites, start = self.store.functions.setdefault(function, (sites[depth:], {}))
                sites[depth:] = first_sites
                trace = next((mark.frame for mark in reversed(marks[:index]) if mark.role is Role.TRACE), frame)
                chain.append(chain[-1].enter(function, trace, start))
        return chain[1:]

    def passes(self, key: Hashable, repetitions: list[Repetition]) -> int:
        """How often `key` has been passed in this call, with the turns of a loop counted as one."""
        count = self.counts.get(key, 0)
        for repetition in repetitions:
            count = self.counts[key] = repetition.rewind(key, count)
        return count

    def substitute(self, variable: Any) -> Any:
        replacement = self.values.get(id(variable)) if self.values else None
        return variable if replacement is None else replacement()

    def note_functions(self, entries: Iterable[Entry], marks: list[Mark]) -> None:
        """Notes that an inner `tf.function` now has these variables in its graph."""
        functions = [mark.frame.f_locals["self"] for mark in marks if mark.role is Role.FUNCTION]
        for entry in entries if functions else ():
            for function in functions:
                if not (self.values and id(entry.value) in self.values):
                    entry.note_traced_in(function)
                elif self.is_outside(function):
                    raise self.refuse(
                        f"with_values cannot replace {entry.path!r}: a tf.function inside the template would keep the "
                        "replacement for good. Put tf.function around the template instead."
                    )

    def refuse(self, problem: str) -> TemplateError:
        return refusal(self.store.name, problem)

    def where(self, frame: FrameType | None) -> str:
        return location(frame, self.frame)

    def refuse_converted_loop(self, what: str, frame: FrameType) -> TemplateError:
        return self.refuse(
            f"{what} at {self.where(frame)} is made in a `for` or `while` loop over tensors. Eagerly that would be "
            "one for each turn, and in a graph one for all. For one each, loop over Python's range(...). For one "
            "in all, make it before the loop, use tf.while_loop, or call another template in the loop."
        )

    def check_marks(self, marks: list[Mark], what: str, frame: FrameType, is_reused: bool = False) -> None:
        for mark in marks:
            if mark.role is Role.CONVERTED_LOOP and not is_reused:
                raise self.refuse_converted_loop(what, frame)
            if mark.role is Role.RECOMPUTATION:
                raise self.refuse(
                    f"{what} at {self.where(frame)} is made under tf.recompute_grad, which runs the function again "
                    "after the template has returned. Make that function a template too."
                )

    def check_new(self, what: str, where: str, is_named: bool) -> None:
        """Rule 5, for something trainable that this call is about to record."""
        if self.is_first and self.store.is_inner and self.parent:
            self.parent.check_new(what, where, is_named)
        if self.is_first or (self.store.allow_new and is_named):
            return
        if self.store.allow_new:
            raise self.refuse(
                f"{what} at {where} is new after the first call and has no name, so its checkpoint key would depend "
                "on the order of calls. Pass name=... to it."
            )
        recorded = [f"\n  {path} at {entry.where}" for path, entry in list(self.store.members.copy().items())[:10]]
        raise self.refuse(
            f"{what} at {where} is new: the first call did not make it. That call recorded:"
            f"{''.join(recorded) or ' nothing'}\n"
            "Make it in the first call (build(...) traces both sides of a tf.cond), "
            "or name it and pass allow_new=True to the template."
        )
