"""Makes a Keras layer that calls a template train, list, regularize and save its variables."""

from __future__ import annotations

import functools
import urllib.parse
from typing import Any

import numpy as np
import tensorflow as tf

from . import _keras
from ._errors import refusal
from ._loading import load
from ._store import Entry, Store


def join(host: Any, template: Any, losses: tuple[Any, ...]) -> None:
    """Called after each call of `template` that the layer `host` makes."""
    store: Store = template._store
    with store.lock:
        holder_class = _holder_class(_keras.package_of(host))
        holders = {vars(layer)["__store__"]: layer for layer in _keras.sublayers(host) if type(layer) is holder_class}
        if store not in holders:
            with _keras.outside_shape_inference(), tf.init_scope():
                holders[store] = holder_class(
                    store, f"{_keras.valid_name(store.name)}_variables_{len(holders)}".removesuffix("_0")
                )
            _keras.add_sublayer(host, holders[store], template)
        holders[store].take_new_variables(host)
    for loss in losses:
        host.add_loss(loss)


def save_variables(store: Store, file: Any) -> None:
    if not store.built and store.waiting():
        raise refusal(store.name, "loaded values are waiting for its first call. Call the model once before saving it.")
    for path, entry in store.named().items():
        if not entry.is_saved_by_keras:
            # HDF5 reads a slash as a group.
            file[urllib.parse.quote(path, safe="")] = entry.value.numpy()


def load_variables(store: Store, file: Any) -> None:
    saved = {urllib.parse.unquote(key): np.asarray(file[key]) for key in list(file.keys())}
    if saved and not store.built:
        _keras.finish_building_loaded_model()
    if saved or store.built:
        # What the model's own layers keep is in their part of the file.
        load(store, saved, "", strict=True, is_optional=lambda entry: entry.keeper is not None)


@functools.cache
def _holder_class(keras: Any) -> Any:
    class TemplateVariables(keras.layers.Layer):
        """A sublayer that has a template's variables as its weights, and is never called."""

        def __init__(self, store: Store, name: str) -> None:
            super().__init__(name=name)
            # Under names that Keras neither tracks nor saves.
            self.__dict__.update(__store__=store, __taken__=set(), __version__=None, built=True)

        def take_new_variables(self, host: Any) -> None:
            state = self.__dict__
            if state["__version__"] == Store.additions:
                return
            state["__version__"] = Store.additions
            new: list[tuple[str, Entry]] = [
                item for item in state["__store__"].named().items() if item[1] not in state["__taken__"]
            ]
            own = {id(variable) for variable in _keras.variables_of(host, without=type(self))} if new else set()
            for path, entry in new:
                state["__taken__"].add(entry)
                entry.is_saved_by_keras |= id(entry.value) in own
                if id(entry.value) not in own:
                    with _keras.outside_shape_inference(), tf.init_scope():
                        entry.weight = _keras.add_weight(self, entry.value, path, entry.settings, entry.weight)
            if not host.trainable:
                self.trainable = False

        # The template saves them, and can then load them before it is built.
        def save_own_variables(self, file: Any) -> None:
            pass

        def load_own_variables(self, file: Any) -> None:
            pass

    return TemplateVariables
