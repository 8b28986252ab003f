"""Lists the variables that a cell had before it was wrapped, under the paths a first call would give."""

import sys
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from .._compat import keras_layers, keras_state
from .._stack.frames import location
from .._state.entries import VariableEntry
from .._state.store import HasStore, Store


def adopt(store: Store, module: Any, folder: str = "") -> None:
    weights: Sequence[tuple[tf.Variable, str, keras_layers.Weight | None]]
    if keras_layers.kind_of(type(module)):
        weights, parts = keras_layers.own_weights(module), keras_layers.sublayers(module)
    elif isinstance(module, tf.Module) and not isinstance(module, HasStore):
        members = keras_layers.module_attributes(module)
        weights = [(member, member.name, None) for member in members if isinstance(member, tf.Variable)]
        parts = [member for member in members if isinstance(member, tf.Module)]
    else:
        return
    with store.lock:
        folder = store.paths.choose_folder(module, folder + keras_state.label(module)[0])
        listed = {id(entry.value) for _, entry in store.variables()}
        for variable, name, weight in weights:
            if id(variable) not in listed:
                path = store.paths.take_numbered(folder + name.rpartition("/")[2].removesuffix(":0"))
                entry = VariableEntry(value=variable, where=location(sys._getframe(1)), path=path, weight=weight)
                entry.set_kept(True, module)
                store.add(entry)
    for part in parts:
        adopt(store, part, folder)
