"""`Template.load`: gives variables their saved values, now or as calls make them. The later load or restore wins."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from . import _tf
from ._errors import TemplateError, listing, refusal
from ._matching import LoadReport, Matching
from ._store import Entry, Store


def load(
    store: Store, source: object, prefix: str | None, strict: bool, is_optional: Callable[[Entry], bool] | None = None
) -> LoadReport:
    loading = _Loading(Matching(store, source, prefix, strict, is_optional))
    with store.lock:
        if store.built:
            if store.graph and tf.compat.v1.get_default_session() is None:
                raise refusal(
                    store.name, "in a v1 graph, load needs a default session, or must come before the first call."
                )
            loading.complete()
        loading.wait_in(store, "", set())
    return loading.matching.report


class _Loading:
    def __init__(self, matching: Matching) -> None:
        self.matching, self.root, self.moment = matching, matching.store, _tf.next_moment()
        self.has_refused = False
        # The ids of the stores and variables that the first call has met.
        self.met: set[int] = set()
        # What variables held before they got a value that has yet to pass the checks.
        self._before: list[tuple[Entry, Any, int]] = []

    def _values_for(self, entries: dict[str, Entry]) -> dict[Entry, Any]:
        behind = {path: entry for path, entry in entries.items() if entry.is_behind(self.moment)}
        return self.matching.values_for(behind)

    def _assign(self, entry: Entry, value: Any) -> None:
        # A built template's graph may be final, and take no new op.
        if not (self.root.graph and self.root.built):
            entry.overwrite(value)
        if self.root.graph and (session := tf.compat.v1.get_default_session()):
            session.run(entry.value.initializer, {entry.value.initializer.inputs[1]: value})
        entry.mark_restored(self.moment)

    def complete(self) -> None:
        """Checks all of the template's variables, and gives a value to those that still lack it."""
        entries = self.root.named()
        values = self._values_for(entries)
        with self.undoing_if_refused():
            self.matching.check(entries)
        for entry, value in values.items():
            self._assign(entry, value)
        self.has_refused, self._before = False, []
        if values and not self.root.built and _tf.executing_eagerly():
            raise refusal(
                self.root.name,
                "its first call used these before their paths were known, as with a child that it shares:\n"
                f"{listing([path for path, entry in entries.items() if entry in values])}\n"
                "They have their saved values now. Call it again, or build(...) it before its first call.",
            )

    def assign_existing(self, store: Store, folder: str) -> None:
        """Serves variables that are older than the call which is about to use them."""
        met = set() if self.root.built else self.met
        # In a v1 graph nothing runs meanwhile, so they can wait for the checks.
        if id(store) in met or (self.root.graph and not self.root.built):
            return
        met.add(id(store))
        left_over = {folder + entry.path: entry for entry in store.left_over}
        for entry, value in self._values_for(left_over | dict(store.variables(folder, met))).items():
            if not self.root.built:
                with tf.init_scope():
                    self._before.append((entry, entry.value.read_value(), _tf.restored_at(entry.value)))
            self._assign(entry, value)

    @contextlib.contextmanager
    def undoing_if_refused(self) -> Iterator[None]:
        try:
            yield
        except TemplateError:
            self.has_refused = True
            while self._before:
                entry, value, moment = self._before.pop()
                if _tf.restored_at(entry.value) == self.moment:
                    entry.overwrite(value)
                    entry.mark_restored(moment)
            raise

    def wait_in(self, store: Store, folder: str, visited: set[Store]) -> None:
        """Leaves the values with a template and its children, for the variables that they have yet to make."""
        visited.add(store)
        ours = _Folder(self, folder)
        store.loads = [earlier for earlier in store.loads if not ours.replaces(earlier, store)]
        if self._has_more_to_give():
            store.loads.append(ours)
        for child, entry in store.children.copy().items():
            if child not in visited:
                self.wait_in(child, entry.folder_under(folder), visited)

    def _has_more_to_give(self) -> bool:
        """A mapping is let go after the checks. A checkpoint stays on disk, and may serve later calls."""
        return not self.root.built or (self.matching.saved.is_checkpoint and bool(self.matching.report.unused))


@dataclasses.dataclass(eq=False)
class _Folder:
    """The part of a load that waits for one template's variables."""

    loading: _Loading
    prefix: str

    @property
    def has_refused(self) -> bool:
        return self.loading.has_refused

    def replaces(self, earlier: Any, store: Store) -> bool:
        """Whether an earlier load has nothing left to give or to check."""
        if earlier.loading.moment >= self.loading.moment:
            return earlier.loading is self.loading
        matching = self.loading.matching
        has_all = earlier.prefix == self.prefix and matching.covers(earlier.loading.matching)
        return earlier.has_refused or (has_all and (matching.strict or store.built))

    def __contains__(self, path: str) -> bool:
        return self.loading.matching.key_of(self.prefix + path) is not None

    def moment_of(self, path: str) -> int:
        return self.loading.moment

    def value_for(self, entry: Entry, shape: tf.TensorShape | None, dtype: tf.DType | None) -> Any:
        with self.loading.undoing_if_refused():
            return self.loading.matching.value_for(self.prefix + entry.path, entry, shape, dtype, refuse=True)

    def begin(self, store: Store) -> None:
        if store is self.loading.root:
            self.loading.met.clear()
            self.loading.assign_existing(store, "")

    def pass_to(self, child: Entry) -> None:
        if child.child and child.child is not self.loading.root:
            folder = child.folder_under(self.prefix)
            self.loading.assign_existing(child.child, folder)
            self.loading.wait_in(child.child, folder, {self.loading.root})

    def finish(self, store: Store) -> None:
        if store is self.loading.root:
            self.loading.complete()

    def let_go(self, store: Store) -> None:
        if store is self.loading.root:
            self.loading.wait_in(store, "", set())
