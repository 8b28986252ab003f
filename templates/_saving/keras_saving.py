"""A template in Keras's files: its values by path, and its function by registered name, never as code."""

import functools
import json
import urllib.parse
from typing import Any

import numpy as np
import tensorflow as tf

from .._compat.keras import keras_files, keras_layers
from .._errors import TemplateError, listing, refusal
from .._keras import freezing
from .._keras.host_layers import Hosted
from .._state.entries import Entry
from .._state.store import Store
from .load.loading import load
from .load.sources import from_mapping, under
from .origins import origin_check
from .tokens import object_of, token_of
from .uncalled_heads import refuse_to_lose
from .vocabularies import contents_in, tables_and_vocabularies

_ORIGINS = "#origins"  # No percent-encoded path has a "#".
_CONTENTS = "#contents:"
_STRINGS = "#strings:"
_SPEC = "#spec:"


def save_variables(store: Store, file: Any) -> None:
    for member in store.tree():
        refuse_to_lose(member, "file")
    for path, entry in store.named().items():
        if entry not in store.part(Hosted).hosts_own:
            # HDF5 reads a slash as a group.
            key = urllib.parse.quote(path, safe="")
            if entry.value.dtype == tf.string:
                file[_STRINGS + key] = np.frombuffer(tf.io.serialize_tensor(entry.value).numpy(), np.uint8)
            else:
                file[key] = entry.value.numpy()
    for name, state in contents_in(store, tables_and_vocabularies).items():
        file[_CONTENTS + urllib.parse.quote(name, safe="")] = np.frombuffer(
            tf.compat.as_bytes(state.serialize()), np.uint8
        )
    if found := origin_check.describe(store):
        file[_ORIGINS] = np.frombuffer(json.dumps(found).encode(), np.uint8)


def load_variables(template: Any, file: Any) -> None:
    store: Store = template._store
    if not list(file.keys()) and keras_files.load_from_its_host(template):
        return
    arrays = keras_files.arrays_in(file)
    found = json.loads(bytes(arrays.pop(_ORIGINS)[:])) if _ORIGINS in arrays else {}
    saved = {urllib.parse.unquote(key): array for key, array in arrays.items()}
    for key in [key for key in saved if key.startswith(_STRINGS)]:
        saved[key.removeprefix(_STRINGS)] = tf.io.parse_tensor(bytes(saved.pop(key)[:]), tf.string)
    contents = {
        key.removeprefix(_CONTENTS): bytes(saved.pop(key)[:]) for key in list(saved) if key.startswith(_CONTENTS)
    }
    if (saved or contents) and not store.part(Hosted).has_host:
        keras_files.finish_building_loaded_model()
    if saved or contents or store.built:
        source = from_mapping(store.name, saved, lambda _: True)
        source.contents, source.origins_in = contents, lambda folder: under(folder, found)
        source.code = "<the template of the model, as the code that saved it loads it>"
        is_strict = not keras_files.skips_mismatches()
        report = load(store, source, "", is_strict, is_optional=_is_kept_outside)
        if skipped := report.missing + report.mismatched:  # Keras makes a warning of this.
            raise refusal(
                store.name, f"the file has nothing that fits these, and the rest was loaded:\n{listing(skipped)}"
            )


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
        # `Bidirectional` and `clone_model` copy through a configuration, which may then refer to the template itself.
        return {"name": store.name, "copy_of": token_of(template), **freezing.describe(store)}
    return {
        "name": store.name,
        "function": described[0],
        **freezing.describe(store),
        "kwargs": bound,
        "allow_new": store.allow_new,
        "custom_getter": described[1],
        "attributes": {name: tf.nest.map_structure(_plain, getattr(template, name)) for name in template._COPIED},
    }


def from_config(cls: Any, config: dict[str, Any]) -> Any:
    made = _copy_of(config) if "copy_of" in config else _from_registered(cls, config)
    if not made.built:
        freezing.apply(made._store, config)
    return made


def _copy_of(config: dict[str, Any]) -> Any:
    if (original := object_of(config["copy_of"])) is None:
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
    vars(made).update(tf.nest.map_structure(_from_plain, config["attributes"]))
    return made


def _plain(value: Any) -> Any:
    """A spec of an input signature as text, which all of Keras's formats can hold."""
    return _SPEC + keras_files.encode_spec(value) if isinstance(value, tf.TypeSpec) else value


def _from_plain(value: Any) -> Any:
    is_spec = isinstance(value, str) and value.startswith(_SPEC)
    return keras_files.decode_spec(value.removeprefix(_SPEC)) if is_spec else value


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
