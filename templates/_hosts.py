"""Makes a Keras layer that calls a template train, list, regularize and save its variables."""

from __future__ import annotations

import dataclasses
import functools
import urllib.parse
from typing import Any

import numpy as np
import tensorflow as tf

from . import _keras
from ._errors import refusal
from ._loading import load
from ._store import Entry, Store


@dataclasses.dataclass
class _Link:
    """What a holder has of a template. Keras does not look into an object of this class."""

    store: Store
    taken: set[Entry] = dataclasses.field(default_factory=set)
    additions_seen: int = -1


class _Holder:
    """What tells a holder from other layers. Threads that race may each get a class from `_holder_class`."""

    link: _Link


def join(host: Any, template: Any, losses: tuple[Any, ...]) -> None:
    """Called after each call of `template` that the layer `host` makes."""
    store: Store = template._store
    with store.lock:
        holders = [layer for layer in _keras.sublayers(host) if isinstance(layer, _Holder)]
        holder = next((layer for layer in holders if layer.link.store is store), None)
        if holder is None or holder.link.additions_seen != Store.additions:
            with _keras.outside_shape_inference(), tf.init_scope():
                if holder is None:
                    name = f"{_keras.valid_name(store.name)}_variables_{len(holders)}".removesuffix("_0")
                    holder = _holder_class(_keras.package_of(host))(_Link(store), name)
                    _keras.add_sublayer(host, holder, template)
                _take_new_variables(holder, host)
    for loss in losses:
        host.add_loss(loss)


def _take_new_variables(holder: Any, host: Any) -> None:
    link: _Link = holder.link
    link.additions_seen, link.store.has_keras_host = Store.additions, True
    new = {path: entry for path, entry in link.store.named().items() if entry not in link.taken}
    hosts_own = set(map(id, _keras.variables_of(host, without=_Holder))) if new else set()
    for path, entry in new.items():
        link.taken.add(entry)
        if id(entry.value) in hosts_own:
            entry.is_saved_by_keras = True
        else:
            entry.weight = _keras.add_weight(holder, entry.value, path, entry.settings, entry.weight)
    if not host.trainable:
        holder.trainable = False


def save_variables(store: Store, file: Any) -> None:
    if not store.built and store.waiting():
        raise refusal(store.name, "loaded values are waiting for its first call. Call the model once before saving it.")
    for path, entry in store.named().items():
        if not entry.is_saved_by_keras:
            # HDF5 reads a slash as a group.
            file[urllib.parse.quote(path, safe="")] = entry.value.numpy()


def load_variables(store: Store, file: Any) -> None:
    saved = {urllib.parse.unquote(key): np.asarray(file[key]) for key in list(file.keys())}
    if saved and not store.has_keras_host:
        _keras.finish_building_loaded_model()
    if saved or store.built:
        # What the model's own layers keep is in their part of the file.
        load(store, saved, "", strict=True, is_optional=lambda entry: entry.keeper is not None)


@functools.cache
def _holder_class(keras: Any) -> Any:
    class TemplateVariables(keras.layers.Layer, _Holder):
        """A sublayer that has a template's variables as its weights, and is never called."""

        def __init__(self, link: _Link, name: str) -> None:
            super().__init__(name=name)
            self.link = link
            self.built = True

        # The template saves them, and can then load them before it is built.
        def save_own_variables(self, file: Any) -> None:
            pass

        def load_own_variables(self, file: Any) -> None:
            pass

    return TemplateVariables
