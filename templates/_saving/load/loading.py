"""`Template.load`: gives variables their saved values, now or as calls make them."""

import contextlib
import json
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from ... import _older_files
from ..._compat.tf import tf_graphs, tf_variables
from ..._errors import TemplateError, listing, refusal
from ..._state.entries import Entry, ObjectEntry, Spec, VariableEntry, spec_of
from ..._state.store import ChildEntry, HasStore, Store
from ..._state.waiting import Offer, Waiting
from ..uncalled_heads import idle_paths, refuse_to_lose
from ..vocabularies import tables_and_vocabularies, vocabularies_in
from . import traced_load
from .matching import LoadReport, Matching
from .sources import is_tracing, under


def load(
    store: Store,
    source: object,
    prefix: str | None,
    strict: bool,
    is_optional: Callable[[Any], bool] | None = None,
    rename: Any = None,
) -> LoadReport:
    if is_tracing():
        traced_load.check_source(store, source)
    if isinstance(source, HasStore) and not set(idle_paths(source._store)) <= set(idle_paths(store)):
        refuse_to_lose(source._store, "load")
    with contextlib.ExitStack() as files_open:
        return _load(store, Matching(store, source, prefix, strict, is_optional, rename, files_open))


def _load(store: Store, matching: Matching) -> LoadReport:
    for member, folder in store.tree().items():
        _older_files.use_saved_paths(member, matching.lookup.may_have, folder)
    if is_tracing() and store.built:
        traced_load.on_every_run(matching)
        return matching.report
    loading = _Loading(matching)
    with store.lock:
        if store.built:
            if store.graph and tf.compat.v1.get_default_session() is None:
                raise refusal(
                    store.name, "in a v1 graph, load needs a default session, or must come before the first call."
                )
            loading.first_call_ends(store.waiting)
        else:
            loading.wait_in(store, "")
        loading.is_arriving = False
    return loading.matching.report


class _Loading(Offer):
    """One load. It waits in the template and in its children, and has the paths of the template's own listing."""

    is_arriving = True  # Until `load` returns.

    def __init__(self, matching: Matching) -> None:
        self.matching, self._root, self._moment = matching, matching.store, tf_variables.next_moment()
        self._is_checked = False  # Whether the checks have passed, after which nothing is undone.
        self._met: set[int] = set()  # The ids of the stores and variables that the first call has met.
        self._filled: weakref.WeakKeyDictionary[Entry, int] = weakref.WeakKeyDictionary()  # With how many tables.
        self._before: list[tuple[VariableEntry, Any, int]] = []  # What to undo: entries, old values and moments.

    def moment_of(self, path: str) -> int | None:
        return self._moment if self.matching.lookup.may_have(path) else None

    def read(self, path: str, entry: VariableEntry) -> Any:
        return self.matching.read(path, entry)

    def value_for(self, path: str, entry: VariableEntry, wanted: Spec, is_needed: bool = False) -> Any:
        self.matching.lookup.choose({path: wanted})
        return super().value_for(path, entry, wanted, is_needed)

    def note_fit(self, path: str, problem: str | None, is_needed: bool) -> None:
        with self._undoing_if_refused() if problem else contextlib.nullcontext():
            self.matching.note_fit(path, problem, is_needed)

    def give(self, entry: VariableEntry, value: Any, moment: int) -> None:
        if not (self._is_checked or self._root.graph):
            with tf.init_scope():
                self._before.append((entry, entry.value.read_value(), tf_variables.restored_at(entry.value)))
        if tf_graphs.executing_eagerly():
            tf_variables.set_everywhere(entry.value, value)
        # A built template's graph may be final, and take no new op.
        elif not (self._root.graph and self._root.built):
            entry.overwrite(value)
        if self._root.graph and (session := tf.compat.v1.get_default_session()):
            session.run(entry.value.initializer, {entry.value.initializer.inputs[1]: value})
        entry.mark_restored(moment)

    def replaces(self, earlier: Offer, is_same_folder: bool, is_built: bool) -> bool:
        if not isinstance(earlier, _Loading):
            # Once this load is waiting, any other restore that it meets may have come after it.
            return earlier.has_refused and self.is_arriving
        if earlier._moment >= self._moment:
            return earlier is self
        has_all = is_same_folder and self.matching.covers(earlier.matching)
        return earlier.has_refused or (has_all and (self.matching.strict or is_built))

    def first_call_begins(self, waiting: Waiting) -> None:
        if waiting is self._root.waiting:
            self._is_checked = False
            self._met.clear()
            self._serve_existing(self._root, "")

    def member_added(self, entry: Entry, folder: str) -> None:
        if isinstance(entry, ChildEntry) and (child := entry.store()) and child is not self._root:
            self._serve_existing(child, entry.folder_under(folder))
            self.wait_in(child, entry.folder_under(folder))
        elif isinstance(entry, ObjectEntry):
            self._fill(entry, folder)

    def first_call_ends(self, waiting: Waiting) -> None:
        """Checks all of the template's variables, and gives a value to those that still lack it."""
        if waiting is not self._root.waiting:
            return
        entries = self._root.named()
        with self._undoing_if_refused():
            self.matching.settle_prefix(entries)
            values = self._values_for(entries)
            self.matching.check(entries)
            self._check_vocabularies()
        self._is_checked, self.has_refused, self._before = True, False, []
        for entry, value in values.items():
            self.give(entry, value, self._moment)
        if values and not self._root.built and tf_graphs.executing_eagerly():
            raise refusal(
                self._root.name,
                "its first call used these before their paths were known, as with a child that it shares:\n"
                f"{listing([path for path, entry in entries.items() if entry in values])}\n"
                "They have their saved values now. Call it again, or build(...) it before its first call.",
            )
        if self._root.built:
            self.wait_in(self._root, "")

    def _check_vocabularies(self) -> None:
        """Embeddings mean nothing with another vocabulary, and `load` sets only variables."""
        saved = under(self.matching.lookup.prefix, self.matching.saved.vocabularies)
        ours = vocabularies_in(self._root) if saved and self.matching.strict else {}
        if other := [name for name in ours if name in saved and json.loads(ours[name]) != json.loads(saved[name])]:
            raise refusal(
                self._root.name,
                f"the source has other vocabularies, and load sets only variables:\n{listing(other)}\n"
                "Adapt on the same data, use tf.train.Checkpoint.restore, or pass strict=False to keep these.",
            )

    def idle_paths(self, waiting: Waiting) -> list[str]:
        if waiting is not self._root.waiting:
            return []
        named, lookup = self._root.named(), self.matching.lookup
        unused = [path for path in self.matching.report.unused if path not in named and self.moment_of(path)]
        return [path for path in unused if not lookup.is_optimizers(path)]

    def members_final(self, entries: Any) -> None:
        if self._root.built and not self._has_more_to_give():
            self.wait_in(self._root, "")

    def wait_in(self, store: Store, folder: str) -> None:
        """Leaves the values with a template and its children, or takes them back if there is nothing more to give."""
        for member, at in store.tree(folder, {self._root: ""}).items():
            if member is store or member is not self._root:
                member.waiting.add(self, at, member.built)
                for entry in member.objects:
                    self._fill(entry, at)
                if self._root.built and not self._has_more_to_give():
                    member.waiting.remove(self)

    def _fill(self, entry: ObjectEntry, folder: str) -> None:
        """Gives a `once` object the vocabularies and tables that a Keras file has for it."""
        contents = self.matching.saved.contents
        for name, state in tables_and_vocabularies(entry).items() if contents and entry not in self._filled else ():
            if folder + name in contents:
                self._filled[entry] = self._filled.get(entry, 0) + 1
                state.deserialize(contents[folder + name])

    def _has_more_to_give(self) -> bool:
        """A mapping is let go after the checks. A checkpoint stays on disk, and may serve later calls."""
        saved = self.matching.saved
        return bool(saved.is_checkpoint and self.matching.report.unused) or len(saved.contents) > sum(
            self._filled.values()
        )

    def _values_for(self, entries: dict[str, VariableEntry]) -> dict[VariableEntry, Any]:
        behind = {path: spec_of(entry.value) for path, entry in entries.items() if entry.is_behind(self._moment)}
        self.matching.lookup.choose(behind)
        values = {entries[path]: self.value_for(path, entries[path], spec) for path, spec in behind.items()}
        return {entry: value for entry, value in values.items() if value is not None}

    def _serve_existing(self, store: Store, folder: str) -> None:
        """Serves variables that are older than the call which is about to use them."""
        met = set() if self._root.built else self._met
        # In a v1 graph nothing runs meanwhile, so they can wait for the checks.
        if id(store) not in met and (self._root.built or not self._root.graph):
            met.add(id(store))
            for entry, value in self._values_for(dict(store.variables(folder, met))).items():
                self.give(entry, value, self._moment)

    @contextlib.contextmanager
    def _undoing_if_refused(self) -> Iterator[None]:
        try:
            yield
        except TemplateError:
            self.has_refused = True
            while self._before:
                entry, value, moment = self._before.pop()
                if tf_variables.restored_at(entry.value) == self._moment:
                    Offer.give(self, entry, value, moment)
            raise
