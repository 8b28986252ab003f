"""A template's part in `tf.train.Checkpoint`: one child for each path, restored early or late."""

import json
import re
import threading
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from .. import _older_files
from .._compat.keras import keras_layers
from .._compat.tf import tf_checkpoints, tf_graphs
from .._errors import listing, refusal
from .._frames.heap_walk import owned_by
from .._state.entries import Entry, ObjectEntry, VariableEntry
from .._state.paths import is_seed
from .._state.store import ChildEntry, Store
from .._state.waiting import Offer, Waiting
from .origins import origin_check
from .uncalled_heads import refuse_to_lose
from .vocabularies import vocabularies_of

_IDLE = "#idle"  # Starts the name of an empty node that lists the children which were only being carried along.


class Node(tf_checkpoints.Node):
    """A template in a checkpoint's graph of objects."""

    def __init__(self, store: Store) -> None:
        self._store, self._notes = store, (tf_checkpoints.Note(), tf_checkpoints.Note())
        self._vocabularies: dict[str, Any] = {}  # A save must meet the same objects each time that it asks.

    @property
    def _restore(self) -> "_Restore | None":
        return next((offer for offer, _ in self._store.waiting.offers if isinstance(offer, _Restore)), None)

    def vocabularies(self, entry: Entry | None) -> dict[str, Any]:
        found = vocabularies_of(entry) if isinstance(entry, ObjectEntry) else {}
        for name, vocabulary in found.items():
            if name not in self._vocabularies or self._vocabularies[name].layer is not vocabulary.layer:
                self._vocabularies[name] = vocabulary
        return {name: self._vocabularies[name] for name in found}

    def children(self) -> dict[str, Any]:
        self._store.catch_up()
        members = list(self._store.members.values())
        return {path: child for entry in members for path, child in _trackables(entry).items()}

    def children_to_write(self) -> dict[str, Any]:
        store = self._store
        refuse_to_lose(store, "checkpoint", is_carried=True)
        children = self.children()
        for entry in store.objects:
            children.update(self.vocabularies(entry))
        idle = self._restore.idle_children(children) if self._restore else {}
        if idle:
            children[_IDLE + json.dumps(sorted(idle))] = self._notes[0]
        if found := {**(self._restore.origins_of(idle) if self._restore else {}), **origin_check.describe(store)}:
            children[origin_check.as_name(found)] = self._notes[1]
        return children | idle

    def children_to_match(self) -> dict[str, Any]:
        children = self.children()
        optional = self._restore.optional(children) if self._restore else ()
        return {path: child for path, child in children.items() if path not in optional}

    def child(self, name: str) -> Any:
        entry = self._store.members.get(name) or self._store.members.get(name.rpartition("/")[0])
        found = _trackables(entry).get(name) if entry else None
        if found is None and (found := self.vocabularies(entry).get(name)) is None and self._restore:
            self._restore.note_waiting(name)
        return found

    def restoring_by_name(self, restore: tf_checkpoints.NamedRestore) -> None:
        self._store.waiting.add(_NamedRestore(self._store, restore), "", self._store.built)

    def restoring(self, saved: tf_checkpoints.SavedNode) -> None:
        _older_files.use_saved_paths(self._store, set(saved.names).__contains__)
        restore = _Restore(self._store, saved)
        if self._store.built:
            restore.first_call_ends(self._store.waiting)
        self._store.waiting.add(restore, "", self._store.built)


class _Binding(threading.local):
    """How many templates in this thread are handing a restore on to their members."""

    depth = 0


_binding = _Binding()


class _Restore(Offer):
    """A checkpoint's values for the members that a template has yet to make."""

    is_carried_along = True

    def __init__(self, store: Store, saved: tf_checkpoints.SavedNode) -> None:
        self._store, self._saved = store, saved
        # A parent that hands its child the values checks them too, and its advice serves the whole model.
        self._checks_origins = not _binding.depth
        self._origins = origin_check.from_names(saved.names)
        self._names = set(saved.names)
        self._was_idle = {
            idle for name in saved.names if name.startswith(_IDLE) for idle in json.loads(name[len(_IDLE) :])
        }

    def idle_paths(self, waiting: Waiting) -> list[str]:
        return list(self._saved.waiting_children())

    def note_waiting(self, path: str) -> None:
        if path in self._names and (path in self._was_idle or is_seed(path)):
            self._saved.set_aside(path)

    def optional(self, paths: Iterable[str]) -> set[str]:
        """Those that the checkpoint lacks, and may."""
        seeds = {path for path in paths if is_seed(path) and path not in self._names}
        return seeds | _older_files.never_saved(self._store.members.copy(), self._names)

    def idle_children(self, ours: dict[str, Any]) -> dict[str, Any]:
        """What a later call may still ask for, such as a head that has not been called since the restore."""
        waiting = self._saved.waiting_children()
        names = [name for name, is_template in waiting.items() if is_template or self._store.allow_new]
        idle = {name: self._saved.copy_of(name) for name in names if name not in ours}
        if lost := [name for name, copy in idle.items() if copy is None]:
            raise refusal(
                self._store.name,
                f"restored tables are waiting for a call that uses them, and this checkpoint would lack them:\n"
                f"{listing(lost)}\nMake that call before saving.",
            )
        return idle

    def origins_of(self, names: Collection[str]) -> origin_check.Origins:
        folders = tuple(f"{name}/" for name in names)
        return {path: origin for path, origin in self._origins.items() if f"{path}/".startswith(folders)}

    def withdraw(self) -> None:
        if self.has_refused:
            self._saved.drop_values()

    def moment_of(self, path: str) -> int | None:
        return self._saved.moment_of(path)

    def read(self, path: str, entry: VariableEntry) -> Any:
        # A v1 graph restores through ops, which the user runs.
        return self._saved.read(path) if tf_graphs.is_eager_outside_functions() else None

    def note_fit(self, path: str, problem: str | None, is_needed: bool) -> None:
        if problem and is_needed:
            self.has_refused = True
            raise _misfit(self._store, path, problem)

    def has_values(self) -> bool:
        return self._saved.has_values()

    def replaces(self, earlier: Offer, is_same_folder: bool, is_built: bool) -> bool:
        # TensorFlow keeps the waiting values of all restores in one table.
        return earlier.has_refused or isinstance(earlier, _Restore)

    def first_call_ends(self, waiting: Waiting) -> None:
        self.has_refused = True  # Until the checks have passed.
        if self._origins and self._checks_origins:
            origin_check.check(self._store, self._origins, "{!r}, prefix={!r}".format(*self._saved.address()))
        children, retired = (
            self._store.part(Node, self._store).children(),
            self._names.intersection(self._store.retired),
        )
        ours, saved = (
            [path for path in paths if not (is_seed(path) or path.startswith("#"))]
            for paths in ([*children.keys() - self.optional(children), *retired], self._saved.names)
        )
        self._store.paths.check_numbering(self._store.name, ours, saved)
        for path in retired:
            self._saved.set_aside(path)
        self.has_refused = False

    def member_added(self, entry: Entry, folder: str) -> None:
        self.members_final([entry])

    def members_final(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            has_more = isinstance(entry, ObjectEntry) and self._saved.moment_of(f"{entry.path}/vocabulary_0")
            vocabularies = self._store.part(Node, self._store).vocabularies(entry) if has_more else {}
            for path, trackable in (_trackables(entry) | vocabularies).items():
                try:
                    _binding.depth += 1
                    self._saved.bind(path, trackable)
                finally:
                    _binding.depth -= 1

    def member_dropped(self, entry: Entry) -> None:
        for path in _trackables(entry) | self._store.part(Node, self._store).vocabularies(entry):
            self._saved.unbind(path, is_gone=not (isinstance(entry, ChildEntry) and entry.template()))


class _NamedRestore(Offer):
    """A TF1 checkpoint's values for the variables that a template has yet to make."""

    def __init__(self, store: Store, restore: tf_checkpoints.NamedRestore) -> None:
        self._store, self._restore = store, restore

    def _name_of(self, path: str) -> str | None:
        name = self._store.scope.prefix + path.removesuffix("/")
        return next((key for key in (name, re.sub(r"/part_\d+$", "", name)) if key in self._restore.names), None)

    def moment_of(self, path: str) -> int | None:
        return self._restore.moment if self._name_of(path) else None

    def read(self, path: str, entry: VariableEntry) -> Any:
        return np.asarray(tf.train.load_variable(self._restore.file, self._name_of(path)))

    def note_fit(self, path: str, problem: str | None, is_needed: bool) -> None:
        if problem and is_needed:
            self.has_refused = True
            raise _misfit(self._store, path, problem)

    def replaces(self, earlier: Offer, is_same_folder: bool, is_built: bool) -> bool:
        is_covered = isinstance(earlier, _NamedRestore) and earlier._restore.names.keys() <= self._restore.names.keys()
        return earlier.has_refused or is_covered

    def member_added(self, entry: Entry, folder: str) -> None:
        family = child.tree() if isinstance(entry, ChildEntry) and (child := entry.store()) else {}
        under = [found for store in family for found in store.part(Node, store).children().values()]
        for trackable in [*_trackables(entry).values(), *under]:
            self._restore.restore(trackable)


def _misfit(store: Store, path: str, problem: str) -> Exception:
    return refusal(store.name, f"{path!r} was {problem}. Restore a checkpoint of this model.")


def _trackables(entry: Entry) -> dict[str, Any]:
    if isinstance(entry, ChildEntry):
        return {entry.path: entry.template() or child.part(Node, child)} if (child := entry.store()) else {}
    assert isinstance(entry, (VariableEntry, ObjectEntry))
    value = entry.value
    if isinstance(value, tf.compat.v1.train.Optimizer) and value.get_slot_names():
        return {}  # Its slots have paths of their own, and TensorFlow refuses to save one in two ways.
    if isinstance(entry, VariableEntry) or (
        tf_checkpoints.is_trackable(value) and not keras_layers.kind_of(type(value))
    ):
        return {entry.path: value}
    # Its variables have paths of their own. That leaves what it holds besides: lookup tables.
    resources = owned_by(value).instances_of(tf.saved_model.experimental.TrackableResource)
    return {f"{entry.path}/resource_{index}": resource for index, resource in enumerate(resources)}
