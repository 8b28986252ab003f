"""`.npz` and `.safetensors` files, as mappings that read an array when it is asked for."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ..._errors import refusal
from .files import refusing_damage

_INDEX = ".safetensors.index.json"
_DTYPES = {
    **{"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "C64": "complex64"},
    **{
        f"{code}{bits}": f"{kind}{bits}"
        for code, kind in (("F", "float"), ("I", "int"), ("U", "uint"))
        for bits in (8, 16, 32, 64)
    },
}
_LONGEST_HEADER = 100_000_000  # The format's own limit.


def array_file(path: str) -> str | None:
    """The file of arrays that a path means: itself, or the one safetensors file or index in a folder."""
    if path.endswith((".npz", ".safetensors", _INDEX)):
        return path
    names = [name for name in tf.io.gfile.listdir(path) if not name.startswith(".")] if tf.io.gfile.isdir(path) else []
    found = [name for name in names if name.endswith(_INDEX)] or [
        name for name in names if name.endswith(".safetensors")
    ]
    is_clear = len(found) == 1 and not any(name.endswith(".index") for name in names)
    return tf.io.gfile.join(path, found[0]) if is_clear else None


@contextlib.contextmanager
def open_arrays(template_name: str, path: str) -> Iterator[Mapping[str, Any]]:
    with contextlib.ExitStack() as stack:
        with refusing_damage(template_name, path):
            if not tf.io.gfile.exists(path):
                raise refusal(template_name, f"there is no file at {path}.")
            if path.endswith(".npz"):
                file = stack.enter_context(tf.io.gfile.GFile(path, "rb")) if "://" in path else path
                arrays = stack.enter_context(np.load(file))
            else:
                arrays = _Safetensors(_shards(path) if path.endswith(_INDEX) else [path])
        yield arrays


def _shards(index: str) -> list[str]:
    with tf.io.gfile.GFile(index, "rb") as file:
        names = set(json.load(file)["weight_map"].values())
    return [tf.io.gfile.join(os.path.dirname(index), os.path.basename(name)) for name in sorted(names)]


class _Safetensors(Mapping[str, Any]):
    """Each file has the length of a JSON header, the header, and raw bytes. That library cannot give NumPy a float8."""

    def __init__(self, paths: list[str]) -> None:
        self._arrays: dict[str, tuple[str, int, dict[str, Any]]] = {}
        for path in paths:
            with tf.io.gfile.GFile(path, "rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length if length < _LONGEST_HEADER else 0))
                header.pop("__metadata__", None)
                if 8 + length + max((item["data_offsets"][1] for item in header.values()), default=0) != file.size():
                    raise ValueError(f"{path} has another size than its header says")
            self._arrays |= {key: (path, 8 + length, item) for key, item in header.items()}

    def __getitem__(self, key: str) -> Any:
        path, start, item = self._arrays[key]
        with tf.io.gfile.GFile(path, "rb") as file:
            file.seek(start + item["data_offsets"][0])
            data = file.read(item["data_offsets"][1] - item["data_offsets"][0])
        return np.frombuffer(data, tf.as_dtype(_DTYPES[item["dtype"]]).as_numpy_dtype).reshape(item["shape"])

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)
