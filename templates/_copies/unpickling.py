"""Fills a store from the data of a pickle or a deep copy. docs/contributing/formats.md has the formats."""

import sys
from typing import Any

from .._compat.keras import keras_layers
from .._engine.first_values.temporaries import Suspect
from .._engine.first_values.writes import Writes
from .._engine.ownership import adoption
from .._engine.place.constructions import WeightKeys
from .._engine.tf1.scopes import open_scope
from .._keras import freezing
from .._older_files import lost_regularizer, store_of_format_1
from .._state.entries import Entry, Key, ObjectEntry, Place, VariableEntry
from .._state.store import HasStore, InnerEntry, Store
from .moved_keys import MovedKeys, SavedLines

_SCRIPT = ("__main__", "__mp_main__")  # A spawned worker runs the script under the second name.


def fill(store: Store, state: dict[str, Any], version: int, is_same_code: bool) -> None:
    """`is_same_code` says that the functions came along, and were not looked up by name."""
    store.allow_new, store.custom_getter = state["allow_new"], state["custom_getter"]
    if scope := dict(state["scope"] or {}):
        open_scope(store, scope.pop("name"))
        store.scope.change_settings(scope)
    inner = [Store(child["name"]) for child in state["inner"]]
    for child, child_state in zip(inner, state["inner"], strict=True):
        child.is_inner = True
        fill(child, child_state, version, is_same_code)
    entries = [_entry_from(saved, store, inner) for saved in state["entries"]]
    for name, number in state["by_name"].items():
        variable = store.record(name, entries[number]).value
        store.published.add_name(variable, store.names.variables, name, variable)
    state = store_of_format_1(state) if version == 1 else state
    script = None if is_same_code else sys.modules["__main__"].__name__
    for saved in state["by_place"]:
        entry, keepers = entries[saved["entry"]], tuple(saved["keepers"])
        store.record(key := Key(_place_from(saved["place"], script), saved["count"], tuple(map(id, keepers))), entry)
        if made_at := saved.get("constructed"):
            store.part(WeightKeys).copied[key] = Key(_place_from(made_at["place"], script), made_at["count"])
        if keepers:
            entry.set_kept(True, pinned=keepers)
    for saved in state["skippable"]:
        store.skippable[_place_from(saved["place"], script)] = saved["count"]
    for saved in state["scope_numbers"]:
        store.scope_numbers.update({Key(_place_from(saved["place"], script), saved["count"]): saved["number"]})
    store.paths.numbered.update(state["numbered"])
    store.part(SavedLines).update(state.get("lines", {}))
    store.attach(MovedKeys(store, is_same_code))
    store.retired += map(store.paths.take, state.get("retired", []))
    for entry in store.objects:
        adoption.follow(store, entry, [], set())
    if state.get("is_frozen"):
        freezing.set_own_flag(store, trainable=False)
    if state["built"]:
        store.commit()


def _place_from(data: dict[str, Any], script: str | None) -> Place:
    calls = [(script if script and module in _SCRIPT else module, text) for module, text in data["calls"]]
    sites = tuple(part for call in calls for part in call)
    return Place(sites, data["folder"], data["name"], tuple(data["layers"]), data["from_outside"], tuple(data["turns"]))


def _entry_from(saved: dict[str, Any], store: Store, inner: list[Store]) -> Entry:
    value, weight, keeper, path = saved["value"], None, saved["keeper"], saved["path"]
    common = {"where": "a line before the template was copied", "path": path, "is_kept": saved["is_kept"]}
    if saved["in_keras"]:
        layer, index = saved["in_keras"]
        value = keras_layers.variables_of(layer)[index]
        weight = keras_layers.weight_in(layer, value)
    entry: Entry
    if saved["is_object"]:
        entry = ObjectEntry(value=value, **common)
        store.paths.give_folder(value, path + "/")
    elif saved["inner"] is not None and not saved["is_member"]:
        entry = InnerEntry(value=inner[saved["inner"]], **common)
    elif saved["inner"] is not None or isinstance(value, HasStore):
        child = value._store if value else inner[saved["inner"]]
        return store.add_child(child, value, store.paths.take(path), common["where"], saved.get("is_unseen", False))
    else:
        regularizer = lost_regularizer if saved["regularizer"] is ... else saved["regularizer"]
        own = {"is_local": saved["is_local"], "part_of": saved["part_of"], "regularizer": regularizer}
        own["block_rank"] = saved.get("block_rank")
        entry = VariableEntry(value=value, weight=weight, came_with=saved.get("came_with"), **own, **common)
        if saved.get("suspect"):
            entry.checks += (Suspect.from_data(saved["suspect"]),)
        if saved["is_guarded"] or entry.checks:
            entry.checks += (Writes(entry, saved["is_guarded"]),)
    if keeper is not None:
        entry.set_kept(True, keeper, pinned=(keeper,))
        if not saved["in_keras"]:
            store.paths.give_folder(keeper, path.rpartition("/")[0] + "/")
    if saved["is_member"]:
        store.paths.take(path)
        store.add(entry)
    return entry
