"""`Template.select`: variables by patterns for their paths."""

from collections.abc import Sequence

import tensorflow as tf

from .._errors import refusal
from .._inspect.outputs import matches, nearest_paths
from .._state.store import Store


def select(store: Store, patterns: Sequence[str], trainable: bool | None) -> dict[str, tf.Variable]:
    if not (store.built or store.first_calls):
        raise refusal(store.name, "it has no variables to select yet. Call it or build(...) it first.")
    named = store.named()
    for pattern in patterns:
        if not (isinstance(pattern, str) and any(matches(path, pattern) for path in named)):
            nearest = "".join(f"\n  {path}" for path in nearest_paths(str(pattern), named))
            raise refusal(
                store.name,
                f"select({pattern!r}) matches no variable. A pattern is a string that must match a whole path, and `*` "
                f"stands for any text, as in select('block/*', '*/bias'). The nearest paths are:{nearest or ' none'}",
            )
    return {
        path: entry.value
        for path, entry in named.items()
        if (not patterns or any(matches(path, pattern) for pattern in patterns))
        and trainable in (None, not store.is_frozen and entry.settings.trainable)
    }
