"""Finds and opens the files that `load` is given, by path or by URI."""

import contextlib
import glob
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator

import tensorflow as tf

from ..._errors import TemplateError, refusal

_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")


@contextlib.contextmanager
def refusing_damage(template_name: str, path: str) -> Iterator[None]:
    try:
        yield
    except (TemplateError, MemoryError):
        raise
    except Exception as error:  # Each reader has errors of its own.
        raise refusal(
            template_name,
            f"cannot read {path}, which may be damaged or incomplete ({error}). Copy all of its files again. "
            "For a format other than a checkpoint, .npz or .safetensors, give a mapping of its arrays.",
        ) from error


@contextlib.contextmanager
def without_wildcards(prefix: str) -> Iterator[str]:
    """TensorFlow reads a path such as "run [1]/model" as a pattern. Its reader keeps files open."""
    if glob.escape(prefix) == prefix or "://" in prefix:
        yield prefix
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in glob.glob(glob.escape(prefix)) + glob.glob(glob.escape(prefix) + ".*"):
            os.symlink(os.path.abspath(file), os.path.join(folder, "model" + file.removeprefix(prefix)))
        yield os.path.join(folder, "model")


def checkpoint_prefix(template_name: str, path: str) -> str:
    # This comes first, since a file system without real folders takes any prefix for one.
    if tf.io.gfile.exists((prefix := _SUFFIX.sub("", path)) + ".index"):
        return prefix
    if tf.io.gfile.isdir(path):
        return _latest_in(template_name, path)
    if tf.io.gfile.exists(prefix):  # The V1 format has one file.
        return prefix
    raise refusal(template_name, f"there is no checkpoint at {path}. Give its prefix, its folder or its .index file.")


def _latest_in(template_name: str, folder: str) -> str:
    files = sorted(name for name in tf.io.gfile.listdir(folder) if not name.startswith("."))
    found = [name.removesuffix(".index") for name in files if name.endswith(".index")]
    latest = _named_by_state_file(template_name, folder) if "checkpoint" in files else None
    if latest and latest in (*found, *files):
        return tf.io.gfile.join(folder, latest)
    if len(found) == 1:
        return tf.io.gfile.join(folder, found[0])
    names = ", ".join(found) or "none"
    raise refusal(template_name, f"cannot choose a checkpoint in {folder} (found: {names}). Give the prefix of one.")


def _named_by_state_file(template_name: str, folder: str) -> str:
    with contextlib.suppress(ValueError):
        if state := tf.train.get_checkpoint_state(folder):
            # It may have the folder's old location, so only the file name counts.
            return pathlib.PureWindowsPath(state.model_checkpoint_path).name
    raise refusal(
        template_name, f"the state file named 'checkpoint' in {folder} is damaged. Give the prefix of one checkpoint."
    )
