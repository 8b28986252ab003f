"""Decides which recorded thing a request without a `get_variable` name stands for (rules 3, 4, 6)."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

import tensorflow as tf

from . import _keras
from ._call import Call, running
from ._places import Mark, follow, user_sites
from ._reach import Reach
from ._sites import known
from ._store import Entry, Store
from ._tf import Role

_TENSORFLOW_OWNERS = {
    tf.Module: "layer",
    tf.random.Generator: "plain",
    tf.compat.v1.train.Optimizer: "optimizer",
    tf.train.ExponentialMovingAverage: "optimizer",
}
_CONTROL_FLOW = (Role.LOOP, Role.BRANCH)


@functools.lru_cache(maxsize=1024)
def kind_of(cls: type) -> str | None:
    """"layer" and "optimizer" are objects with a name that keep their variables."""
    return _keras.kind_of(cls) or next((kind for base, kind in _TENSORFLOW_OWNERS.items() if issubclass(cls, base)), None)


def owners_in(methods: list[FrameType], instance: object) -> list[Any]:
    """The objects whose methods are running, outermost first, but for the template's own."""
    owners = {}
    for frame in reversed(methods):
        owner = frame.f_locals.get("self")
        if owner is not instance and (not known[id(frame.f_code)].is_library or kind_of(type(owner))):
            owners[id(owner)] = owner
    return list(owners.values())


def instance_of(call: Call) -> object:
    function = call.roots[0]
    return getattr(getattr(function, "func", function), "__self__", None)


class Request:
    """One request, with the call that answers it and the key under which it is recorded."""

    owners: list[Any] = []
    labels: list[tuple[Any, str, bool]] = []
    # The owners from outside. Whether one keeps what is made shows when the call ends.
    outside: list[Any] = []
    weight: _keras.Weight | None = None
    is_recorded = True

    def __init__(self, call: Call, name: str | None, frame: FrameType, owner: object = None) -> None:
        self.call, self.name, self.frame = call, name, frame
        self.folder = getattr(call.scopes.current_scope, "folder", "")
        sites, methods, self.marks = follow(frame, call.frame)
        if methods or self.marks or owner is not None or call is not running.call:
            self._identify(sites, methods, owner)
        else:
            place = (*sites, self.folder, name)
            count = call.counts.get(place, 0)
            call.counts[place] = count + 1
            self.key: Hashable = (place, count)
            self.shared_key = self.key

    def _identify(self, sites: list[str], methods: list[FrameType], owner: object) -> None:
        call, marks = self.call, self.marks
        self.owners = owners_in(methods, instance_of(call)) + ([] if owner is None else [owner])
        self._read_keras(marks)
        if any(mark.role is Role.BOOKKEEPING for mark in marks) or call.factory_made is not None:
            self.is_recorded &= all(mark.role is not Role.BOOKKEEPING for mark in marks)
            self.key = self.shared_key = None
            self._label()
            return
        repetitions = call.repetitions(marks, sites)
        for thorough in (False, True):
            self.outside = [owner for owner in self.owners if call.is_outside(owner, thorough)]
            self._label()
            place = (*sites, self.folder, self.name, *(label for _, label, _ in self.labels))
            place += ("from outside",) if self.outside else ()
            self.key = self.shared_key = (place, call.passes(place, repetitions))
            if self.key in call.store.by_place:
                break
        else:
            if self.outside and self._belongs_to_parent():
                assert call.parent
                self.__init__(call.parent, self.name, self.frame, owner)  # type: ignore[misc]
                return
        call.counts[place] = call.counts.get(place, 0) + 1
        if self.outside and self.key not in call.store.by_place:
            theirs = (place, *map(id, self.outside))
            self.key = (theirs, call.passes(theirs, repetitions))
            call.counts[theirs] = call.counts.get(theirs, 0) + 1
            if kind_of(type(self.outside[-1])) == "optimizer":
                # It asks again only for the slots of other variables.
                self.key = (theirs, object())
        else:
            self._check_context(place)

    def _read_keras(self, marks: list[Mark]) -> None:
        """Takes Keras 3's variable wrapper out of the owners, and finds the weight's settings."""
        if self.owners and kind_of(type(self.owners[-1])) == "variable":
            wrapper = self.owners.pop()
            self.weight = _keras.Weight(wrapper)
            if re.fullmatch(r"variable(_\d+)?", self.name or ""):
                self.name = None
            if self.owners and hasattr(self.owners[-1], "_layers") and _keras.is_filled_late(self.frame):
                notes, layer = self.call.noted(), self.owners[-1]
                if id(wrapper) not in notes.get("holders", (None, {}))[1]:
                    notes["holders"] = (layer, _keras.holders(layer))
                chain = notes["holders"][1].get(id(wrapper))
                # Without a holder it was made by a rehearsal of `call`, and is dropped with it.
                self.is_recorded = chain is not None
                self.owners += chain or ()
        for mark in marks:
            if mark.role is Role.ADD_WEIGHT:
                self.weight = _keras.weight_being_added(mark.frame)
        if self.name and any(kind_of(type(owner)) == "optimizer" for owner in self.owners):
            # A slot is named after its variable, with that variable's process-wide counters.
            self.name = re.sub(r"_\d+(?![a-zA-Z0-9])|:\d+", "", self.name)

    def _label(self) -> None:
        outside = set(map(id, self.outside))
        self.labels = [
            (owner, *_keras.label(owner, None if id(owner) in outside else self.call.name_counters))
            for owner in self.owners
            if kind_of(type(owner)) in ("layer", "optimizer") or id(owner) in self.call.store.folders
        ]

    def _belongs_to_parent(self) -> bool:
        """A layer that the parent makes on each call and hands in is the parent's to replay."""
        keeper = self.outside[-1]
        return keeper is self.owners[-1] and bool(kind_of(type(keeper))) and self._is_made_by_parent(keeper)

    def _is_made_by_parent(self, keeper: object) -> bool:
        call = self.call
        while call.parent and not call.is_from_once(keeper):
            call = call.parent
            if not call.is_outside(keeper):
                return True
        return False

    def _check_context(self, place: Hashable) -> None:
        call = self.call
        if call.thread_is_foreign():
            raise call.refuse(
                f"{self.what} at {call.where(self.frame)} is made in another thread than the template's, as under "
                "strategy.run. Make the function that runs there a template of its own."
            )
        for mark in self.marks:
            if mark.role is Role.CONVERTED_LOOP:
                raise call.refuse_converted_loop(self.what, self.frame)
            if mark.role is Role.RECOMPUTATION:
                raise call.refuse_recomputation(self.what, self.frame)
        if control := next((mark.frame for mark in self.marks if mark.role in _CONTROL_FLOW), None):
            count, previous = call.counts[place], call.noted().get(place)
            call.noted()[place] = control
            if count > 1 and (previous is not control or place in call.store.skippable):
                call.store.skippable[place] = max(count, call.store.skippable.get(place, 0))

    @property
    def what(self) -> str:
        return repr("/".join([self.folder + "/".join(label for _, label, _ in self.labels), self.name or "Variable"]).replace("//", "/").lstrip("/"))

    @property
    def is_named(self) -> bool:
        return any(chosen for _, _, chosen in self.labels) if self.labels else bool(self.name)

    def find(self) -> Entry | None:
        return self.call.store.by_place.get(self.key)

    def new_entry(self, default_name: str, trainable: bool) -> Entry:
        """An entry without its value. It has a path if it is to be listed."""
        call, store = self.call, self.call.store
        entry = Entry(None, call.where(self.frame), maker=call)
        call.at_end(functools.partial(setattr, entry, "maker", None))
        if call.factory_made is not None:
            entry.is_kept = True
            return entry
        entry.is_kept = any(call.is_from_once(owner) for owner in self.outside)
        if not self.outside:
            if any(site.in_tensor_loop for site in user_sites(self.frame, call.frame)):
                raise call.refuse_converted_loop(self.what, self.frame)
            if trainable:
                call.check_new(self.what, entry.where, self.is_named)
        if call.is_first or entry.is_kept or not self.outside or store.waiting_for(self.path(default_name, take=False)):
            entry.path = self.path(default_name)
            entry.folders = tuple(self._folder_of(owner) or "" for owner, _, _ in self.labels)
        return entry

    def note_folders(self, entry: Entry) -> None:
        """A layer that has been given an old variable puts a new one beside it."""
        for (owner, _, _), folder in zip(self.labels, entry.folders, strict=False):
            self.call.noted()["folder", id(owner)] = (owner, folder)

    def _folder_of(self, owner: object) -> str | None:
        return self.call.store.folders.get(id(owner)) or self.call.noted().get(("folder", id(owner)), (None, None))[1]

    def path(self, default_name: str, take: bool = True, folder: str | None = None) -> str:
        store = self.call.store
        number = store.paths.take_numbered if take else store.paths.next_free
        folder = self.folder if folder is None else folder
        for owner, label, _ in self.labels:
            if known_folder := self._folder_of(owner):
                folder = known_folder
                continue
            folder = number(folder + label) + "/"
            if take:
                store.folders[id(owner)] = folder
                weakref.finalize(owner, store.folders.pop, id(owner), None)
        base = folder + (self.name or default_name)
        if take and base in store.unpickled:
            raise self.call.refuse(
                f"the pickle has {base!r}, but the code that made it has changed: the call at "
                f"{self.call.where(self.frame)} is another. Load the pickle with the code that saved it, and move its "
                "values to the new code with new.load(old.named_variables)."
            )
        return number(base)

    def record(self, entry: Entry, default_name: str, trainable: bool) -> None:
        call, store = self.call, self.call.store
        if call.factory_made is not None:
            call.factory_made.append((entry, self))
            return
        if entry.path:
            store.add(entry)
        store.by_place[self.key] = entry
        if self.outside:
            call.at_end(functools.partial(self._settle, entry, default_name, trainable))
        store.meets_objects |= len(self.owners) > len(self.outside)

    def record_store(self, store: Store) -> Entry:
        """Records the store of a template made here. It gets a path when it is first called."""
        call = self.call
        entry = Entry(store, call.where(self.frame))
        store.is_inner = not self.outside
        call.store.by_place[self.key] = entry
        call.store.meets_objects |= len(self.owners) > len(self.outside)
        if self.outside:
            call.at_end(functools.partial(self._settle, entry, "", False))
        return entry

    def _settle(self, entry: Entry, default_name: str, trainable: bool) -> None:
        """Leaves the entry to the outside object that holds it; if none does, it is the template's."""
        call, store = self.call, self.call.store
        notes = call.noted()
        for owner in reversed(self.outside):
            if entry.value in notes.setdefault(("holds", id(owner)), Reach([owner])):
                if self._is_made_by_parent(owner):
                    raise call.refuse(
                        f"{self.what} at {entry.where} is kept by a {type(owner).__name__} that the calling template "
                        "makes anew on each call, so it would start afresh each time. Make that object with once(...)."
                    )
                if not call.is_from_once(owner):
                    entry.keeper = _weak(owner)
                entry.is_kept = True
                for holder in self.outside:
                    _when_freed(holder, store, self.key, entry)
                return
        with store.lock:
            store.by_place.pop(self.key, None)
            entry.is_kept = False
            self._check_context(self.shared_key[0])  # type: ignore[index]
            if trainable:
                call.check_new(self.what, entry.where, self.is_named)
            if store.by_place.setdefault(self.shared_key, entry) is not entry:
                store.discard(keep=lambda other: other is not entry)
                raise call.refuse(f"two threads made {self.what} at {entry.where} at once. Call the template once first.")
            if not entry.path and default_name:
                entry.path = self.path(default_name)
                store.add(entry)
            store.meets_objects = True


def _weak(owner: object) -> Callable[[], Any]:
    return weakref.ref(owner) if hasattr(type(owner), "__weakref__") else lambda: owner


def _when_freed(owner: object, store: Store, key: Hashable, entry: Entry) -> None:
    """Drops a key that holds an object's id, before another object gets that id."""

    def forget(reference: weakref.ref[Store] = weakref.ref(store)) -> None:  # noqa: B008
        if alive := reference():
            alive.by_place.pop(key, None)

    if hasattr(type(owner), "__weakref__"):
        weakref.finalize(owner, forget)
    else:
        entry.pinned += (owner,)
