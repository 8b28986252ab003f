"""A store's part in `tf.train.Checkpoint`: one child for each path, restored early or late."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from . import _keras, _tf
from ._errors import TemplateError, refusal
from ._reach import CODE, Reach

if TYPE_CHECKING:
    from ._paths import Paths
    from ._store import Entry, PendingLoad, Store

_VALUE = "VARIABLE_VALUE"


class Checkpointed(_tf.Trackable):
    name: str
    built: bool
    graph: tf.Graph | None
    members: dict[str, Entry]
    paths: Paths
    loads: list[PendingLoad]
    _restore: DeferredRestore | None = None

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        if (
            not self.built
            and (self.loads or (self._restore and self._restore.has_values()))
            and _tf.is_writing_checkpoint()
        ):
            raise refusal(
                self.name,
                "saved values are waiting for its first call, and this checkpoint would lack them. "
                "Call it or build(...) it before saving.",
            )
        return {path: child for entry in list(self.members.values()) for path, child in _trackables(entry).items()}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        position = _tf.position_being_restored()
        if position and not (self._restore and self._restore.checkpoint is position.checkpoint):
            restore = DeferredRestore(self, position)
            if self.built:
                restore.finish(self)
            self._restore, self.loads = restore, [load for load in self.loads if not load.has_refused]
        if cached_dependencies is not None:
            return cached_dependencies.get(name)
        entry = self.members.get(name) or self.members.get(name.rpartition("/")[0])
        return _trackables(entry).get(name) if entry else None

    def deferred_restore(self) -> DeferredRestore | None:
        return self._restore

    def bind_restored(self, entry: Entry | None = None) -> None:
        """Tells a restore that its objects have come, which brings in optimizer slots too.

        For variables this cannot be undone, so it waits until the first call has succeeded.
        """
        self._maybe_initialize_trackable()
        for member in [entry] if entry else list(self.members.values()):
            if member.child and member.value is member.child and member.child.built:
                member.child.bind_restored()
            if self._restore:
                self._restore.bind(member)

    def unbind_restored(self, entry: Entry) -> None:
        if self._restore:
            self._restore.unbind(entry)


class DeferredRestore:
    """A checkpoint's values for the members that a template has yet to make."""

    def __init__(self, owner: Checkpointed, position: Any) -> None:
        owner._maybe_initialize_trackable()
        self.checkpoint = position.checkpoint
        self._name = owner.name
        self._saved = [child.local_name for child in position.object_proto.children]
        self._waiting: dict[str, list[Any]] = owner._deferred_dependencies
        self._bound: dict[str, list[Any]] = {}

    def __contains__(self, path: str) -> bool:
        return bool(self._waiting.get(path))

    def has_values(self) -> bool:
        return any(self._waiting.values())

    def _latest(self, path: str) -> Any:
        return max(self._waiting[path], key=lambda position: position.restore_uid)

    def moment_of(self, path: str) -> int:
        return self._latest(path).restore_uid

    def value_for(self, entry: Entry, shape: tf.TensorShape | None, dtype: tf.DType | None) -> tf.Tensor | None:
        # A v1 graph restores through ops, which the user runs.
        if entry.path not in self or not tf.compat.v1.executing_eagerly_outside_functions():
            return None
        position = self._latest(entry.path)
        if not any(attribute.name == _VALUE for attribute in position.object_proto.attributes):
            return None
        with tf.init_scope():
            value = position.value_tensors()[_VALUE]
            if entry.part_of and value.shape != shape:
                value = tf.slice(value, entry.part_of[1], shape)
        if not value.shape.is_compatible_with(shape) or dtype not in (None, value.dtype):
            raise refusal(
                self._name,
                f"the checkpoint has {entry.path!r} as {value.dtype.name} {value.shape}, but {entry.where} asks for "
                f"{(dtype or value.dtype).name} {shape}. Restore a checkpoint of this model.",
            )
        return value

    def pass_to(self, child: Entry) -> None:
        self.bind(child)

    def begin(self, store: Store) -> None:
        """Serves what a failed call left with the function, before the retry uses it."""
        for entry in store.left_over:
            if entry.path in self and entry.is_behind(self.moment_of(entry.path)):
                # The retry may make it anew, with another shape.
                with contextlib.suppress(TemplateError):
                    if (value := self.value_for(entry, entry.value.shape, entry.value.dtype.base_dtype)) is not None:
                        entry.overwrite(value)
                        entry.mark_restored(self.moment_of(entry.path))

    def finish(self, store: Checkpointed | Store) -> None:
        store.paths.check_numbering(self._name, store._trackable_children(), self._saved)

    def bind(self, entry: Entry) -> None:
        for path, trackable in _trackables(entry).items():
            self._bound[path] = self._waiting.pop(path, []) or self._bound.get(path, [])
            trackable._maybe_initialize_trackable()
            for position in reversed(self._bound.pop(path) if entry.is_variable else self._bound[path]):
                position.restore(trackable)

    def unbind(self, entry: Entry) -> None:
        """Has the saved values wait again, for the retry of a failed call."""
        for path in _trackables(entry):
            for position in self._bound.pop(path, []):
                self._waiting.setdefault(path, []).append(position)
                if entry.is_object or entry.value is entry.child:
                    _release(position.checkpoint, position.proto_id)


def _release(checkpoint: Any, node: int) -> None:
    if (trackable := checkpoint.object_by_proto_id.pop(node, None)) is not None:
        checkpoint.all_python_objects.discard(trackable)
        for child in checkpoint.object_graph_proto.nodes[node].children:
            _release(checkpoint, child.node_id)


def _trackables(entry: Entry) -> dict[str, Any]:
    if not entry.is_object:
        return {entry.path: entry.value}
    if isinstance(entry.value, _tf.Trackable) and not _keras.kind_of(type(entry.value)):
        return {entry.path: entry.value}
    # Its variables have paths of their own. That leaves what it holds besides: lookup tables.
    parts = Reach([entry.value], without=CODE).everything()
    resources = [part for part in parts if issubclass(type(part), tf.saved_model.experimental.TrackableResource)]
    return {f"{entry.path}/resource_{index}": resource for index, resource in enumerate(resources)}
