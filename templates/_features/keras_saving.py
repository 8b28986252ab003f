"""A template in Keras's files: its values by path, and its function by registered name, never as code."""

import functools
import json
import urllib.parse
from typing import Any

import numpy as np
import tensorflow as tf

from .._compat import keras_files, keras_layers
from .._errors import refusal
from .._state.store import Store
from . import origins
from .hosting import Hosted
from .loading import load

_ORIGINS = "#origins"  # No percent-encoded path has a "#".


def save_variables(store: Store, file: Any) -> None:
    if not store.built:
        store.waiting.refuse_to_lose(store.name, "file")
    for path, entry in store.named().items():
        if entry not in store.part(Hosted).hosts_own:
            # HDF5 reads a slash as a group.
            file[urllib.parse.quote(path, safe="")] = entry.value.numpy()
    if found := origins.describe(store):
        file[_ORIGINS] = np.frombuffer(json.dumps(found).encode(), np.uint8)


def load_variables(store: Store, file: Any) -> None:
    arrays = {key: np.asarray(file[key]) for key in list(file.keys())}
    found = json.loads(arrays.pop(_ORIGINS).tobytes()) if _ORIGINS in arrays else {}
    saved = {urllib.parse.unquote(key): array for key, array in arrays.items()}
    if saved and not store.part(Hosted).has_host:
        keras_files.finish_building_loaded_model()
    if saved or store.built:
        # What the model's own layers keep is in their part of the file.
        load(store, saved, "", strict=True, is_optional=lambda entry: entry.keeper is not None, saved_origins=found)


def config_of(template: Any) -> dict[str, Any]:
    function, bound = template.func, {}
    if type(function) is functools.partial and not function.args:
        bound, function = function.keywords, function.func
    store = template._store
    return {
        "name": store.name,
        "function": _describe(store.name, function),
        "kwargs": bound,
        "allow_new": store.allow_new,
        "custom_getter": store.custom_getter and _describe(store.name, store.custom_getter),
        "attributes": {name: getattr(template, name) for name in template._COPIED},
    }


def from_config(cls: Any, config: dict[str, Any]) -> Any:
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
