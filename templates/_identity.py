"""Decides which recorded thing a request without a `get_variable` name stands for (rules 3, 4, 6)."""

from __future__ import annotations

import re
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from . import _keras
from ._call import Call, running
from ._owners import has_folder, kind_of, owners_in
from ._places import follow
from ._store import Entry
from ._tf import Role


class Label(NamedTuple):
    owner: Any
    text: str
    is_chosen: bool


class Request:
    """One request, with the call that answers it and the key under which it is recorded.

    A key is a place and the number of earlier passes through it. A place is the sites on the way,
    the scope, the name, and the labels of the layers that ask.
    """

    key: tuple[Any, Any]
    # The key that it would have if no outside object kept it.
    shared_key: tuple[Any, Any]
    owners: Sequence[Any] = ()
    labels: Sequence[Label] = ()
    # The owners that were there before the call. Whether one keeps what is made shows when the call ends.
    outside: Sequence[Any] = ()
    weight: _keras.Weight | None = None
    is_recorded = True

    def __init__(self, call: Call, name: str | None, frame: FrameType, instance: object = None) -> None:
        self.name, self.frame = name, frame
        self._identify(call, instance)

    def _identify(self, call: Call, instance: object) -> None:
        self.call, self.folder = call, getattr(call.scopes.current_scope, "folder", "")
        sites, methods, self.marks = follow(self.frame, call.frame)
        if methods or self.marks or instance is not None or call is not running.call:
            self.owners = owners_in(methods, call.instance) + ([] if instance is None else [instance])
            self._read_libraries()
            self._identify_among_owners(sites, instance)
        else:
            place = (*sites, self.folder, self.name)
            count = call.counts.get(place, 0)
            call.counts[place] = count + 1
            self.key = self.shared_key = (place, count)

    def _identify_among_owners(self, sites: list[str], instance: object) -> None:
        call, recorded = self.call, self.call.store.by_place
        if not self.is_recorded or call.factory_made is not None:
            self._label()
            self.key = self.shared_key = (None, None)
            return
        repetitions = call.repetitions(self.marks, sites)
        # Looking through all that is reachable is slow, so do it only before making something.
        for thorough in (False, True):
            self.outside = [owner for owner in self.owners if call.is_outside(owner, thorough)]
            self._label()
            place = (*sites, self.folder, self.name, *(label.text for label in self.labels))
            place += ("from outside",) if self.outside else ()
            self.key = self.shared_key = (place, call.passes(place, repetitions))
            if self.key in recorded:
                break
        if self.outside and self.key not in recorded:
            if call.parent and self._is_a_layer_of_the_parents():
                return self._identify(call.parent, instance)
            if instance is None:  # Methods are bound under a lock of their own.
                # Another thread may be about to record it, on finding that no outside object kept it.
                call.wait_for_layers_to_build()
        call.counts[place] = self.key[1] + 1
        if not self.outside or self.key in recorded:
            return self.check_context()
        theirs = (place, *map(id, self.outside))
        count = call.passes(theirs, repetitions)
        call.counts[theirs] = count + 1
        # An optimizer asks again only for the slots of other variables.
        self.key = (theirs, object() if kind_of(self.outside[-1]) == "optimizer" else count)

    def _read_libraries(self) -> None:
        """Takes in what the frames of TensorFlow and Keras say of the variable."""
        if self.owners and kind_of(self.owners[-1]) == "variable":
            *self.owners, wrapper = self.owners
            self.weight = _keras.Weight(wrapper)
            if re.fullmatch(r"variable(_\d+)?", self.name or ""):
                self.name = None
            if self.owners and _keras.is_filled_late(self.owners[-1], self.frame):
                self._find_holders(wrapper)
        for mark in self.marks:
            if mark.role is Role.ADD_WEIGHT:
                self.weight = _keras.weight_being_added(mark.frame)
            elif mark.role is Role.BOOKKEEPING:
                self.is_recorded = False
        if self.name and any(kind_of(owner) == "optimizer" for owner in self.owners):
            # A slot is named after its variable, with that variable's process-wide counters.
            self.name = re.sub(r"_\d+(?![a-zA-Z0-9])|:\d+", "", self.name)

    def _find_holders(self, wrapper: Any) -> None:
        holders = self.call.noted().setdefault("holders", {})
        if id(wrapper) not in holders:
            holders.update(_keras.holders(self.owners[-1]))
        # Without a holder it was made by a rehearsal of `call`, and is dropped with it.
        self.is_recorded = id(wrapper) in holders
        self.owners = [*self.owners, *holders.get(id(wrapper), ())]

    def _label(self) -> None:
        outside = set(map(id, self.outside))
        self.labels = [
            Label(owner, *_keras.label(owner, None if id(owner) in outside else self.call.name_counters))
            for owner in self.owners
            if has_folder(owner) or id(owner) in self.call.store.folders
        ]

    def _is_a_layer_of_the_parents(self) -> bool:
        """A layer that the parent makes on each call and hands in is the parent's to replay."""
        asking = self.owners[-1]
        return asking is self.outside[-1] and bool(kind_of(asking)) and self.call.is_made_by_a_parent(asking)

    def check_context(self) -> None:
        """Refuses places where the template's own variables could not be the same in every mode."""
        call, place = self.call, self.shared_key[0]
        if call.thread_is_foreign():
            raise call.refuse(
                f"{self.what} at {call.where(self.frame)} is made in another thread than the template's, as under "
                "strategy.run. Make the function that runs there a template of its own."
            )
        if self.marks:
            call.check_marks(self.marks, self.what, self.frame)
        if control := next((mark.frame for mark in self.marks if mark.role in (Role.LOOP, Role.BRANCH)), None):
            count, previous = call.counts[place], call.noted().get(place)
            call.noted()[place] = control
            if count > 1 and (previous is not control or place in call.store.skippable):
                call.store.skippable[place] = max(count, call.store.skippable.get(place, 0))

    @property
    def what(self) -> str:
        """For a message. It has no path before it is recorded."""
        return repr(self.folder + "/".join([*(label.text for label in self.labels), self.name or "Variable"]))

    @property
    def is_named(self) -> bool:
        return any(label.is_chosen for label in self.labels) if self.labels else bool(self.name)

    def find(self) -> Entry | None:
        return self.call.store.by_place.get(self.key)
