"""Reads what users hand to `load`: a mapping of arrays, or a TF1 name-based checkpoint."""

import contextlib
import glob
import os
import pathlib
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from .._errors import refusal

_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")


class Saved(NamedTuple):
    """Arrays by key."""

    keys: Collection[str]
    read: Callable[[str], Any]
    is_checkpoint: bool  # A checkpoint has optimizer slots and counters too; a mapping should have nothing unknown.


def open_source(template_name: str, source: object, prefix: str) -> Saved:
    """Reads all that may be needed now, so that a damaged file is refused before anything changes."""
    if isinstance(source, Mapping):
        return _from_mapping(template_name, source, prefix)
    if isinstance(source, (str, os.PathLike)):
        return _from_checkpoint(template_name, pathlib.Path(source).expanduser(), prefix)
    raise refusal(
        template_name,
        f"load takes a mapping from paths to arrays, or a checkpoint's path; got {type(source).__name__}.",
    )


def _from_mapping(template_name: str, mapping: Mapping[Any, Any], prefix: str) -> Saved:
    values = {}
    for key in mapping:
        # TF1 code saves arrays under `variable.name`.
        path = str(key).removesuffix(":0")
        try:
            values[path] = _snapshot(mapping[key]) if path.startswith(prefix) else None
        except Exception as error:
            raise refusal(template_name, f"cannot read {key!r} as an array: {error}. Save the file again.") from error
    return Saved(values.keys(), values.__getitem__, is_checkpoint=False)


def _snapshot(value: Any) -> Any:
    """A copy that the caller cannot change. A variable made from a tensor shares its memory."""
    with tf.init_scope():
        if not tf.executing_eagerly():
            # NumPy would make float64 of a Python number.
            return np.array(value) if hasattr(value, "dtype") else tf.make_ndarray(tf.make_tensor_proto(value))
        # Converting may share an aligned array's memory, and frees its own temporary only when an op runs.
        return tf.raw_ops.DeepCopy(x=tf.convert_to_tensor(value))


def _from_checkpoint(template_name: str, path: pathlib.Path, wanted: str) -> Saved:
    prefix = _checkpoint_prefix(template_name, path)
    try:
        with _without_wildcards(prefix) as plain:
            reader = tf.train.load_checkpoint(plain)
            keys = reader.get_variable_to_shape_map().keys()
            if "_CHECKPOINTABLE_OBJECT_GRAPH" in keys:
                raise refusal(template_name, f"{prefix} is object-based. Restore it with tf.train.Checkpoint.")
            for key in keys:
                if key.startswith(wanted):
                    reader.get_tensor(key)
    except (tf.errors.OpError, RuntimeError, IndexError) as error:
        raise refusal(
            template_name, f"the checkpoint {prefix} is damaged or incomplete ({error}). Copy all of its files again."
        ) from error
    return Saved(keys, reader.get_tensor, is_checkpoint=True)


@contextlib.contextmanager
def _without_wildcards(prefix: str) -> Iterator[str]:
    """TensorFlow reads a path such as "run [1]/model" as a pattern. Its reader keeps files open."""
    if glob.escape(prefix) == prefix:
        yield prefix
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in glob.glob(glob.escape(prefix) + ".*"):
            os.symlink(os.path.abspath(file), os.path.join(folder, "model" + file.removeprefix(prefix)))
        yield os.path.join(folder, "model")


def _checkpoint_prefix(template_name: str, path: pathlib.Path) -> str:
    if not path.is_dir():
        prefix = _SUFFIX.sub("", str(path))
        if os.path.exists(prefix + ".index"):
            return prefix
        raise refusal(
            template_name,
            f"there is no checkpoint at {path}. Give its prefix, its folder or its .index file; "
            "for other formats give a mapping, such as numpy.load(path).",
        )
    found = sorted(index.with_suffix("") for index in path.glob("[!.]*.index"))
    # The state file may have the folder's old location, so only its file name counts.
    state = tf.train.get_checkpoint_state(str(path)) if len(found) > 1 else None
    latest = pathlib.PureWindowsPath(state.model_checkpoint_path).name if state else None
    chosen = [prefix for prefix in found if len(found) == 1 or prefix.name == latest]
    if not chosen:
        names = ", ".join(prefix.name for prefix in found) or "none"
        raise refusal(template_name, f"cannot choose a checkpoint in {path} (found: {names}). Give the prefix of one.")
    return str(chosen[0])
