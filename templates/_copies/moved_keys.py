"""Gives a pickle's variables to the requests that mean them but have other keys, and refuses the rest."""

import itertools
import traceback
from collections.abc import Hashable, Iterable
from types import FrameType
from typing import Any

import tensorflow as tf

from .. import _older_files
from .._compat.bytecode import local
from .._compat.keras import keras_layers
from .._compat.libraries import is_library
from .._engine.call import Call, Plugin
from .._frames.heap_walk import Reach
from .._frames.owners import kind_of
from .._frames.sites import SiteText
from .._older_files import UNPLACED
from .._saving.origins import origin_check
from .._state.entries import Entry, Key, Place, VariableEntry
from .._state.store import Store

_NEW_CODE = "Make a template of the new code, and give it the values with new.load(old.named_variables)."


class SavedLines(dict[str, int]):
    """For a copy: the line of each site, by its name."""


def lines_of(keys: Iterable[Key]) -> dict[str, int]:
    return {name: name.site.line for key in keys for name in key.place.sites if isinstance(name, SiteText)}


class MovedKeys(Plugin):
    """Answers the requests that a copied store does not know."""

    def __init__(self, store: Store, is_same_code: bool) -> None:
        self._is_same_code = is_same_code
        # Format 1 has only counts. Its entries go to the turns in the order in which those first come.
        rows = [(key, entry) for key, entry in store.by_place.items() if isinstance(key.passes, int)]
        self._saved = dict(sorted(rows, key=lambda row: int(str(row[0].passes))))
        self._given: dict[int, Any] = {}  # The variables that modules have asked for again, by id.
        self._kept = [entry for entry in store.members.values() if isinstance(entry, VariableEntry) and entry.is_kept]
        # The objects that must still hold these variables when a call ends. A check that fails stays.
        self._holdings: list[tuple[Any, list[Any]]] = [
            (keeper, [entry.value])
            for entry in self._kept
            if entry.keeper and not keras_layers.kind_of(type(keeper := entry.keeper()))
        ]

    def start(self, call: Call) -> None:
        saved = call.store.part(origin_check.Unchecked)
        origin_check.check(call.store, saved, "<the unpickled template, into a template of the new code>")
        saved.clear()

    def unrecorded(self, call: Call, key: Key, path: str, frame: FrameType) -> Entry | None:
        """Finds the entry by all but its turns, by the module that holds it, or by the user's own calls."""
        waiting = [(old, entry) for old, entry in self._saved.items() if self._is_waiting(call, old, entry)]
        for old, _ in waiting:
            if _older_files.is_unplaced(old.place, key.place) and old.keepers == key.keepers:
                return self._move(call, old)
        if key.keepers and (held := self._held_by_module(call, key, frame)):
            return held
        if self._is_same_code:
            return None
        alike = [(old, entry) for old, entry in waiting if not entry.is_kept and _what(old.place) == _what(key.place)]
        keys = [old for old, _ in alike]
        if old_key := self._with_other_library_text(call, key, keys) or _with_other_source(call, key, keys):
            return self._move(call, old_key)
        for old, entry in alike:
            is_another_turn = old.place.sites == key.place.sites
            if isinstance(entry, VariableEntry) and not is_another_turn and not module_being_built(key, frame):
                raise call.refuse(
                    f"the pickle has {entry.path!r}, but the code that made it has changed: the call at "
                    f"{call.where(frame)} is another. {_NEW_CODE}"
                )
        return None

    def _is_waiting(self, call: Call, key: Key, entry: Entry) -> bool:
        return call.store.by_place.get(key) is entry and getattr(entry, "asked", None) is None

    def _move(self, call: Call, old: Key) -> Entry:
        call.store.forget(old)
        return self._saved[old]

    def _with_other_library_text(self, call: Call, key: Key, alike: list[Key]) -> Key | None:
        """The key that differs only in the calls inside installed packages, if there is no doubt."""
        function = getattr(call.roots[0], "func", call.roots[0])
        package = str(getattr(function, "__module__", "")).partition(".")[0]
        own = _users_sites(key.place, package)
        if own == key.place.sites:
            return None
        found = [old for old in alike if _users_sites(old.place, package) == own and old.place.sites != key.place.sites]
        found = [
            old
            for old in found
            if old.place.turns == UNPLACED or (old.place.turns, old.passes) == (key.place.turns, key.passes)
        ]
        return found[0] if len({old.place.sites for old in found}) == 1 else None

    def _held_by_module(self, call: Call, key: Key, frame: FrameType) -> Entry | None:
        """A Sonnet module forgets in a new process that it has built. It gets back the variables that it still has."""
        module = module_being_built(key, frame)
        if module is None or keras_layers.kind_of(type(module)):
            return None
        known = {id(each.value): (old, each) for old, each in self._saved.items() if isinstance(each, VariableEntry)}
        name, site = key.place.name or "Variable", key.place.sites[:2]
        held = [variable for variable in _own_variables(module) if _name_of(variable) == name]
        is_clear = len(held) == 1 and key.place.name is not None
        for variable in held:
            old, entry = known.get(id(variable), (None, None))
            if id(variable) in self._given or getattr(entry, "asked", None) is not None:
                continue
            if is_clear or is_library(site[0] if site else "") or (old and old.place.sites[:2] == site):
                self._given[id(variable)] = variable
                if old:
                    return self._move(call, old)
                listed = (each for each in self._kept if each.value is variable)
                return next(listed, None) or VariableEntry(value=variable, where=call.where(frame), is_kept=True)
        self._holdings.append((module, _own_variables(module)))
        return None

    def succeeded(self, call: Call) -> None:
        """Refuses if a module has replaced a variable of the pickle by a new one."""
        for module, variables in self._holdings:
            holdings = Reach([module])
            if lost := [variable for variable in variables if variable not in holdings]:
                raise call.refuse(
                    f"the pickle has {lost[0].name!r}, but its {type(module).__name__} has made a new variable in its "
                    f"place: its code has changed, or it was called before the template. {_NEW_CODE}"
                )
        self._holdings = []


def _with_other_source(call: Call, key: Key, alike: list[Key]) -> Key | None:
    """The key that has the same lines, if only one side had the source. Sites have other names without it."""
    lines = {**call.store.part(SavedLines), **lines_of([key])}

    def way(place: Place) -> list[Hashable]:
        calls = zip(place.sites[::2], map(lines.get, place.sites[1::2]), strict=True)
        # Without source, the call of a comprehension is a site too.
        return [pair for pair, _ in itertools.groupby(calls)]

    found = [old for old in alike if way(old.place) == way(key.place) and old.passes == key.passes]
    found = [old for old in found if old.place.turns == key.place.turns and _lacks_source(old) != _lacks_source(key)]
    # Several calls on one line run in the same order, unless a test chooses among them.
    is_guarded = any(name.site.guards for name in key.place.sites if isinstance(name, SiteText))
    return found[0] if found and not (is_guarded and found[1:]) else None


def _lacks_source(key: Key) -> bool:
    return any("@" in name.partition(": ")[0] for name in key.place.sites[1::2])


def module_being_built(key: Key, frame: FrameType) -> Any:
    """The outside module that is running its one-time setup, if one is."""
    module, is_setup = None, False
    for outer, _ in traceback.walk_stack(frame) if key.keepers else ():
        if id(local(outer, "self")) == key.keepers[-1]:
            module = outer.f_locals["self"]
            is_setup |= keras_layers.is_building(module, outer.f_code.co_name)
        if outer.f_globals.get("__name__") == "sonnet.src.once":
            is_setup |= module is not None and any(value is module for value in outer.f_locals.values())
    return module if is_setup else None


def _what(place: Place) -> Hashable:
    return place.folder, place.name, place.labels


def _users_sites(place: Place, own_package: str) -> tuple[str, ...]:
    calls = zip(place.sites[::2], place.sites[1::2], strict=True)
    own = (call for call in calls if call[0].partition(".")[0] == own_package or not is_library(call[0]))
    return tuple(part for call in own for part in call)


def _own_variables(module: Any) -> list[tf.Variable]:
    """Those that it holds itself, and not through another module."""
    reach = Reach([module], within=lambda _, item: not (callable(item) or kind_of(item)))
    return reach.instances_of(tf.Variable)


def _name_of(variable: tf.Variable) -> str:
    return str(variable.name).rpartition("/")[2].partition(":")[0]
