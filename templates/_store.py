"""What a template has recorded."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import tensorflow as tf

from . import _tf
from ._checkpoints import Checkpointed
from ._collections import Published
from ._keras import Settings, Weight
from ._paths import Paths

if TYPE_CHECKING:
    from ._scopes import Scope


@dataclasses.dataclass(eq=False)
class Entry:
    """A variable, a child template or an object from `once`."""

    value: Any
    where: str
    path: str = ""
    # Repeats of this request need no further check.
    asked: Any = None
    # The child's store, if this is a template.
    child: Store | None = None
    is_object: bool = False
    # An outside or `once` object holds the value, and will not ask for it again.
    is_kept: bool = False
    # The inner `tf.function`s whose graphs hold the value, and will not ask for it again.
    traced_in: weakref.WeakSet[Any] | None = None
    # The folders of the layers that made it, outermost first.
    folders: tuple[str, ...] = ()
    # The layer that was given it most recently.
    last_owner: weakref.ref[Any] | None = None
    is_saved_by_keras: bool = False
    is_local: bool = False
    # When the `load` or restore that gave it a value was asked for.
    restored_at: int | None = None
    # The call that made it, while that call runs.
    maker: object = None
    regularizer: Callable[[Any], Any] | None = None
    # What the Keras layer that keeps the variable says of it.
    weight: Weight | None = None
    # Gives the outside object that keeps the value.
    keeper: Callable[[], Any] | None = None
    # Objects whose ids are in the key, and that cannot say when they are freed.
    pinned: tuple[Any, ...] = ()
    # For a partition: the whole variable's shape, and this part's offset in it.
    part_of: tuple[list[int], list[int]] | None = None

    @property
    def is_variable(self) -> bool:
        return self.child is None and not self.is_object

    @property
    def is_restored(self) -> bool:
        return self.restored_at is not None

    @property
    def settings(self) -> Settings:
        if self.weight and self.is_kept:
            return self.weight.settings()
        return Settings(self.value.trainable, self.value.constraint, self.regularizer)

    def folder_under(self, prefix: str) -> str:
        """Where a child's own paths start. One with an empty name has no folder."""
        return f"{prefix}{self.path}/" if self.path else prefix

    def overwrite(self, value: Any) -> None:
        """Gives the variable a saved value: now, or in a v1 graph when it is initialized."""
        with tf.init_scope():
            assignment = type(self.value).assign(self.value, value)
            if not tf.executing_eagerly():
                _tf.set_initializer(self.value, assignment)

    def is_behind(self, moment: int) -> bool:
        """Whether no `load` or restore has set the variable at that moment or since."""
        return _tf.restored_at(self.value) < moment

    def mark_restored(self, moment: int) -> None:
        self.restored_at = moment
        _tf.mark_restored(self.value, moment)

    def note_traced_in(self, function: Any) -> None:
        if self.traced_in is None:
            self.traced_in = weakref.WeakSet()
        self.traced_in.add(function)


class Pending(Protocol):
    """Saved values that wait for their variables."""

    def moment_of(self, path: str) -> int: ...

    def value_for(self, entry: Entry, shape: tf.TensorShape | None, dtype: tf.DType | None) -> tf.Tensor | None: ...

    def __contains__(self, path: str) -> bool: ...

    def pass_to(self, child: Entry) -> None: ...

    def begin(self, store: Store) -> None: ...

    def finish(self, store: Store) -> None: ...


class PendingLoad(Pending, Protocol):
    @property
    def has_refused(self) -> bool: ...

    def let_go(self, store: Store) -> None: ...


class Store(Checkpointed):
    # Counts all that any store lists, so that a watcher can tell at once that nothing is new.
    additions = 0
    # Opened by the first call, or by `create_scope_now_`.
    scope: Scope

    def __init__(self, name: str, allow_new: bool, custom_getter: Any, unique_name: str | None) -> None:
        self.name = name
        self.allow_new = allow_new
        self.custom_getter = custom_getter
        self.unique_name = unique_name
        # The v1 graph that has the variables; None if they are eager.
        self.graph: tf.Graph | None = None
        self.built = False
        # Whether another template makes this one anew on each call, and hands it this store.
        self.is_inner = False
        self.has_failed = False
        # What a failed first call made and the function still holds.
        self.left_over: list[Entry] = []
        self.first_calls: set[object] = set()
        # Held while something is made, never for a whole call: replicas wait for each other.
        self.lock = threading.RLock()

        # Loop over copies of these: other threads add to them, and a garbage collection removes keys.
        self.by_name: dict[str, Entry] = {}
        self.by_place: dict[Any, Entry] = {}
        self.children: dict[Store, Entry] = {}
        self.members: dict[str, Entry] = {}
        # The members again, in the form in which a parent `tf.Module` finds them.
        self.module_view: list[Any] = []
        self.objects: list[Any] = []

        self.paths = Paths()
        self.folders: dict[int, str] = {}
        self.published = Published()
        self.loads: list[PendingLoad] = []
        self.has_keras_host = False
        self.has_losses = False
        self.latest_losses = threading.local()

        # Whether calls must note which objects existed before them.
        self.meets_objects = False
        # For each inner `tf.function`: where it was first traced, and its counts then.
        self.functions: weakref.WeakKeyDictionary[Any, tuple[list[str], dict[Hashable, int]]]
        self.functions = weakref.WeakKeyDictionary()
        # Places passed under several TensorFlow branches or loops in one call, and how often.
        self.skippable: dict[Hashable, int] = {}
        # Paths from a pickle, whose places the code may have lost since.
        self.unpickled: set[str] = set()
        # For a copy: the copies to call in place of the original's children.
        self.stand_ins: Callable[[], dict[Store, Any]] | None = None

    @property
    def has_scope(self) -> bool:
        return "scope" in vars(self)

    def _reachable_parts(self) -> list[Any]:
        return [self.objects]

    def take_path(self, path: str) -> str:
        return self.paths.take_numbered(path) if path in self.members else self.paths.take(path)

    def waiting(self) -> list[Pending]:
        return [*self.loads, *filter(None, [self.deferred_restore()])]

    def has_saved(self, path: str) -> bool:
        return any(path in waiting for waiting in self.waiting())

    def saved_value(self, entry: Entry, shape: tf.TensorShape, dtype: tf.DType | None) -> tf.Tensor | None:
        """The latest value that waits for an entry, which then counts as restored."""
        moments = {waiting: waiting.moment_of(entry.path) for waiting in self.waiting() if entry.path in waiting}
        for waiting in sorted(moments, key=moments.__getitem__, reverse=True):
            if (value := waiting.value_for(entry, shape, dtype)) is not None:
                entry.restored_at = moments[waiting]
                return value
        return None

    def add(self, entry: Entry) -> None:
        """Lists an entry under its path, and gives it what was saved for that path."""
        if not entry.is_variable:
            for source in self.waiting():
                source.pass_to(entry)
        elif not entry.is_restored and self.has_saved(entry.path):
            value = self.saved_value(entry, entry.value.shape, entry.value.dtype.base_dtype)
            if value is not None:
                entry.overwrite(value)
        if entry.restored_at is not None and entry.is_behind(entry.restored_at):
            # The call may update it, so nothing saved earlier, or the same again, may come after this.
            entry.mark_restored(entry.restored_at)
        self._show(entry)
        if self.built:
            self.bind_restored(entry)

    def _show(self, entry: Entry) -> None:
        self.members[entry.path] = entry
        Store.additions += 1
        if entry.child:
            self.children[entry.child] = entry
            self.module_view.append(entry.child.module_view if entry.value is entry.child else entry.value)
        elif entry.is_variable:
            self.module_view.append(entry.value)

    def variables(self, prefix: str = "", visited: set[int] | None = None) -> Iterator[tuple[str, Entry]]:
        """Each variable of this template and those under it, once, with its path."""
        visited = {id(self)} if visited is None else visited
        for path, entry in self.members.copy().items():
            if not entry.is_object and id(entry.child or entry.value) not in visited:
                visited.add(id(entry.child or entry.value))
                if entry.child:
                    yield from entry.child.variables(entry.folder_under(prefix), visited)
                else:
                    yield prefix + path, entry

    def named(self) -> dict[str, Entry]:
        """The variables of a built template by path."""
        named: dict[str, Entry] = {}
        for path, entry in self.variables() if self.built or self.first_calls or not self.has_failed else ():
            # A shared child's folder may have a name that `get_variable` uses too.
            while path in named:
                path += "_"
            named[path] = entry
        return named

    def commit(self) -> None:
        """Ends a first call that went well, unless saved values do not fit what it made."""
        for waiting in self.waiting():
            waiting.finish(self)
        self.built = True
        for load in self.loads:
            load.let_go(self)

    def discard(self, keep: Callable[[Entry], bool]) -> None:
        """Forgets entries, as if they had not been made."""
        entries = {*self.members.values(), *self.by_name.values(), *self.by_place.values()}
        dropped = {entry for entry in entries if not keep(entry)}
        tables: list[dict[Any, Entry]] = [self.by_name, self.by_place]
        for table in tables:
            for key, entry in table.copy().items():
                if entry in dropped:
                    table.pop(key, None)
        for entry in dropped:
            if entry.value is entry.child and entry.child:
                entry.child.roll_back()
                entry.child.scope.names.release(entry.child.scope.name)
            if not entry.is_variable:
                self.unbind_restored(entry)
        self.published.keep_only([entry.value for entry in entries - dropped])
        members = [entry for entry in self.members.values() if entry not in dropped]
        for view in (self.members, self.children, self.module_view):
            view.clear()
        for entry in members:
            self._show(entry)
        self.objects[:] = [entry.value for entry in entries - dropped if entry.is_object]
        self.paths.keep_only(self.members)
        for owner, folder in self.folders.copy().items():
            if folder[:-1] not in self.paths:
                self.folders.pop(owner, None)

    def roll_back(self) -> None:
        """Undoes a failed first call. An outside object has built for good, so what it keeps stays."""
        self.built, self.has_failed = False, True
        self.skippable.clear()
        self.functions.clear()
        self.discard(keep=lambda entry: entry.keeper is not None)
