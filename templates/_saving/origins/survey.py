"""Reads from a template's records, and from the source, what each of its automatic names stands for."""

from __future__ import annotations

import ast
import collections
import functools
import linecache
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from ..._compat.keras import keras_layers
from ..._compat.libraries import is_library
from ..._engine.place.constructions import WeightKeys
from ..._frames.sites import SiteText
from ..._frames.source import Source, parse
from ..._frames.syntax import bindings_in, function_around, last_name, ways_to_pass_on
from ..._numbering import base_of, numbered, split_number, with_folders, without_numbers
from ..._state.entries import Entry, Key, ObjectEntry, VariableEntry
from ..._state.store import ChildEntry, HasStore, Store
from .addresses import Addresses
from .statements import Step, digest, read_step, steps_in

_STATEMENT = re.compile(r"\S+ #\d+")


class Origin(NamedTuple):
    """What one automatically named variable stands for."""

    automatic: int  # A bit for each part of the path that is automatic. The lowest is for the last part.
    steps: tuple[Step, ...]  # Outermost first.
    turns: tuple[int | str, ...]  # The turn of each loop: an integer, or a digest.
    address: str  # How the function reaches the captured object that keeps it.
    age: int  # Where that object comes in the order of construction, from 1, if nothing better tells.


class Spot(NamedTuple):
    """A call in the source."""

    source: Source
    node: ast.AST

    @property
    def body(self) -> ast.AST:
        """The function that it is in, or else its statement in the module."""
        outer = list(self.source.ancestors(self.node))
        return next((node for node in outer if isinstance(node, ast.FunctionDef)), outer[-2])

    @property
    def is_unpacked(self) -> bool:
        """Whether its statement assigns to several names."""
        targets = (target for node in self.source.ancestors(self.node) for target in getattr(node, "targets", ()))
        return any(isinstance(target, (ast.Tuple, ast.List)) for target in targets)


class Found(NamedTuple):
    """What is known of a variable in this process."""

    automatic: int = 0
    where: str = ""
    spots: tuple[Spot, ...] = ()
    turns: tuple[int | str, ...] = ()
    owners: tuple[int, ...] = ()  # The ids of the captured objects that ask for it, outermost first.
    keeper: Any = None

    def then(self, inner: Found) -> Found:
        return Found(
            self.automatic | inner.automatic,
            self.where or inner.where,
            self.spots + inner.spots,
            self.turns + inner.turns,
            self.owners + inner.owners,
            self.keeper if inner.keeper is None else inner.keeper,
        )


def series_of(path: str, automatic: int) -> str:
    """The path without its automatic numbers. Only variables of one series can be taken for each other."""
    parts = enumerate(reversed(path.split("/")))
    return "/".join([without_numbers(part) if automatic >> index & 1 else part for index, part in parts][::-1])


class Survey:
    """The automatically named variables of a template and its children, by path."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._steps: dict[Spot, Step] = {}
        self._calls: dict[Source, dict[str, ast.AST]] = {}
        self.found: dict[str, Found] = {}
        self._survey(store, "", Found(), {id(store)})
        self.addresses = Addresses(store if any(found.owners for found in self.found.values()) else None)
        ages = self._ages()
        self.origins = {
            path: Origin(
                found.automatic,
                tuple(map(self._step, found.spots)),
                found.turns,
                self.addresses.of(found.owners),
                ages.get(path, 0),
            )
            for path, found in self.found.items()
        }

    def _survey(self, store: Store, prefix: str, outer: Found, visited: set[int]) -> None:
        members, keys = store.members.copy(), _keys_by_value(store, self._picks_its_layer)
        folders = {folder for path in members for folder in with_folders(path)}
        bases = {folder: _base(store, folder) for folder in folders}
        sizes = collections.Counter(bases.values())
        scopes: dict[str, Key] = {}
        for key, number in store.scope_numbers.copy().items():
            name = key.place.folder.removeprefix(store.scope.prefix)
            scopes.setdefault(numbered(name, number), key)

        for path, entry in members.items():
            value = _value_of(entry)
            if isinstance(entry, ObjectEntry) or value is None or id(value) in visited:
                continue
            visited.add(id(value))
            found, bits, has_own_part = outer, 0, False
            for folder in with_folders(path) if path else ():
                base, holder, bits = bases[folder], members.get(folder), bits << 1
                if folder in scopes and folder != path:
                    found, bits = found.then(self._at(scopes[folder], entry.where)), bits | 1
                elif base and isinstance(holder, ObjectEntry):
                    key_of_once = keys.get(id(holder.value))
                    is_unnamed = _plain(base) in (type(holder.value).__name__.replace("_", "").lower(), "model")
                    if key_of_once and key_of_once.passes != "once" and (is_unnamed or sizes[base] > 1):
                        found, bits = found.then(self._at(key_of_once, holder.where)), bits | 1
                elif base and (sizes[base] > 1 or self._is_default(base, entry, folder == path)):
                    has_own_part, bits = True, bits | 1
            if has_own_part:
                found = found.then(self._own(entry, keys.get(id(value))))
            found = found._replace(automatic=outer.automatic << len(with_folders(path) if path else ()) | bits)
            if isinstance(entry, ChildEntry):
                self._survey(value, entry.folder_under(prefix), found, visited)
            elif found.automatic:
                self.found.setdefault(prefix + path, found)

    def _is_default(self, base: str, entry: Entry, is_last: bool) -> bool:
        """Whether nobody chose a name. A layer that has none is named after its class."""
        if is_last:
            return isinstance(entry, VariableEntry) and base.rpartition("/")[2] == "Variable"
        return _plain(base) in self._layer_classes

    @functools.cached_property
    def _layer_classes(self) -> set[str]:
        classes = [tf.Module, tf.keras.layers.Layer]
        seen = set(classes)
        for cls in classes:
            classes += (new := [other for other in type.__subclasses__(cls) if other not in seen])
            seen.update(new)
        return {cls.__name__.replace("_", "").lower() for cls in classes}

    def _own(self, entry: Entry, key: Key | None) -> Found:
        found = self._at(key, entry.where) if key else Found(where=entry.where, spots=self._on_line(entry.where))
        if isinstance(entry, ChildEntry) and not key and (template := entry.template()) is not None:
            return found._replace(owners=(id(template),))
        if entry.keeper and (keeper := entry.keeper()) is not None:
            return found._replace(owners=(*found.owners, id(keeper)), keeper=keeper)
        return found

    def _at(self, key: Key, where: str) -> Found:
        place = key.place
        if key.passes == "once":
            return Found(where=where, turns=(digest(place.name),))
        calls = list(zip(place.sites[-2::-2], place.sites[::-2], strict=True))
        turns: list[int | str] = []
        for turn in reversed(place.turns):
            if isinstance(turn, str) and _STATEMENT.fullmatch(turn):  # A `for` that runs a generator.
                calls.append(("", turn))
            else:
                turns.append(turn if isinstance(turn, int) else digest(ascii(turn)))
        spots = (self._spot(module, name) for module, name in calls)
        return Found(0, where, tuple(filter(None, spots)), tuple(turns), key.keepers)

    def _picks_its_layer(self, key: Key) -> bool:
        """As in `heads[task](x)`, or `head(x)` after `head = a if flag else b`."""
        callees = ((source, node.func) for source, node in self._at(key, "").spots if isinstance(node, ast.Call))
        return any(_is_picked(source, callee) for source, callee in callees)

    def _spot(self, module: str, name: str) -> Spot | None:
        """None for a call in a library, whose text is not the model's, and for one without source."""
        if is_library(module):
            return None
        if isinstance(name, SiteText):
            source, node = name.site.source, name.site.node
            is_wrapper = isinstance(node, ast.Call) and len(ways_to_pass_on(source, node)) > 1  # It may go another way.
            return Spot(source, node) if node and not is_wrapper else None
        # The call has not run in this process, as in a template from a pickle.
        source = parse("".join(linecache.getlines(getattr(sys.modules.get(module), "__file__", None) or "")))
        if source not in self._calls:
            self._calls[source] = {source.describe(n): n for n in source.parents if isinstance(n, ast.Call)}
        return Spot(source, node) if (node := self._calls[source].get(name)) else None

    def _on_line(self, where: str) -> tuple[Spot, ...]:
        """For what is recorded with a line but no place: a captured template, or a part of a `once` object."""
        if not isinstance(where, SiteText) or (site := where.site).node is None:
            return ()
        nodes = site.source.on_line[vars(site.node)["lineno"]]
        return tuple(Spot(site.source, node) for node in nodes if isinstance(node, ast.Call))

    def _step(self, spot: Spot) -> Step:
        if spot not in self._steps:
            self._steps[spot] = steps_in(spot.source, spot.body).get(spot.node) or read_step(spot.source, spot.node)
        return self._steps[spot]

    def _ages(self) -> dict[str, int]:
        """Keras counts the layers of a class as they are constructed. Only the order is the same in each process."""
        counts: dict[str, dict[str, int]] = collections.defaultdict(dict)
        for path, found in self.found.items():
            has_key = any(isinstance(turn, str) for turn in found.turns)
            if keras_layers.kind_of(type(found.keeper)) == "layer" and not has_key:
                counts[series_of(path, found.automatic)][path] = split_number(found.keeper.name)[1]
        ages = {}
        for series in counts.values():
            order = {count: age for age, count in enumerate(sorted(set(series.values())), 1)}
            ages.update({path: order[count] for path, count in series.items() if len(order) > 1})
        return ages


@functools.lru_cache(maxsize=1024)
def _is_picked(source: Source, callee: ast.AST) -> bool:
    function = function_around(source, callee)
    values = bindings_in(function).get(callee.id, []) if function and isinstance(callee, ast.Name) else [callee]
    is_got = (isinstance(value, ast.Call) and last_name(value.func) == "get" for value in values)
    return len(values) > 1 or any(is_got) or any(isinstance(value, (ast.Subscript, ast.IfExp)) for value in values)


def _base(store: Store, folder: str) -> str | None:
    """The name that a folder or variable was numbered from. None if it cannot have a number."""
    return next((base for base in (folder, base_of(folder)) if base in store.paths.numbered), None)


def _plain(base: str) -> str:
    return base.rpartition("/")[2].replace("_", "").lower()


def _value_of(entry: Any) -> Any:
    return entry.store() if isinstance(entry, ChildEntry) else entry.value


def _keys_by_value(store: Store, picks_its_layer: Callable[[Key], bool]) -> dict[int, Key]:
    """By the id of a variable, of a `once` object, or of a child's store."""
    keys: dict[int, Key] = {}
    by_place = store.by_place.copy()
    constructed = {key: made for key in by_place if (made := store.part(WeightKeys).construction_of(key))}
    # A line that calls the layers of a list says nothing of which is which. The lines that construct them do.
    lines = collections.defaultdict(set)
    for key, made in constructed.items():
        lines[key.place.sites, key.place.labels].add(made.place.sites)
    for key, entry in by_place.items():
        value = _value_of(entry)
        if key in constructed and (len(lines[key.place.sites, key.place.labels]) > 1 or picks_its_layer(key)):
            key = constructed[key]
        keys.setdefault(id(value._store if issubclass(type(value), HasStore) else value), key)
    return keys
