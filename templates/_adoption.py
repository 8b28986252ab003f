"""Lists the variables that a cell had before it was wrapped, under the paths a first call would give."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from . import _keras
from ._owners import is_template
from ._places import location
from ._store import Entry, Store


def adopt(store: Store, module: Any, folder: str = "") -> None:
    weights: Sequence[tuple[tf.Variable, str, _keras.Weight | None]]
    if _keras.kind_of(type(module)):
        weights, parts = _keras.own_weights(module), _keras.sublayers(module)
    elif isinstance(module, tf.Module) and not is_template(module):
        members = tf.nest.flatten([value for name, value in vars(module).items() if not name.startswith("_self_")])
        weights = [(member, member.name, None) for member in members if isinstance(member, tf.Variable)]
        parts = [member for member in members if isinstance(member, tf.Module)]
    else:
        return
    with store.lock:
        if id(module) not in store.folders:
            store.folders[id(module)] = store.paths.take_numbered(folder + _keras.label(module, None)[0]) + "/"
        folder = store.folders[id(module)]
        listed = {id(entry.value) for entry in store.members.values()}
        for variable, name, weight in weights:
            if id(variable) not in listed:
                path = store.paths.take_numbered(folder + name.rpartition("/")[2].removesuffix(":0"))
                where = location(sys._getframe(1))
                store.add(Entry(variable, where, path, is_kept=True, keeper=lambda: module, weight=weight))
    for part in parts:
        adopt(store, part, folder)
