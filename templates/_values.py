"""`Template.with_values`: calls a template with other values in place of its variables."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from ._errors import listing, refusal
from ._reach import Reach
from ._run import run
from ._store import Entry, Store
from ._tf import unconverted


def with_values(template: Any, mapping: Mapping[str, Any]) -> Callable[..., Any]:
    store: Store = template._store
    if not store.built:
        raise refusal(store.name, "it has no variables to replace yet. Call it or build(...) it first.")
    named = store.named()
    if unknown := [path for path in mapping if path not in named]:
        raise refusal(
            store.name, f"with_values takes the paths of named_variables, not:\n{listing(unknown, near=named)}"
        )
    values = {id(named[path].value): _checked(store, path, named[path], value) for path, value in mapping.items()}
    entries = {path: named[path] for path in mapping}

    @unconverted
    def call(*args: Any, **kwargs: Any) -> Any:
        used: set[int] = set()
        result = run(
            template,
            template.func,
            args,
            kwargs,
            {key: functools.partial(_use, used, key, value) for key, value in values.items()},
        )
        around = Reach([template.func])
        for path, entry in entries.items():
            # The function did not ask for it. That is fine, unless it has it some other way.
            if _is_traced_in(entry) or (id(entry.value) not in used and entry.value in around):
                raise _cannot_replace(store, path, entry)
        return result

    return call


def _use(used: set[int], key: int, value: Any) -> Any:
    used.add(key)
    return value


def _checked(store: Store, path: str, entry: Entry, value: Any) -> Any:
    if entry.is_kept or entry.part_of or _is_traced_in(entry):
        raise _cannot_replace(store, path, entry)
    variable = entry.value
    if not tf.is_tensor(value):
        value = tf.convert_to_tensor(value, dtype_hint=variable.dtype.base_dtype)
    if tf.as_dtype(value.dtype).base_dtype != variable.dtype.base_dtype or not variable.shape.is_compatible_with(
        value.shape
    ):
        raise refusal(
            store.name,
            f"{path!r} is {variable.dtype.name} {variable.shape} (from {entry.where}), but with_values got "
            f"{tf.as_dtype(value.dtype).name} {value.shape} for it. Pass a value like the variable.",
        )
    return value


def _is_traced_in(entry: Entry) -> bool:
    if entry.traced_in:
        # A `tf.function` that was made for one call is garbage by now, and its graph with it.
        gc.collect()
    return bool(entry.traced_in)


def _cannot_replace(store: Store, path: str, entry: Entry) -> Exception:
    return refusal(
        store.name,
        f"with_values cannot replace {path!r} (from {entry.where}): the function does not ask for it on each call, "
        "as a captured or once(...) object, an inner tf.function or a partitioned variable holds it. "
        "Make it, or the layer that has it, in the template's body.",
    )
