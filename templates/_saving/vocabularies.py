"""What a `once` object holds besides variables: the vocabularies that it has learnt, and its mutable tables."""

import gc
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from .._engine.ownership.unseen_children import is_in_a_live_graph
from .._errors import TemplateError
from .._frames.heap_walk import owned_by
from .._state.entries import ObjectEntry
from .._state.store import Store

_MUTABLE_TABLES = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)


class Vocabulary(tf.train.experimental.PythonState):
    """The vocabulary of a Keras lookup layer, as JSON."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def serialize(self) -> str:
        layer = self.layer
        weights = np.asarray(layer.idf_weights_const).tolist() if layer.output_mode == "tf_idf" else None
        with tf.init_scope():
            return json.dumps({"tokens": np.asarray(layer.get_vocabulary()).tolist(), "idf_weights": weights})

    def deserialize(self, string_value: Any) -> None:
        # Setting it makes a new table, which graphs that have been traced would not have.
        if (saved := json.loads(string_value)) != json.loads(self.serialize()):
            gc.collect()  # A graph that is garbage does no harm.
            if is_in_a_live_graph(self.layer.lookup_table.resource_handle):
                raise TemplateError(
                    f"The saved vocabulary of {self.layer.name!r} differs from the one that a tf.function has been "
                    "traced with, and that function would go on using the old one. Restore before the first call."
                )
            with tf.init_scope():
                self.layer.set_vocabulary(saved["tokens"], idf_weights=saved["idf_weights"])


class Table:
    """The keys and values of a mutable table, as one serialized tensor."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def serialize(self) -> bytes:
        return tf.io.serialize_tensor([tf.io.serialize_tensor(part) for part in self._table.export()]).numpy()

    def deserialize(self, string_value: bytes) -> None:
        table = self._table
        with tf.init_scope():
            keys, values = tf.io.parse_tensor(string_value, tf.string)
            keys, values = tf.io.parse_tensor(keys, table.key_dtype), tf.io.parse_tensor(values, table.value_dtype)
            tf.raw_ops.LookupTableImportV2(table_handle=table.resource_handle, keys=keys, values=values)


def vocabularies_of(entry: ObjectEntry) -> dict[str, Vocabulary]:
    """By name. A vocabulary that was passed to the constructor is part of the code, and is left out."""
    layers = [item for item in owned_by(entry.value).everything() if _is_lookup_layer(item)]
    learnt = [layer for layer in layers if layer.input_vocabulary is None]
    return {f"{entry.path}/vocabulary_{index}": Vocabulary(layer) for index, layer in enumerate(learnt)}


def contents_in(store: Store, of: Callable[[ObjectEntry], dict[str, Any]]) -> dict[str, Any]:
    """What `of` finds in the `once` objects of a template and its children, by path."""
    objects = ((folder, entry) for member, folder in store.tree().items() for entry in member.objects)
    return {folder + name: item for folder, entry in objects for name, item in of(entry).items()}


def vocabularies_in(store: Store) -> dict[str, str]:
    return {name: vocabulary.serialize() for name, vocabulary in contents_in(store, vocabularies_of).items()}


def tables_of(entry: ObjectEntry) -> dict[str, Table]:
    """By name. Those in which a lookup layer counts tokens as it adapts are left out."""
    parts = owned_by(entry.value).everything()
    counting = {id(value) for layer in filter(_is_lookup_layer, parts) for value in vars(layer).values()}
    tables = [item for item in parts if issubclass(type(item), _MUTABLE_TABLES) and id(item) not in counting]
    return {f"{entry.path}/table_{index}": Table(table) for index, table in enumerate(tables)}


def _is_lookup_layer(item: object) -> bool:
    return any(base.__name__ == "IndexLookup" for base in type(item).__mro__)


def tables_and_vocabularies(entry: ObjectEntry) -> dict[str, Vocabulary | Table]:
    return {**vocabularies_of(entry), **tables_of(entry)}
