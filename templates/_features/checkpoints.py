"""A template's part in `tf.train.Checkpoint`: one child for each path, restored early or late."""

import threading
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from .._compat import keras_layers, tf_checkpoints, tf_graphs
from .._errors import refusal
from .._stack.reach import owned_by
from .._state.entries import Entry, ObjectEntry, VariableEntry
from .._state.store import ChildEntry, Store
from .._state.waiting import Offer, Waiting
from . import origins


class Node(tf_checkpoints.Node):
    """A template in a checkpoint's graph of objects."""

    def __init__(self, store: Store) -> None:
        self._store, self._note = store, tf_checkpoints.Note()

    def children(self) -> dict[str, Any]:
        members = list(self._store.members.values())
        return {path: child for entry in members for path, child in _trackables(entry).items()}

    def children_to_write(self) -> dict[str, Any]:
        store = self._store
        if not store.built:
            store.waiting.refuse_to_lose(store.name, "checkpoint")
        found = origins.describe(store)
        return {**self.children(), **({origins.as_name(found): self._note} if found else {})}

    def child(self, name: str) -> Any:
        entry = self._store.members.get(name) or self._store.members.get(name.rpartition("/")[0])
        return _trackables(entry).get(name) if entry else None

    def restoring(self, saved: tf_checkpoints.SavedNode) -> None:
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

    def __init__(self, store: Store, saved: tf_checkpoints.SavedNode) -> None:
        self._store, self._saved = store, saved
        # A parent that hands its child the values checks them too, and its advice serves the whole model.
        self._origins = {} if _binding.depth else origins.from_names(saved.names)

    def moment_of(self, path: str) -> int | None:
        return self._saved.moment_of(path)

    def read(self, path: str, entry: VariableEntry) -> Any:
        # A v1 graph restores through ops, which the user runs.
        return self._saved.read(path) if tf_graphs.is_eager_outside_functions() else None

    def note_fit(self, path: str, problem: str | None, is_needed: bool) -> None:
        if problem and is_needed:
            raise refusal(self._store.name, f"{path!r} was {problem}. Restore a checkpoint of this model.")

    def has_values(self) -> bool:
        return self._saved.has_values()

    def replaces(self, earlier: Offer, is_same_folder: bool, is_built: bool) -> bool:
        # TensorFlow keeps the waiting values of all restores in one table.
        return earlier.has_refused or isinstance(earlier, _Restore)

    def first_call_ends(self, waiting: Waiting) -> None:
        if self._origins:
            origins.check(self._store, self._origins, "{!r}, prefix={!r}".format(*self._saved.address()))
        self._store.paths.check_numbering(self._store.name, self._store.part(Node).children(), self._saved.names)

    def member_added(self, entry: Entry, folder: str) -> None:
        self.members_final([entry])

    def members_final(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            for path, trackable in _trackables(entry).items():
                try:
                    _binding.depth += 1
                    self._saved.bind(path, trackable)
                finally:
                    _binding.depth -= 1

    def member_dropped(self, entry: Entry) -> None:
        for path in _trackables(entry):
            self._saved.unbind(path, is_gone=not (isinstance(entry, ChildEntry) and entry.template()))


def _trackables(entry: Entry) -> dict[str, Any]:
    if isinstance(entry, ChildEntry):
        return {entry.path: entry.template() or child.part(Node)} if (child := entry.store()) else {}
    assert isinstance(entry, (VariableEntry, ObjectEntry))
    value = entry.value
    if isinstance(entry, VariableEntry) or (
        tf_checkpoints.is_trackable(value) and not keras_layers.kind_of(type(value))
    ):
        return {entry.path: value}
    # Its variables have paths of their own. That leaves what it holds besides: lookup tables.
    parts = owned_by(value).everything()
    resources = [part for part in parts if issubclass(type(part), tf.saved_model.experimental.TrackableResource)]
    return {f"{entry.path}/resource_{index}": resource for index, resource in enumerate(resources)}
