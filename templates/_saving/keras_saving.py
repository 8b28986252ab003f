"""A template in Keras's files: its values by path, and its function by registered name, never as code."""

import functools
import json
import urllib.parse
import uuid
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from .._compat.keras import keras_files, keras_layers
from .._errors import TemplateError, refusal
from .._keras import freezing
from .._keras.host_layers import Hosted
from .._state.entries import Entry, ObjectEntry
from .._state.store import ChildEntry, Store
from .._state.waiting import Offer
from .load.loading import load
from .origins import origin_check
from .uncalled_heads import refuse_to_lose
from .vocabularies import contents_in, tables_of, vocabularies_of

_ORIGINS = "#origins"  # No percent-encoded path has a "#".
_CONTENTS = "#contents:"
_STRINGS = "#strings:"
# `Bidirectional` and `clone_model` copy through a configuration, which may then refer to the template itself.
_unregistered: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_PROCESS = uuid.uuid4().hex


def save_variables(store: Store, file: Any) -> None:
    for member in store.family():
        refuse_to_lose(member, "file")
    for path, entry in store.named().items():
        if entry not in store.part(Hosted).hosts_own:
            # HDF5 reads a slash as a group.
            key = urllib.parse.quote(path, safe="")
            if entry.value.dtype == tf.string:
                file[_STRINGS + key] = np.frombuffer(tf.io.serialize_tensor(entry.value).numpy(), np.uint8)
            else:
                file[key] = entry.value.numpy()
    for name, state in contents_in(store, _contents_of).items():
        file[_CONTENTS + urllib.parse.quote(name, safe="")] = np.frombuffer(
            tf.compat.as_bytes(state.serialize()), np.uint8
        )
    if found := origin_check.describe(store):
        file[_ORIGINS] = np.frombuffer(json.dumps(found).encode(), np.uint8)


def load_variables(template: Any, file: Any) -> None:
    store: Store = template._store
    if not list(file.keys()) and keras_files.load_from_its_host(template):
        return
    arrays = {key: file[key] for key in list(file.keys())}  # HDF5 reads each when it is converted.
    found = json.loads(bytes(arrays.pop(_ORIGINS)[:])) if _ORIGINS in arrays else {}
    saved = {urllib.parse.unquote(key): array for key, array in arrays.items()}
    for key in [key for key in saved if key.startswith(_STRINGS)]:
        saved[key.removeprefix(_STRINGS)] = tf.io.parse_tensor(bytes(saved.pop(key)[:]), tf.string)
    contents = {
        key.removeprefix(_CONTENTS): bytes(saved.pop(key)[:]) for key in list(saved) if key.startswith(_CONTENTS)
    }
    if (saved or contents) and not store.part(Hosted).has_host:
        keras_files.finish_building_loaded_model()
    if saved or store.built:
        load(store, saved, "", strict=True, is_optional=_is_kept_outside, saved_origins=found)
    if contents:
        _Contents(contents).wait_in(store, "", set())


class Revived:
    """For a template that Keras 2 makes anew as it loads a SavedModel. That would set copies of its variables on it."""

    def __init__(self, store: Store) -> None:
        self._store, self._has_loaded = store, False

    def load_from(self, checkpoint: str, prefix: str) -> None:
        if not (self._has_loaded or self._store.built):
            self._has_loaded = True
            load(self._store, checkpoint, prefix, strict=True, is_optional=_is_kept_outside)


def _is_kept_outside(entry: Entry) -> bool:
    """What a model's own layers keep is in their part of the file."""
    return entry.keeper is not None


def _contents_of(entry: ObjectEntry) -> dict[str, Any]:
    return {**vocabularies_of(entry), **tables_of(entry)}


class _Contents(Offer):
    """Vocabularies and tables from a Keras file, which wait for their objects as values do for their variables."""

    def __init__(self, contents: dict[str, bytes]) -> None:
        self._contents = contents
        self._filled: weakref.WeakSet[Entry] = weakref.WeakSet()

    def moment_of(self, path: str) -> int | None:
        return None

    def replaces(self, earlier: Offer, is_same_folder: bool, is_built: bool) -> bool:
        return isinstance(earlier, _Contents)

    def member_added(self, entry: Entry, folder: str) -> None:
        if isinstance(entry, ChildEntry) and (child := entry.store()):
            self.wait_in(child, entry.folder_under(folder), set())
        elif isinstance(entry, ObjectEntry) and entry not in self._filled:
            self._filled.add(entry)
            for name, state in _contents_of(entry).items():
                if folder + name in self._contents:
                    state.deserialize(self._contents[folder + name])

    def wait_in(self, store: Store, folder: str, visited: set[Store]) -> None:
        visited.add(store)
        store.waiting.add(self, folder, store.built)
        for entry in store.objects:
            self.member_added(entry, folder)
        for child, listed in store.live_children():
            if child not in visited:
                self.wait_in(child, listed.folder_under(folder), visited)


def config_of(template: Any) -> dict[str, Any]:
    function, bound = template.func, {}
    if type(function) is functools.partial and not function.args:
        bound, function = function.keywords, function.func
    store = template._store
    try:
        described = _describe(store.name, function), store.custom_getter and _describe(store.name, store.custom_getter)
    except TemplateError:
        if keras_files.is_saving():
            raise
        _unregistered[token := f"{_PROCESS}-{id(template)}"] = template
        return {"name": store.name, "copy_of": token, **freezing.describe(store)}
    return {
        "name": store.name,
        "function": described[0],
        **freezing.describe(store),
        "kwargs": bound,
        "allow_new": store.allow_new,
        "custom_getter": described[1],
        "attributes": {name: getattr(template, name) for name in template._COPIED},
    }


def from_config(cls: Any, config: dict[str, Any]) -> Any:
    made = _copy_of(config) if "copy_of" in config else _from_registered(cls, config)
    if not made.built:
        freezing.apply(made._store, config)
    return made


def _copy_of(config: dict[str, Any]) -> Any:
    if (original := _unregistered.get(config["copy_of"])) is None:
        raise refusal(
            config["name"],
            "this configuration is of a function that was not registered, and works only while its template exists. "
            "Put @keras.utils.register_keras_serializable() above the function.",
        )
    return original.clone(share=False)


def _from_registered(cls: Any, config: dict[str, Any]) -> Any:
    name = config["name"]
    function = _find(name, config["function"])
    made = cls(
        name,
        functools.partial(function, **config["kwargs"]) if config["kwargs"] else function,
        allow_new=config["allow_new"],
        custom_getter=config["custom_getter"] and _find(name, config["custom_getter"]),
    )
    vars(made).update(config["attributes"])
    return made


def _describe(template_name: str, function: Any) -> Any:
    if keras_layers.kind_of(type(function)):
        return tf.keras.layers.serialize(function)
    for name, registered in tf.keras.utils.get_custom_objects().items():
        if function is registered or function is getattr(registered, "_func", None):
            return name
    raise refusal(
        template_name,
        f"Keras can save a model with it only if {getattr(function, '__name__', function)!r} is registered. "
        "Put @keras.utils.register_keras_serializable() above the function.",
    )


def _find(template_name: str, described: Any) -> Any:
    if not isinstance(described, str):
        return described if callable(described) else tf.keras.layers.deserialize(described)
    registered = tf.keras.utils.get_registered_object(described)
    if registered is None:
        raise refusal(
            template_name,
            f"the saved model needs the function {described!r}. Import the module that registers it with "
            "@keras.utils.register_keras_serializable() before loading.",
        )
    # A loaded model gets variables of its own, not those of the registered template.
    return getattr(registered, "_func", registered)
