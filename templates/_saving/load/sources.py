"""Reads what users hand to `load`: a mapping of arrays, another template, or a file."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ..._compat.tf import tf_graphs, tf_object_graphs
from ..._errors import refusal
from ..._state.entries import Spec
from ..._state.store import HasStore, Store
from ..origins import origin_check
from ..vocabularies import vocabularies_in
from . import array_files, files


@dataclasses.dataclass
class Saved:
    """Arrays by key."""

    keys: Mapping[str, str]  # Each with the name of its value, which a shared variable's keys have in common.
    read: Callable[[str], Any]
    code: str = "source"  # How a message writes the source in a call of `load`.
    is_checkpoint: bool = False  # A checkpoint stays on disk and may have more; a mapping should have nothing unknown.
    objects: list[str] | None = None  # The folders that may be the template's. None if they go by its scope.
    specs: Mapping[str, Spec] = dataclasses.field(default_factory=dict)  # For telling objects apart.
    vocabularies: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # As JSON, by path.
    contents: Mapping[str, bytes] = dataclasses.field(default_factory=dict)  # A Keras file's tables, by path.
    origins_in: Callable[[str], origin_check.Origins] = lambda _: {}  # By path within a folder.

    @property
    def has_tf1_names(self) -> bool:
        return self.is_checkpoint and self.objects is None


def is_tracing() -> bool:
    return not tf_graphs.executing_eagerly() and tf.inside_function()


def open_source(
    store: Store, source: object, prefix: str, is_skipped: Callable[[str], bool], files_open: contextlib.ExitStack
) -> Saved:
    """For a template that is not built, it reads all that may be needed now: the source may change before the call."""
    template_name, is_lazy = store.name, store.built

    def is_wanted(key: str) -> bool:
        return key.startswith(prefix) and not is_skipped(key.removeprefix(prefix))

    if isinstance(source, Saved):
        return source
    if isinstance(source, HasStore):
        return _from_template(template_name, source, is_wanted)
    if isinstance(source, Mapping):
        return from_mapping(template_name, source, is_wanted)
    if not isinstance(source, (str, os.PathLike)):
        raise refusal(
            template_name,
            f"load takes a mapping from paths to arrays, a template, or a file's path; got {type(source).__name__}.",
        )
    path = os.path.expanduser(os.fsdecode(source).removeprefix("file://"))
    if file := array_files.array_file(path):
        arrays = files_open.enter_context(array_files.open_arrays(template_name, file))
        return dataclasses.replace(from_mapping(template_name, arrays, is_wanted, is_lazy), code=repr(path))
    with files.refusing_damage(template_name, path):
        path = files.checkpoint_prefix(template_name, path)
        reader = tf.compat.v1.train.NewCheckpointReader(files_open.enter_context(files.without_wildcards(path)))
        return _from_checkpoint(template_name, path, reader, lambda key: key.startswith(prefix) and not is_lazy)


def under(folder: str, by_path: Mapping[str, Any]) -> dict[str, Any]:
    return {path.removeprefix(folder): item for path, item in by_path.items() if path.startswith(folder)}


def _from_template(template_name: str, template: HasStore, is_wanted: Callable[[str], bool]) -> Saved:
    store = template._store
    if not store.built:
        raise refusal(
            template_name, f"the template {store.name!r} has no values to load yet. Call it or build(...) it first."
        )
    saved = from_mapping(template_name, {path: entry.value for path, entry in store.named().items()}, is_wanted)
    found, saved.vocabularies = origin_check.describe(store), vocabularies_in(store)
    return dataclasses.replace(saved, objects=[""], origins_in=lambda folder: under(folder, found))


def from_mapping(
    template_name: str, mapping: Mapping[Any, Any], is_wanted: Callable[[str], bool], is_lazy: bool = False
) -> Saved:
    keys = {str(key).removesuffix(":0"): key for key in mapping}  # TF1 code saves arrays under `variable.name`.

    def read(path: str) -> Any:
        try:
            return _snapshot(mapping[keys[path]]) if is_wanted(path) else None
        except Exception as error:
            raise refusal(template_name, f"cannot read {path!r} as an array: {error}. Save the file again.") from error

    return Saved({path: path for path in keys}, read if is_lazy else {path: read(path) for path in keys}.__getitem__)


def _snapshot(value: Any) -> Any:
    """A copy that the caller cannot change. A variable made from a tensor shares its memory."""
    if type(value) is np.ndarray and value.dtype == np.dtype("V2") and value.dtype.type is np.void:
        value = value.view(tf.bfloat16.as_numpy_dtype)  # `np.savez` has no name for it.
    if tf_graphs.executing_eagerly():
        if isinstance(value, tf.Variable):
            return value.read_value()  # It stays on the variable's device, and a later write leaves it alone.
        # An accelerator may have no room for a second copy of the model.
        with tf.device("CPU:0"):
            # Converting may share an aligned array's memory, and frees its own temporary only when an op runs.
            is_plain = type(value) is np.ndarray and value.dtype.char in "efd"  # The op converts these faster.
            tensor = value if is_plain else tf.convert_to_tensor(value)
            is_narrow = not is_plain and tensor.dtype.name.startswith(("float8", "int4", "uint4"))  # It has no kernel.
            return tf.constant(np.array(tensor)) if is_narrow else tf.raw_ops.DeepCopy(x=tensor)
    if tf.inside_function():
        if any(map(tf.is_tensor, tf.nest.flatten(value))) or hasattr(value, "assign"):
            return tf.convert_to_tensor(value)  # Each run of the graph reads it.
        with tf.init_scope():
            return _snapshot(value)
    if tf.is_tensor(value) and not isinstance(value, tf_graphs.EagerTensor):
        return np.array(value.eval())
    # NumPy would make float64 of a Python number.
    return np.array(value) if hasattr(value, "dtype") else tf.make_ndarray(tf.make_tensor_proto(value))


def _from_checkpoint(template_name: str, path: str, reader: Any, is_needed_later: Callable[[str], bool]) -> Saved:
    def read(key: str) -> Any:
        with files.refusing_damage(template_name, path):
            return reader.get_tensor(saved.keys[key])

    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    saved = Saved({key: key for key in sorted(shapes)}, read, repr(path), is_checkpoint=True)
    if tf_object_graphs.KEY in shapes:
        contents = tf_object_graphs.read(reader.get_tensor(tf_object_graphs.KEY))
        saved.keys, saved.objects = contents.variables, contents.folders
        saved.specs = {key: Spec(shapes[name], dtypes[name]) for key, name in saved.keys.items()}
        states = contents.python_states.items()
        saved.vocabularies = {path: reader.get_tensor(key) for path, key in states if "/vocabulary_" in path}
        saved.origins_in = lambda folder: _origins_in(folder, contents.objects)
    for name in {name for key, name in saved.keys.items() if is_needed_later(key)}:
        reader.get_tensor(name)  # This shows any damage now, and makes the reader keep its files open.
    return saved


def _origins_in(folder: str, objects: dict[str, list[str]]) -> origin_check.Origins:
    """From the nearest object that has them, as the folder may be a scope inside a template."""
    for outer in sorted(filter(folder.startswith, objects), key=len, reverse=True):
        if found := origin_check.from_names(objects[outer]):
            return under(folder.removeprefix(outer), found)
    return {}
