"""Lists the variables that an object got outside the template's calls, under the paths that a call would give.

A cell may be built before it is wrapped. A `once` model may be built already, and later be quantized or given LoRA.
"""

import sys
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ... import _older_files
from ..._compat.keras import keras_hosts, keras_layers, keras_state
from ..._compat.tf.tf_variables import whole_of
from ..._frames.heap_walk import Reach
from ..._frames.owners import has_folder
from ..._frames.stack import location
from ..._state.entries import ObjectEntry, VariableEntry
from ..._state.store import HasStore, Store
from ..place.requests import Label, without_counted_names

_Weights = Sequence[tuple[tf.Variable, str, keras_layers.Weight | None]]


def contents_of(module: Any) -> tuple[_Weights, list[Any]]:
    """A layer's or module's own variables, and the layers or modules in it."""
    if keras_layers.kind_of(type(module)) == "layer":
        # Compiling a model gives it metrics, and a template that it calls has its own list.
        is_model = hasattr(module, "compile")
        parts = [part for part in keras_layers.sublayers(module) if not isinstance(part, keras_hosts.LiveWeights)]
        weights = [
            (whole, name, weight) if (whole := whole_of(variable)) is variable else (whole, whole.name, None)
            for variable, name, weight in keras_layers.own_weights(module)
        ]
        return weights, [part for part in parts if not (is_model and keras_layers.is_metric(part))]
    if isinstance(module, tf.Module) and not isinstance(module, HasStore):
        members = keras_layers.module_attributes(module)
        variables = [(member, member.name, None) for member in members if isinstance(member, tf.Variable)]
        return variables, [part for part in members if isinstance(part, tf.Module)]
    return (), []


def _modules_in(modules: Sequence[Any]) -> dict[int, _Weights]:
    """The own variables of these modules and of all in them, by the module's id."""
    found = {}
    for module in (pending := list(modules)):
        if id(module) not in found:
            found[id(module)], parts = contents_of(module)
            pending += parts
    return found


def _variable_ids(modules: Sequence[Any]) -> list[int]:
    return [id(variable) for weights in _modules_in(modules).values() for variable, _, _ in weights]


def adopt(store: Store, module: Any, folder: str = "", once: ObjectEntry | None = None) -> None:
    """Lists what the template lacks of a module's variables. It is a cell, or else a part of that `once` object."""
    with store.lock:
        paths = {id(entry.value): path for path, entry in store.variables()}
        if not ((once or store.built) and paths.keys() >= set(_variable_ids([module]))):
            _adopt(store, module, folder, once, paths)


def _adopt(
    store: Store, module: Any, folder: str, once: ObjectEntry | None, paths: dict[int, str], outer: Sequence[Label] = ()
) -> None:
    weights, parts = contents_of(module)
    if id(module) in paths or not has_folder(module) or isinstance(module, HasStore):
        return
    paths[id(module)] = ""
    # A copy has the paths of its variables, and not the folders of its layers.
    known = next((paths[id(variable)] for variable, _, _ in weights if paths.get(id(variable)) in store.members), None)
    if known and not store.paths.folder_of(module):
        store.paths.give_folder(module, known[: known.rfind("/") + 1])
    outer = [*outer, Label(module, without_counted_names(keras_state.label(module)[0], outer), True)]
    folder = store.paths.choose_folder(module, folder + outer[-1].text)
    for variable, name, weight in weights:
        if id(variable) not in paths:
            name = without_counted_names(name.rpartition("/")[2].removesuffix(":0"), outer)
            path = paths[id(variable)] = store.paths.take_numbered(folder + name)
            where = f"a line outside the call at {once.where}" if once else location(sys._getframe(1))
            came_with = f"{once.path}/" if once and not once.layers else None
            entry = VariableEntry(value=variable, where=where, path=path, weight=weight, came_with=came_with)
            entry.set_kept(True, None if once else module)
            _older_files.use_saved_path(store, entry)
            store.add(entry)
    # The call that builds a layer gives it its number, and older checkpoints have those from 0 on.
    empty = {id(part): part for part in parts if once and not _variable_ids([part])}
    unbuilt = [part for part in empty.values() if keras_layers.is_unbuilt(part) and not store.paths.folder_of(part)]
    left_free = [store.paths.take_numbered(folder + keras_state.label(part)[0]) for part in unbuilt]
    for part in parts:
        if id(part) not in empty:
            _adopt(store, part, folder, once, paths, outer)
    for path in left_free:
        store.paths.release(path)


def _layers_of(value: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(value) if keras_layers.is_layer(leaf)]


def without_replaced(
    store: Store, value: Any, made: list[tuple[VariableEntry, Any]]
) -> list[tuple[VariableEntry, Any]]:
    """A factory's variables, but for those that its layers have replaced already, as quantizing does."""
    inside, held = _modules_in(_layers_of(value)), set(_variable_ids(_layers_of(value)))
    owned = [entry for entry, asker in made if entry.weight and asker.owners and id(asker.owners[-1]) in inside]
    replaced = [entry for entry in owned if id(entry.value) not in held and entry.value not in Reach([value])]
    for old in replaced:
        new = next((entry for entry in owned if entry.path == f"{old.path}_1"), None)
        if new:
            store.paths.release(new.path)
            new.path, new.former_path = old.path, new.path
            _older_files.use_saved_path(store, new)
        else:
            store.retired.append(old.path)
    return [pair for pair in made if pair[0] not in replaced]


def follow(store: Store, once: ObjectEntry, older: list[Any], made: set[int]) -> None:
    """Lists the variables that a new `once` object came with, and looks out for those that its layers get later."""
    layers = _layers_of(once.value)
    for module in (*layers, *older):
        if not made.issuperset(_variable_ids([module])):
            adopt(store, module, f"{once.path}/", once)
    if layers:
        once.layers, once.variable_ids = layers, _variable_ids(layers)
        store.refresh = catch_up_on


def catch_up_on(store: Store, objects: Sequence[ObjectEntry]) -> None:
    """Lists the variables of these `once` objects' layers as they now are."""
    changed = [once for once in objects if once.layers and _variable_ids(once.layers) != once.variable_ids]
    if not changed:
        return
    with store.lock:
        listed = _listed(store)
        for once in changed:
            before, now = set(once.variable_ids), _variable_ids(once.layers)
            once.variable_ids = now
            replaced = [listed[key] for key in before.difference(now) if key in listed and listed[key].is_kept]
            if replaced or not all(key in before or key in listed for key in now):
                store.revise(replaced)
                for layer in once.layers:
                    adopt(store, layer, f"{once.path}/", once)
                listed = _listed(store)


def _listed(store: Store) -> dict[int, VariableEntry]:
    return {id(entry.value): entry for entry in store.members.copy().values() if isinstance(entry, VariableEntry)}
