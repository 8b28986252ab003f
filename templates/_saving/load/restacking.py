"""Finds `block/w` in a source that has `block_0/w`, `block_1/w` and so on, and the other way round."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ..._engine.creating.lifting import is_symbolic
from ..._errors import TemplateError
from .renaming import View


class Derived(str):
    """Stands for a key that the source lacks, and whose value is made from those of others."""

    read: Callable[[], Any]


def add_if_derivable(view: View, prefix: str, path: str, read: Callable[[str], Any]) -> None:
    """For a path that the view lacks."""

    def add(path: str, sources: list[str], compute: Callable[..., Any], *arguments: Any) -> None:
        key = Derived(prefix + path)
        key.read = functools.partial(compute, read, [view.keys[source] for source in sources], *arguments)
        view.keys.setdefault(path, key)
        view.settled.add(path)  # Its numbers are no automatic ones.
        view.absorbed.update(sources)

    folders = path.split("/")
    for at, folder in enumerate(folders[:-1]):
        head, tail = "/".join([*folders[:at], ""]), "/".join(["", *folders[at + 1 :]])
        numbered = (f"{head}{folder}_{number}{tail}" for number in itertools.count())
        if parts := list(itertools.takewhile(view.keys.__contains__, numbered)):
            add(path, parts, _stack)
        # Only a folder that is numbered from 0: automatic names start without a number.
        elif folder.endswith("_0") and (whole := f"{head}{folder[:-2]}{tail}") in view.keys:
            for number in range(next(iter(getattr(read(view.keys[whole]), "shape", ())), 0)):
                add(f"{head}{folder[:-2]}_{number}{tail}", [whole], _slice, number)
        if path in view.keys:
            return


def _stack(read: Callable[[str], Any], keys: list[str]) -> Any:
    values = list(map(read, keys))
    if len({(tuple(value.shape), value.dtype) for value in values}) > 1:
        raise TemplateError(
            f"load cannot stack {keys[0]!r} to {keys[-1]!r}, since their shapes or dtypes differ. "
            "Use rename=... to leave out the blocks that differ, and to number the others from 0."
        )
    return tf.stack(values) if any(map(is_symbolic, values)) else np.stack(values)


def _slice(read: Callable[[str], Any], keys: list[str], number: int) -> Any:
    return (stack if is_symbolic(stack := read(keys[0])) else np.asarray(stack))[number]
