"""The graph of objects that `tf.train.Checkpoint` writes beside its values. TensorFlow has no public reader."""

import collections
from typing import NamedTuple

from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
# The ways to one object multiply with depth, as Keras has several names for each layer.
_MOST_WAYS = 32


class Contents(NamedTuple):
    """What is in a checkpoint, by the names that lead to it. A shared object has several such paths."""

    variables: dict[str, str]  # The key of each variable's value.
    objects: dict[str, list[str]]  # The names of each object's children, by its folder: "" or "a/b/".
    folders: list[str]  # One folder for each object.
    python_states: dict[str, str]  # The key of each `PythonState`'s text.


def read(serialized: bytes) -> Contents:
    nodes, contents = TrackableObjectGraph.FromString(serialized).nodes, Contents({}, {}, [], {})
    ways: collections.Counter[int] = collections.Counter()
    pending: list[tuple[str, tuple[int, ...]]] = [("", (0,))]
    for folder, trail in pending:
        children = nodes[trail[-1]].children
        if folder not in contents.objects:
            contents.objects[folder] = [child.local_name for child in children]
            contents.folders.extend([] if ways[trail[-1]] else [folder])
        ways[trail[-1]] += 1
        for child in children if ways[trail[-1]] <= _MOST_WAYS else ():
            node, path = nodes[child.node_id], folder + child.local_name
            keys = [attribute.checkpoint_key for attribute in node.attributes if attribute.name == "VARIABLE_VALUE"]
            if [attribute.name for attribute in node.attributes] == ["py_state"]:
                contents.python_states[path] = node.attributes[0].checkpoint_key
            if keys and path != "save_counter":
                contents.variables.setdefault(path, keys[0])
            elif node.children and child.node_id not in trail:
                pending.append((f"{path}/" if child.local_name else folder, (*trail, child.node_id)))
    return contents
