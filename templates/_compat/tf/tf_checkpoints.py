"""Checkpoint nodes with children of any name. Keys such as "a/b/w" cannot be attributes."""

import inspect
import itertools
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.trackable.base import SaveType, Trackable

from .tf_graphs import creators
from .tf_tracing import unconverted

_VALUE = "VARIABLE_VALUE"


def is_trackable(item: object) -> bool:
    return isinstance(item, Trackable)


def track(parent: Any, child: Any, name: str) -> None:
    if is_trackable(parent):
        parent._track_trackable(child, name, overwrite=True)


def is_writing() -> bool:
    """An object's children are listed for restoring too, and it is not told which."""
    return any(
        frame.f_code.co_name == "save" and frame.f_globals["__name__"].endswith(".checkpoint.checkpoint")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def is_listing_trainable() -> bool:
    """Whether it is for `trainable_variables` that a `tf.Module` is looking through its attributes."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "_flatten_module")
    return any(
        frame.f_locals["predicate"].__name__ == "_is_trainable_variable" for frame in itertools.islice(frames, 1)
    )


def saved_model_being_loaded(frame: FrameType) -> tuple[str, str] | None:
    """For a frame that sets an attribute: if it is loading one with values, the checkpoint and the object's path."""
    if frame.f_code.co_name != "_add_object_graph_edges":
        return None
    loader, child = frame.f_locals["self"], frame.f_locals["reference"].node_id
    nodes = loader._proto.nodes
    has_values = any(nodes[node].WhichOneof("kind") == "variable" for node in _paths_from(nodes, child))
    folder = tf.compat.as_str(tf.compat.path_to_str(loader._export_dir))
    return (f"{folder}/variables/variables", _paths_from(nodes, 0)[frame.f_locals["node_id"]]) if has_values else None


def _is_loading_saved_model() -> bool:
    return any(frame.f_code.co_name == "_restore_checkpoint" for frame, _ in traceback.walk_stack(sys._getframe()))


def _paths_from(nodes: Any, root: int) -> dict[int, str]:
    """The names that lead to each node under one."""
    paths = {root: ""}
    for node in (pending := [root]):
        for child in nodes[node].children:
            if child.node_id not in paths:
                paths[child.node_id] = f"{paths[node]}/{child.local_name}"
                pending.append(child.node_id)
    return {node: path[1:] for node, path in paths.items()}


class SavedNode:
    """One node of a checkpoint that is being restored. Its children wait until there are objects for them."""

    def __init__(self, position: Any, waiting: dict[str, list[Any]]) -> None:
        self.checkpoint = position.checkpoint
        self.names = [child.local_name for child in position.object_proto.children]
        self._position, self._waiting = position, waiting
        self._bound: dict[str, list[Any]] = {}
        self._copies: dict[int, Any] = {}  # By node. A save lists an object's children several times.
        self._set_aside: dict[str, tuple[int, list[Any]]] = {}  # A child's node, and what stands in for its objects.

    def address(self) -> tuple[str, str]:
        """The checkpoint's file, and the names that lead to this node in it."""
        paths = _paths_from(self.checkpoint.object_graph_proto.nodes, 0)
        return self.checkpoint.save_path_string, paths[self._position.proto_id]

    def has_values(self) -> bool:
        return any(self._waiting.values())

    def moment_of(self, name: str) -> int | None:
        return max((position.restore_uid for position in self._waiting.get(name, ())), default=None)

    def read(self, name: str) -> tf.Tensor | None:
        position = max(self._waiting[name], key=lambda position: position.restore_uid)
        if not any(attribute.name == _VALUE for attribute in position.object_proto.attributes):
            return None
        with tf.init_scope():
            return position.value_tensors()[_VALUE]

    def bind(self, name: str, child: Any) -> None:
        """Tells the restore that an object has come, which brings in its optimizer slots too."""
        if name in self._set_aside:
            _release(self.checkpoint, self._set_aside.pop(name)[0])
        self._bound[name] = self._waiting.pop(name, []) or self._bound.get(name, [])
        child._maybe_initialize_trackable()
        for position in reversed(self._bound.pop(name) if isinstance(child, tf.Variable) else self._bound[name]):
            position.restore(child)

    def set_aside(self, name: str) -> None:
        """Has a child count as restored while it waits, since nothing is wrong if it is never asked for."""
        nodes, objects = self.checkpoint.object_graph_proto.nodes, self.checkpoint.object_by_proto_id
        pending = [child.node_id for child in self._position.object_proto.children if child.local_name == name]
        _, stand_ins = self._set_aside[name] = (pending[0], [])
        for node in pending:
            if node not in objects:
                stand_ins.append(note := Note())
                note._maybe_initialize_trackable()
                objects[node], note._update_uid = note, self.checkpoint.restore_uid
                self.checkpoint.matched_proto_ids.add(node)  # Or TensorFlow warns of it when the status is freed.
                pending += [child.node_id for child in nodes[node].children]

    def waiting_children(self) -> dict[str, bool]:
        """The names that still wait, and whether each has children of its own."""
        return {name: bool(found[-1].object_proto.children) for name, found in self._waiting.items() if found}

    def copy_of(self, name: str) -> Any:
        """Objects with a waiting child's values, to write to another checkpoint. None if it has more than variables."""
        return _copy_of(max(self._waiting[name], key=lambda position: position.restore_uid), self._copies)

    def drop_values(self) -> None:
        self._waiting.clear()

    def unbind(self, name: str, is_gone: bool) -> None:
        """Has a child wait again. If its object is gone, another may take its place."""
        for position in self._bound.pop(name, []):
            self._waiting.setdefault(name, []).append(position)
            if is_gone:
                _release(position.checkpoint, position.proto_id)


def _copy_of(position: Any, copies: dict[int, Any]) -> Any:
    known = copies.get(position.proto_id, position.checkpoint.object_by_proto_id.get(position.proto_id))
    if known is not None and (position.proto_id in copies or not isinstance(known, Note)):
        return known
    if attributes := [attribute.name for attribute in position.object_proto.attributes]:
        with tf.init_scope(), creators([]):
            is_variable = attributes == [_VALUE]
            copies[position.proto_id] = tf.Variable(position.value_tensors()[_VALUE]) if is_variable else None
        return copies[position.proto_id]
    node = copies[position.proto_id] = Note()
    for child in position.object_proto.children:
        if (copy := _copy_of(position.create_child_position(child.node_id), copies)) is None:
            return None
        node._track_trackable(copy, child.local_name)
    return node


class NamedRestore:
    """A restore of a TF1 checkpoint through `tf.train.Checkpoint`, which goes by the variables' full names."""

    def __init__(self, coordinator: Any) -> None:
        self._coordinator = coordinator
        self.file, self.names, self.moment = coordinator.save_path, coordinator.dtype_map, coordinator.restore_uid

    def restore(self, trackable: Any) -> None:
        trackable._maybe_initialize_trackable()
        with tf.init_scope():
            trackable._name_based_attribute_restore(self._coordinator)


def _release(checkpoint: Any, node: int) -> None:
    if (trackable := checkpoint.object_by_proto_id.pop(node, None)) is not None:
        checkpoint.all_python_objects.discard(trackable)
        for child in checkpoint.object_graph_proto.nodes[node].children:
            _release(checkpoint, child.node_id)


class Note(Trackable):
    """A node without values of its own. If it has no children either, no restore waits for it."""


class Node(Trackable):
    """A node whose subclass lists its children, and hears of each restore."""

    _saved: SavedNode | None = None

    def children(self) -> dict[str, Any]:
        raise NotImplementedError

    def children_to_write(self) -> dict[str, Any]:
        """The children while a checkpoint is being written, which may have more than a SavedModel."""
        raise NotImplementedError

    def children_to_match(self) -> dict[str, Any]:
        """The children that a restore must have values for."""
        raise NotImplementedError

    def child(self, name: str) -> Any:
        raise NotImplementedError

    def restoring(self, saved: SavedNode) -> None:
        raise NotImplementedError

    def restoring_by_name(self, restore: NamedRestore) -> None:
        raise NotImplementedError

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        if save_type != SaveType.CHECKPOINT:
            return self.children()
        return self.children_to_write() if is_writing() else self.children_to_match()

    def _name_based_attribute_restore(self, checkpoint: Any) -> None:
        self._maybe_initialize_trackable()
        if self._update_uid < checkpoint.restore_uid:
            super()._name_based_attribute_restore(checkpoint)
            self.restoring_by_name(NamedRestore(checkpoint))

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        # This method is not told which checkpoint asks, but its caller has that in a local.
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next(frame for frame in frames if frame.f_code.co_name != "_lookup_dependency")
        position = caller.f_locals.get("checkpoint_position")
        is_new = position and not (self._saved and self._saved.checkpoint is position.checkpoint)
        if position and is_new and _is_loading_saved_model():
            # The template loads these values by itself, and TensorFlow would log them as lost.
            checkpoint = position.checkpoint
            checkpoint.matched_proto_ids.update(_paths_from(checkpoint.object_graph_proto.nodes, position._proto_id))
        elif is_new:
            self._maybe_initialize_trackable()
            self.restoring(saved := SavedNode(position, self._deferred_dependencies))
            self._saved = saved
        found = (cached_dependencies or {}).get(name)
        return self.child(name) if found is None else found


class Module(tf.Module):
    """A `tf.Module` that has the children of a `Node` too. A subclass names attributes that parents should skip."""

    # AutoGraph leaves this object alone; `run` has it convert the function inside.
    autograph_info__ = None
    _TF_MODULE_IGNORED_PROPERTIES: frozenset[str]

    def __init_subclass__(cls, hidden: Iterable[str] = (), **options: Any) -> None:
        super().__init_subclass__(**options)
        for method in filter(inspect.isfunction, vars(cls).values()):
            unconverted(method)
        cls._TF_MODULE_IGNORED_PROPERTIES = cls._TF_MODULE_IGNORED_PROPERTIES.union(hidden)

    def _checkpoint_node(self) -> Node:
        raise NotImplementedError

    def _start_module(self, name: str, members: Any) -> None:
        self.__dict__.update(_name=name, _members=members)

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        return {
            **Trackable._trackable_children(self, save_type, **kwargs),
            **self._checkpoint_node()._trackable_children(save_type),
        }

    def _lookup_dependency(self, name: str, *cached: Any) -> Any:
        member = self._checkpoint_node()._lookup_dependency(name, *cached)
        return super()._lookup_dependency(name) if member is None else member

    def _name_based_attribute_restore(self, checkpoint: Any) -> None:
        super()._name_based_attribute_restore(checkpoint)
        self._checkpoint_node()._name_based_attribute_restore(checkpoint)

    @property
    def _deferred_dependencies(self) -> Any:
        node = self._checkpoint_node()
        node._maybe_initialize_trackable()
        return {} if not node._saved and _is_loading_saved_model() else node._deferred_dependencies
