"""All that one template has recorded."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import tensorflow as tf

from .._compat.keras import keras_layers
from .._compat.tf import tf_variables
from .._compat.tf1.v1_scopes import ScopeBase
from .._frames.heap_walk import Opaque
from .entries import Entry, Key, ObjectEntry, Place, VariableEntry, spec_of
from .paths import Paths
from .tf1_collections import Names, Published
from .waiting import Waiting

T = TypeVar("T")
_CatchUp = Callable[["Store", list[ObjectEntry]], None]
_numbers = itertools.count()


class HasStore(Opaque):
    """A template, as the layers below `Template` see it."""

    _store: Store
    _func: Any

    def _reachable_parts(self) -> list[Any]:
        return [self._func, self._store]


@dataclasses.dataclass(eq=False, kw_only=True)
class InnerEntry(Entry):
    """A template that another makes anew on each call. Its store is what lasts."""

    value: Store


@dataclasses.dataclass(eq=False, kw_only=True)
class ChildEntry(Entry):
    """A template that another calls. The parent does not keep it alive: it may only have been passed in."""

    store: Callable[[], Store | None]
    template: Callable[[], Any]  # Gives None for an inner template.
    is_unseen: bool  # Whether it runs where the parent's call cannot reach: in a traced graph or another thread.

    def folder_under(self, prefix: str) -> str:
        """Where the child's own paths start. One with an empty name has no folder."""
        return f"{prefix}{self.path}/" if self.path else prefix


class Store(Opaque):
    """One template's records. Loop over copies of its dicts: other threads and the garbage collector change them."""

    changes = 0  # Counts what all stores have listed or frozen, so that a watcher can tell at once if nothing has.
    scope: ScopeBase  # The template's variable scope, once it has been opened.
    names: Names  # The tables that the scope's names are in.

    def __init__(self, name: str, allow_new: bool = False, custom_getter: Any = None, unique_name: Any = None) -> None:
        self.name, self.allow_new, self.custom_getter, self.unique_name = name, allow_new, custom_getter, unique_name
        self.number = next(_numbers)  # In order of creation.
        self.graph: tf.Graph | None = None  # The v1 graph that has the variables; None if they are eager.
        self.template: Callable[[], HasStore | None] = lambda: None  # A weak reference to the latest that had it.
        self.is_inner = False  # Whether a parent makes the template anew on each call, and hands it this store.
        self.is_frozen = False  # The opposite of `Template.trainable`.
        self.lock = threading.RLock()  # Held while something is made, never for a whole call.

        self.built = False  # Whether a first call has succeeded.
        self.first_calls: set[object] = set()  # Those that are running.
        self._has_failed = False  # Whether one has failed.
        self.left_over: list[VariableEntry] = []  # What it made, and the function still holds.

        self.by_name: dict[str, VariableEntry] = {}  # What `get_variable` made, by full name.
        self.by_place: dict[Key, Entry] = {}  # All else that it made.
        self.members: dict[str, Entry] = {}  # What the template lists, by path.
        self.children: dict[int, ChildEntry] = {}  # The members that are templates, by the id of their store.
        self.objects: list[ObjectEntry] = []  # What `once` keeps.
        self.refresh: _CatchUp | None = None  # Lists the weights that those layers now have.
        self.revision = 0  # How often they have changed weights.
        self.retired: list[str] = []  # Paths under which an older checkpoint has weights that they gave up.
        # For each inner `tf.function`: the sites and turns of its first trace, and the call's counts then.
        self._functions: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        # What shows a skipped turn: how many variables go by count at a place, or how long a loop's list was.
        self.skippable: dict[Place, int] = {}
        self.scope_numbers: dict[Key, int] = {}  # The number of each scope that has a `default_name`.

        self.paths = Paths()  # The paths in use.
        self.published = Published()  # What it has put in TF1's collections.
        self.waiting = Waiting()  # Saved values for variables that are yet to be made.
        self.plugins: tuple[Any, ...] = ()  # The features that take part in every call.
        self._parts: dict[Any, Any] = {}  # The features' own state.

    def part(self, cls: Callable[..., T], *arguments: Any) -> T:
        """A feature's state for this template: the one instance of `cls`, made from `arguments` on first use."""
        return self._parts[cls] if cls in self._parts else self._parts.setdefault(cls, cls(*arguments))

    def attach(self, plugin: object) -> None:
        self.plugins = tuple(dict.fromkeys([*self.plugins, plugin]))

    def detach(self, plugin: object) -> None:
        self.plugins = tuple(other for other in self.plugins if other is not plugin)

    def _reachable_parts(self) -> list[Any]:
        return [entry.value for entry in self.objects]

    @property
    def has_scope(self) -> bool:
        return "scope" in vars(self)

    def set_scope(self, scope: ScopeBase, names: Names) -> None:
        self.scope, self.names, self.graph = scope, names, names.graph

    def set_frozen(self, is_frozen: bool) -> None:
        self.catch_up()
        self.is_frozen = is_frozen
        Store.changes += 1
        for entry in self.members.copy().values():
            if isinstance(entry, VariableEntry):
                entry.set_frozen(is_frozen)

    def catch_up(self) -> None:
        """Comes before each listing, since nothing tells us when a layer changes its weights outside a call."""
        if self.refresh:
            self.refresh(self, self.objects)

    def revise(self, given_up: list[VariableEntry]) -> None:
        """Notes that a `once` layer has other weights now."""
        self.revision += self.built
        Store.changes += 1
        if given_up:
            self.discard(given_up.__contains__)

    def first_trace_of(self, function: Any, sites: list[str], turns: list[Any]) -> tuple[Any, Any, dict[Hashable, int]]:
        return self._functions.setdefault(function, (sites, turns, {}))

    def record(self, key: Key | str, entry: Any) -> Any:
        """Records an entry under a key or a full name, unless another has that. Returns the one that has it."""
        if isinstance(entry, ObjectEntry) and entry not in self.objects:
            self.objects.append(entry)
        return self.by_name.setdefault(key, entry) if isinstance(key, str) else self.by_place.setdefault(key, entry)

    def forget(self, key: Key) -> None:
        self.by_place.pop(key, None)

    def take_path(self, path: str) -> str:
        return self.paths.take_numbered(path) if path in self.members else self.paths.take(path)

    def add(self, entry: Entry) -> None:
        """Lists an entry under its path, and gives it what was saved for that path."""
        self.members[entry.path] = entry
        Store.changes += 1
        if isinstance(entry, VariableEntry):
            keras_layers.suit_optimizers(entry.value)
            if self.is_frozen:
                entry.set_frozen(True)
        if not isinstance(entry, VariableEntry):
            for offer, folder in self.waiting.offers:
                offer.member_added(entry, folder)
        elif self.waiting.offers:
            # Each copy of a variable that is summed on reading has started from the whole value.
            lacks_value = entry.restored_at is None or tf_variables.is_summed_on_read(entry.value)
            if lacks_value and (value := self.waiting.take(entry, spec_of(entry.value))) is not None:
                entry.overwrite(value)
            if entry.restored_at is not None and entry.is_behind(entry.restored_at):
                # The call may update it, so nothing saved earlier, or the same again, may come after this.
                entry.mark_restored(entry.restored_at)
        if self.built:
            self.make_final([entry])

    def add_child(self, child: Store, template: Any, path: str, where: str, is_unseen: bool = False) -> ChildEntry:
        forget = functools.partial(_forget_child, weakref.ref(self), id(child))
        reference = weakref.ref(template) if template else lambda: None
        entry = ChildEntry(
            store=weakref.ref(child, forget), template=reference, is_unseen=is_unseen, path=path, where=where
        )
        if self.graph:  # The graph keeps the variables in any case.
            entry.set_kept(False, pinned=(child, template))
        self.children[id(child)] = entry
        self.add(entry)
        return entry

    def live_children(self) -> list[tuple[Store, ChildEntry]]:
        return [(child, entry) for entry in self.children.copy().values() if (child := entry.store())]

    def variables(self, prefix: str = "", visited: set[int] | None = None) -> Iterator[tuple[str, VariableEntry]]:
        """Each variable of this template and those under it, once, with its path."""
        visited = {id(self)} if visited is None else visited
        self.catch_up()
        for path, entry in self.members.copy().items():
            if isinstance(entry, VariableEntry) and id(entry.value) not in visited:
                visited.add(id(entry.value))
                yield prefix + path, entry
            elif isinstance(entry, ChildEntry) and (child := entry.store()) and id(child) not in visited:
                visited.add(id(child))
                yield from child.variables(entry.folder_under(prefix), visited)

    def tree(self, folder: str = "", found: dict[Store, str] | None = None) -> dict[Store, str]:
        """This store and those of all templates under it, each with the folder that its variables are listed in."""
        found = {} if found is None else found
        found[self] = folder
        for child, entry in self.live_children():
            if child not in found:
                child.tree(entry.folder_under(folder), found)
        return found

    def named(self) -> dict[str, VariableEntry]:
        """The variables by path. After a failed first call there are none."""
        named: dict[str, VariableEntry] = {}
        for path, entry in self.variables() if self.built or self.first_calls or not self._has_failed else ():
            # A shared child's folder may have a name that `get_variable` uses too.
            while path in named:
                path += "_"
            named[path] = entry
        return named

    def commit(self, is_held: Callable[[Any], bool] = lambda _: False) -> None:
        """Makes the template built, unless saved values do not fit. Lists what a failed call left, if it is held."""
        for entry in self.left_over:
            if is_held(entry.value):
                entry.path = self.take_path(entry.path)
                self.add(entry)
        self.left_over = []
        for offer, _ in self.waiting.offers:
            offer.first_call_ends(self.waiting)
        self.built = True

    def make_final(self, entries: list[Entry]) -> None:
        """Tells the offers that these members will not be undone, nor those of the inner templates among them."""
        for entry in entries:
            if isinstance(entry, ChildEntry) and (child := entry.store()) and child.is_inner and child.built:
                child.make_final(list(child.members.values()))
        for offer, _ in self.waiting.offers:
            offer.members_final(entries)

    def roll_back(self, is_held: Callable[[Any], bool], is_lasting: Callable[[Entry], bool]) -> None:
        """Undoes a failed first call, but for the lasting entries: those that will not be asked for again."""
        variables = (entry for entry in self.members.copy().values() if isinstance(entry, VariableEntry))
        self.left_over += [e for e in variables if not (e.is_kept or is_lasting(e)) and is_held(e.value)]
        self.built, self._has_failed = False, True
        self.retired = []
        self.skippable.clear()
        self.scope_numbers.clear()
        self.discard(lambda entry: not is_lasting(entry))

    def discard(self, is_unwanted: Callable[[Entry], bool]) -> None:
        """Forgets entries, as if they had not been made."""
        tables: list[dict[Any, Any]] = [self.by_name, self.by_place, self.members, self.children]
        entries = {entry for table in tables for entry in list(table.values())}
        dropped = set(filter(is_unwanted, entries))
        for entry in dropped:
            if isinstance(entry, InnerEntry) and entry.value.is_inner and entry.value.has_scope:
                entry.value.roll_back(lambda _: False, lambda other: other.keeper is not None)
                entry.value.names.release(entry.value.scope.name)
            for offer, _ in self.waiting.offers if self.members.get(entry.path) is entry else ():
                offer.member_dropped(entry)
        for table in tables:
            for key, entry in table.copy().items():
                if entry in dropped:
                    table.pop(key, None)
        self.published.keep_only([entry.value for entry in entries - dropped if isinstance(entry, VariableEntry)])
        self.objects = [entry for entry in self.objects if entry not in dropped]
        self.paths.keep_only([*self.members, *self.retired])


def _forget_child(parent: weakref.ref[Store], key: int, _: object) -> None:
    if (store := parent()) and (entry := store.children.pop(key, None)):
        store.members.pop(entry.path, None)
        store.paths.release(entry.path)
