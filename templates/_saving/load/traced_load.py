"""`load` inside a `tf.function`: the checks are made while tracing, and the graph assigns on every run."""

import os
from collections.abc import Mapping

import tensorflow as tf

from ..._errors import refusal
from ..._state.entries import Spec, spec_of
from ..._state.store import HasStore, Store
from .matching import Matching


def check_source(store: Store, source: object) -> None:
    """Refuses what would happen once, while tracing, though it reads as if it happened on every run."""
    if store.built and isinstance(source, (str, os.PathLike)):
        raise refusal(
            store.name,
            "inside a tf.function, load would read the file only once, while tracing. "
            "Load it outside the function, or under `with tf.init_scope():` if once is what you want.",
        )
    if not store.built and (isinstance(source, HasStore) or (isinstance(source, Mapping) and _has_tensors(source))):
        raise refusal(
            store.name,
            "inside a tf.function, load assigns on every run, and this template has no variables to assign to yet. "
            "Call it or build(...) it first.",
        )


def _has_tensors(source: Mapping[str, object]) -> bool:
    leaves = (leaf for value in source.values() for leaf in tf.nest.flatten(value))
    return any(tf.is_tensor(leaf) or hasattr(leaf, "assign") for leaf in leaves)


def on_every_run(matching: Matching) -> None:
    entries, values = matching.store.named(), {}
    matching.settle_prefix(entries)
    for path, entry in entries.items():
        if (value := matching.read(path, entry)) is not None:
            wanted = spec_of(entry.value)
            if entry.part_of and Spec(entry.part_of[0], None).fits(value):
                value = tf.slice(value, entry.part_of[1], wanted.shape)
            if wanted.fits(value):
                # The trace may not know the whole shape.
                values[entry] = tf.ensure_shape(value, wanted.shape)
            else:
                problem = f"given as {spec_of(value).text()}, but {entry.where} makes it {wanted.text()}"
                matching.note_fit(path, problem, may_refuse=False)
    matching.check(entries)
    with tf.control_dependencies(list(values.values())):
        for entry, value in values.items():
            type(entry.value).assign(entry.value, value, read_value=False)
