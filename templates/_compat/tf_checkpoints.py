"""Checkpoint nodes with children of any name. Keys such as "a/b/w" cannot be attributes."""

import inspect
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.trackable.base import Trackable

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


class SavedNode:
    """One node of a checkpoint that is being restored. Its children wait until there are objects for them."""

    def __init__(self, position: Any, waiting: dict[str, list[Any]]) -> None:
        self.checkpoint = position.checkpoint
        self.names = [child.local_name for child in position.object_proto.children]
        self._position, self._waiting = position, waiting
        self._bound: dict[str, list[Any]] = {}

    def address(self) -> tuple[str, str]:
        """The checkpoint's file, and the names that lead to this node in it."""
        nodes, paths = self.checkpoint.object_graph_proto.nodes, {0: ""}
        for node in (pending := [0]):
            for child in nodes[node].children:
                if child.node_id not in paths:
                    paths[child.node_id] = f"{paths[node]}/{child.local_name}"
                    pending.append(child.node_id)
        return self.checkpoint.save_path_string, paths[self._position.proto_id][1:]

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
        self._bound[name] = self._waiting.pop(name, []) or self._bound.get(name, [])
        child._maybe_initialize_trackable()
        for position in reversed(self._bound.pop(name) if isinstance(child, tf.Variable) else self._bound[name]):
            position.restore(child)

    def unbind(self, name: str, is_gone: bool) -> None:
        """Has a child wait again. If its object is gone, another may take its place."""
        for position in self._bound.pop(name, []):
            self._waiting.setdefault(name, []).append(position)
            if is_gone:
                _release(position.checkpoint, position.proto_id)


def _release(checkpoint: Any, node: int) -> None:
    if (trackable := checkpoint.object_by_proto_id.pop(node, None)) is not None:
        checkpoint.all_python_objects.discard(trackable)
        for child in checkpoint.object_graph_proto.nodes[node].children:
            _release(checkpoint, child.node_id)


class Note(Trackable):
    """A node without values. Its name is all that it says, and no restore waits for it."""


class Node(Trackable):
    """A node whose subclass lists its children, and hears of each restore."""

    _saved: SavedNode | None = None

    def children(self) -> dict[str, Any]:
        raise NotImplementedError

    def children_to_write(self) -> dict[str, Any]:
        """The children while a checkpoint is being written, which may have more than a SavedModel."""
        raise NotImplementedError

    def child(self, name: str) -> Any:
        raise NotImplementedError

    def restoring(self, saved: SavedNode) -> None:
        raise NotImplementedError

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        return self.children_to_write() if is_writing() else self.children()

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        # This method is not told which checkpoint asks, but its caller has that in a local.
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next(frame for frame in frames if frame.f_code.co_name != "_lookup_dependency")
        position = caller.f_locals.get("checkpoint_position")
        if position and not (self._saved and self._saved.checkpoint is position.checkpoint):
            self._maybe_initialize_trackable()
            self.restoring(saved := SavedNode(position, self._deferred_dependencies))
            self._saved = saved
        return self.child(name) if cached_dependencies is None else cached_dependencies.get(name)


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
            **self._checkpoint_node()._trackable_children(),
        }

    def _lookup_dependency(self, name: str, *cached: Any) -> Any:
        member = self._checkpoint_node()._lookup_dependency(name, *cached)
        return super()._lookup_dependency(name) if member is None else member

    @property
    def _deferred_dependencies(self) -> Any:
        node = self._checkpoint_node()
        node._maybe_initialize_trackable()
        return node._deferred_dependencies
