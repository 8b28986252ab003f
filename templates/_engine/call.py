"""The state of one running call, and `Plugin`, through which features take part in it."""

from __future__ import annotations

import collections
import enum
import functools
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from .._compat.tf.tf_graphs import SCOPE
from .._errors import TemplateError, refusal
from .._frames.heap_walk import Reach
from .._frames.object_ages import Ages
from .._frames.stack import location
from .._state.entries import Entry, Key, VariableEntry
from .._state.store import Store
from .pass_counts import Passes

T = TypeVar("T")


class Plugin:
    """A feature's part in a call. It overrides the hooks that it needs. A call without plugins pays nothing.

    A plugin joins a call in one of four ways: it is passed to `run`; it is attached to the template's store;
    the calling template has it, and it is inherited; or its class is in `KERAS_PLUGINS`.
    """

    is_inherited = False  # Whether it also joins the calls of the templates that this call calls.
    needs_python = False  # Whether compiled children must run their functions, and not their graphs.

    def start(self, call: Call) -> None:
        """Called as it joins the call."""

    def stand_in_for(self, child: Store) -> Callable[..., Any] | None:
        """Another template to call in place of a child."""

    def unrecorded(self, call: Call, key: Key, path: str, frame: FrameType) -> Entry | None:
        """Called before something new is made at about this path. It may give an entry to use instead, or refuse."""

    def keeping(self, call: Call, value: Any) -> None:
        """Called with what the factory of `once` has returned. It may refuse."""

    def hand_out(self, call: Call, entry: VariableEntry, value: Any) -> Any:
        """What the function gets for a variable."""
        return value

    def layer_called(self, call: Call, layer: Any) -> None:
        """Called before a Keras layer builds or runs in the call."""

    def succeeded(self, call: Call) -> None:
        """Called when the function has returned, while the call is still the running one."""

    def returned(self, call: Call, template: Any, result: Any) -> None:
        """Called after that, in the caller's context."""


# Features add to these on import. The classes join each first call, and each call that a Keras layer makes.
# Those that have `layer_called` also join any other call, as soon as it calls a layer.
KERAS_PLUGINS: list[type[Plugin]] = []
LAYER_HOOKS: list[Callable[[Call, Any], None]] = []  # A plugin's `layer_called` for features that need no other hook.
BEFORE_FIRST_CALLS: list[Callable[[], None]] = []


class Mode(enum.Enum):
    """What becomes of the variables that are made at the moment."""

    RECORD = enum.auto()
    SCRATCH = enum.auto()  # Under `scratch()`: they are not recorded.
    KEEP = enum.auto()  # In the factory of `once`: its object keeps them.


class Phase(enum.IntEnum):
    """The steps of a call's end, in order. They run whether the function has returned or failed."""

    UNHOOK = 0  # Stop watching, and put back what was changed in TensorFlow and Keras.
    SETTLE = 1  # Decide who keeps what was made, and take over what layers have decided.
    CHECK = 2  # Refuse what only the whole call shows.
    RELEASE = 3  # Let other threads make things.


_PHASES = tuple(Phase)


class Call:
    """One call of a template. Most calls change no default, and setting each would cost more than entering."""

    frame: FrameType | None = None  # The frame of `run`, at which walks of the stack stop.
    parent: Call | None = None  # The call of the template that calls this one.
    is_threads_first = False  # Whether the parent runs in another thread, as for a replica.
    is_first = False  # Whether the template was unbuilt when the call began.
    graph: Any = None  # The graph that it is traced in. None if it is eager.
    mode = Mode.RECORD
    has_used_scratch = False
    refused: TemplateError | None = None  # A request's refusal. It ends the call, even if a library has caught it.
    layer: Any = None  # The innermost Keras layer that was running when the call began.
    plugins: tuple[Plugin, ...] = ()  # The features that take part in it.
    _handing: tuple[Plugin, ...] = ()  # Those of them that have a say in what the function gets for a variable.
    has_keras_plugins = False  # Whether those of `KERAS_PLUGINS` have joined.
    endings: list[collections.deque[Callable[[], object]]] | None = None  # What is left for each phase of its end.
    parts: dict[Any, Any] | None = None  # What other modules note during the call: see `part`.

    def __init__(self, store: Store, roots: tuple[Any, ...], scopes: Any = None) -> None:
        self.store = store
        self.roots = roots  # The function, its arguments and its keyword arguments.
        self.scopes = scopes  # Where this thread keeps its current variable scope.
        self.ages = running.ages  # Those of its own thread.
        self.passes = Passes()  # How often each place and name has been passed.

    @property
    def scope(self) -> Any:
        return self.scopes[SCOPE]

    @property
    def instance(self) -> object:
        """The `self` of the template's function, if that is a method."""
        function = self.roots[0]
        return getattr(getattr(function, "func", function), "__self__", None)

    def part(self, cls: type[T]) -> T:
        """The call's one instance of `cls`, made on first use. If that is a plugin, it joins the call."""
        if self.parts is None:
            self.parts = {}
        if (part := self.parts.get(cls)) is None:
            part = self.parts[cls] = cls()
            if isinstance(part, Plugin):
                self.attach(part)
        return part

    def attach(self, plugin: Plugin) -> None:
        if plugin not in self.plugins:
            self.plugins += (plugin,)
            if type(plugin).hand_out is not Plugin.hand_out:
                self._handing += (plugin,)
            plugin.start(self)

    def attach_keras_plugins(self) -> None:
        self.has_keras_plugins = True
        for cls in KERAS_PLUGINS:
            if self.layer is not None or self.is_first or cls.layer_called is not Plugin.layer_called:
                self.part(cls)

    def join(self, parent: Call, in_same_thread: bool) -> None:
        self.parent, self.is_threads_first = parent, not in_same_thread
        for plugin in parent.plugins:
            if plugin.is_inherited:
                self.attach(plugin)

    def folder_of(self, owner: object) -> str | None:
        """The folder of a layer's variables: the one that it was given, or that of the variables that it got."""
        return self.store.paths.folder_of(owner) or self.part(_Folders).get(id(owner), (None, None))[1]

    def note_folder(self, layer: object, folder: str) -> None:
        self.part(_Folders)[id(layer)] = (layer, folder)

    def hand_out(self, entry: VariableEntry) -> Any:
        value = entry.value
        for plugin in self._handing:
            value = plugin.hand_out(self, entry, value)
        return value

    def ancestors(self) -> Iterator[Call]:
        call = self.parent
        while call:
            yield call
            call = call.parent

    def thread_is_foreign(self) -> bool:
        call = running.call
        while call and call is not self:
            call = None if call.is_threads_first else call.parent
        return call is None

    def at_end(self, phase: Phase, action: Callable[..., object], *arguments: Any) -> None:
        if self.endings is None:
            self.endings = [collections.deque() for _ in _PHASES]
        self.endings[phase].append(functools.partial(action, *arguments))

    def finish(self) -> None:
        """Does what was left for the end of the call: all of it, also if a part fails."""
        failure = None
        while actions := next(filter(None, self.endings or ()), None):
            try:
                actions[0]()
            except Exception as error:
                failure = failure or error
            actions.popleft()  # Only now, so that Ctrl-C leaves it to be done.
        if failure:
            raise failure

    def is_making(self, entry: Entry) -> None:
        entry.making_call = self
        self.at_end(Phase.SETTLE, setattr, entry, "making_call", None)

    def holds(self, holder: object, item: object) -> bool:
        """Whether `item` can be reached from `holder`. It is for the call's end, when nothing changes any more."""
        return item in self.part(_Walks).setdefault(id(holder), Reach([holder]))

    def has_kept(self, item: object) -> bool:
        """The same for the function and its arguments, which is all that the next call can reach."""
        return self.holds(self.roots, item)

    def refuse_unless_kept(self, item: object, error: TemplateError) -> None:
        """For something that is harmless if the function stores it, and so does not make it again."""
        self.at_end(Phase.CHECK, lambda: self.has_kept(item) or _raise(error))

    def counted_names(self) -> dict[int, str]:
        """The names that Keras has made up since the outermost call began, by id."""
        return self.parent.counted_names() if self.parent else self.part(_CountedNames)

    def is_older_than(self, item: object) -> bool:
        return self.ages.is_newer(item, self)

    def is_outside(self, owner: object) -> bool:
        """Whether an object was there before the call, or belongs to `once`."""
        if id(owner) not in (known := self.part(_Ages)):
            objects = self.store.objects
            is_old = not self.is_older_than(owner)
            # Only a `once` object that is itself new can hold a new object.
            is_kept = not is_old and objects and self.is_older_than(objects[-1]) and self.is_from_once(owner)
            known[id(owner)] = (owner, bool(is_old or is_kept))
        return known[id(owner)][1]

    def is_argument(self, item: object) -> bool:
        """Whether it was passed in, or is a part of something that was."""
        return item in Reach([self.roots[1:]], within=lambda _, part: type(part) is not Store)

    def is_from_once(self, owner: object) -> bool:
        return bool(self.store.objects) and owner in self.part(_OnceObjects).of(self.store)

    def is_made_by_a_parent(self, owner: object) -> bool:
        if self.parent is None or self.is_from_once(owner):
            return False
        return not self.parent.is_outside(owner) or self.parent.is_made_by_a_parent(owner)

    def refuse(self, problem: str) -> TemplateError:
        return refusal(self.store.name, problem)

    def refuse_at_end(self, problem: str) -> None:
        """For places that an exception must not pass through, such as TensorFlow's callbacks."""
        self.at_end(Phase.CHECK, _raise, self.refuse(problem))

    def where(self, frame: FrameType | None) -> str:
        return location(frame, self.frame)


def _raise(error: Exception) -> bool:
    raise error


class _Walks(dict[int, Reach]):
    """See `Call.holds`."""


class _CountedNames(dict[int, str]):
    """See `Call.counted_names`."""


class _Folders(dict[int, tuple[object, str]]):
    """See `Call.folder_of`."""


class _Ages(dict[int, tuple[object, bool]]):
    """The answers of `is_outside`, by id, each with its object."""


class _OnceObjects:
    """One walk from a template's `once` objects, started again when there is another."""

    _count = 0

    def of(self, store: Store) -> Reach:
        if self._count != len(store.objects):
            self._count, self._reach = len(store.objects), Reach([store])
        return self._reach


class _Running(threading.local):
    """The innermost call in this thread."""

    call: Call | None = None

    def __init__(self) -> None:
        self.ages = Ages()


running = _Running()


def current_call(what: str) -> Call:
    if running.call is None:
        raise TemplateError(f"{what} works only inside a template. Decorate the function that uses it with @template.")
    return running.call
