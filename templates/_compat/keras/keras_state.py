"""Keras's state for each thread: the layer that is running, and the names that it has given out."""

import collections
import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Container, Iterator
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf
import wrapt

from ..._numbering import split_number
from ..libraries import is_named_by_graph, is_placeholder_class
from ..tf import tf_graphs
from .keras_layers import name_of

_KERAS_3_STATE = "keras.src.backend.common.global_state"
_KERAS_3_CONFIG = "keras.src.backend.config"
_KERAS_2_STATES = (
    "tf_keras.src.engine.base_layer_utils",
    "keras.src.engine.base_layer_utils",
    "keras.engine.base_layer_utils",
)


def label(owner: Any, counted: Container[int] | None = None) -> tuple[str, bool]:
    """An object's name without Keras's process-wide counter, and whether the user chose it.

    `counted` has the ids of the names that Keras made up during a call. For an object that was made in that call,
    they tell a "dense_3" that was chosen from one that was counted.
    """
    name = name_of(owner)
    if is_named_by_graph(owner):
        name = _without_graph_numbers(name, owner)
    own = type(owner).__name__.replace("_", "").lower()
    defaults = (own, "model", f"private{own}")  # The last is Keras 2's for a class whose name starts with "_".
    base, number = split_number(name)
    stem = base.removeprefix("forward_").removeprefix("backward_")  # The two layers of a `Bidirectional`.
    if not number or stem.replace("_", "").lower() not in defaults:
        return name, name.replace("_", "").lower() not in defaults
    is_chosen = counted is not None and base == stem and id(name) not in counted and _is_watched()
    return (name, True) if is_chosen else (base, False)


def _without_graph_numbers(name: str, owner: Any) -> str:
    """A `Chain` is named after its bijectors, as in "chain_of_exp_of_exp_1". A number that the user wrote stays."""
    if not re.search(r"_\d", name):
        return name
    given = {getattr(part, "parameters", {}).get("name") for part in (owner, *owner.submodules)}
    kept = sorted((re.escape(text) for text in given if isinstance(text, str) and text), key=len, reverse=True)
    return re.sub(rf"({'|'.join(kept) or '(?!)'})|_\d+", lambda match: match[1] or "", name)


def _is_watched() -> bool:
    """False if Keras has been imported, or its session cleared, since the running call began."""
    keras_3, keras_2 = _states(len(sys.modules))
    tables = [module.backend.PER_GRAPH_OBJECT_NAME_UIDS for module in keras_2]
    tables += [keras_3.get_global_attribute("object_name_uids")] if keras_3 else []
    return all(type(table) in (_WatchedCounters, _WatchedGraphs) for table in tables)


def _is_inferring_shapes(state: Any) -> bool:
    # Keras before 3.5 has no symbolic scope.
    names = (str(getattr(graph, "name", "")) for graph in tf_graphs.enclosing_graphs())
    return bool(state.get_global_attribute("symbolic_scope")) or any(name.startswith("scratch_graph") for name in names)


def is_in_stateless_call() -> bool:
    state = sys.modules.get(_KERAS_3_STATE)
    return bool(state and state.get_global_attribute("stateless_scope") and not _is_inferring_shapes(state))


@contextlib.contextmanager
def outside_shape_inference() -> Iterator[None]:
    """Makes layers create their variables at once, which Keras 3 puts off while it infers shapes."""
    state = sys.modules.get(_KERAS_3_STATE)
    if not (state and _is_inferring_shapes(state)):
        yield
        return
    scope = state.get_global_attribute("stateless_scope")
    state.set_global_attribute("stateless_scope", None)
    try:
        yield
    finally:
        state.set_global_attribute("stateless_scope", scope)


class Watcher(NamedTuple):
    """Keras has no hooks for these events, so proxies in place of its state report them."""

    layer_called: Callable[[Any], None]
    name_counted: Callable[[str, FrameType], None]
    other_backend_used: Callable[[str], None]


def _watched(cls: type, state: Any, watcher: Watcher) -> Any:
    proxy = cls(state)
    proxy._self_watcher = watcher
    return proxy


class _WatchedCounters(wrapt.ObjectProxy):
    """Stands in for the counters behind automatic names."""

    def __setitem__(self, key: Any, count: int) -> None:
        self.__wrapped__[key] = count
        caller = sys._getframe(1)
        if name := caller.f_locals.get("unique_name") or caller.f_locals.get("proposed_name"):
            self._self_watcher.name_counted(name, caller)


class _WatchedGraphs(wrapt.ObjectProxy):
    """Stands in for Keras 2's table of the counters of each graph."""

    def get(self, graph: Any, default: Any = None) -> Any:
        counters = self.__wrapped__.setdefault(graph, collections.defaultdict(int))
        return _watched(_WatchedCounters, counters, self._self_watcher)


class _WatchedNameScopes(wrapt.ObjectProxy):
    """Stands in for Keras 3's stack of name scopes, to which each layer adds itself as it is called."""

    def append(self, scope: Any) -> None:
        self.__wrapped__.append(scope)
        try:
            if hasattr(scope.caller, "_losses"):
                self._self_watcher.layer_called(scope.caller)
        except BaseException:
            self.__wrapped__.pop()  # The scope fails to open, so Keras will not close it.
            raise

    def innermost_layer(self) -> Any:
        return next((scope.caller for scope in reversed(self) if hasattr(scope.caller, "_losses")), None)


class _OtherBackendScopes(_WatchedNameScopes):
    """TensorFlow never hears of another backend's variable, but each one reads this stack for its path."""

    def append(self, scope: Any) -> None:
        self._self_watcher.other_backend_used(sys.modules[_KERAS_3_CONFIG].backend())
        self.__wrapped__.append(scope)

    def __iter__(self) -> Iterator[Any]:
        self._self_watcher.other_backend_used(sys.modules[_KERAS_3_CONFIG].backend())
        return iter(self.__wrapped__)


class _WatchedCallContext(wrapt.ObjectProxy):
    """Stands in for Keras 2's call context, which each layer enters as it is called."""

    _self_entering: Any = None  # The context that the layer is about to enter.

    def enter(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        self._self_entering = self.__wrapped__.enter(layer, *args, **kwargs)
        try:
            self._self_watcher.layer_called(layer)
            return self._self_entering
        finally:
            self._self_entering = None


class LayerEntry:
    """A layer that is about to build or run. Make it while `Watcher.layer_called` reports that layer."""

    def __init__(self) -> None:
        proxy: Any = sys._getframe(1)
        while proxy.f_code not in (_WatchedNameScopes.append.__code__, _WatchedCallContext.enter.__code__):
            proxy = proxy.f_back
        self._is_keras_3 = proxy.f_code.co_name == "append"
        self.frame: FrameType = proxy.f_back.f_back if self._is_keras_3 else proxy.f_back
        holder, name = ("scope", "_tf_name_scope") if self._is_keras_3 else ("self", "_self_entering")
        self._context = getattr(proxy.f_locals[holder], name)
        if type(self._context) is not _LayerContext:
            self._context = _LayerContext(self._context, self.frame)
            setattr(proxy.f_locals[holder], name, self._context)

    @property
    def is_call(self) -> bool:
        """False if the layer only builds. Keras 3 does that in `__call__` too, before it has a call context."""
        return self.frame.f_code.co_name == "__call__" and "call_context" in self.frame.f_locals

    @property
    def arguments(self) -> list[Any]:
        """Those of the call, by position and by name."""
        return [self.frame.f_locals.get(name) for name in ("inputs", "args", "kwargs")]

    def name_ops(self, name: str) -> None:
        """Puts the layer's ops under this name. Unlike Keras 3's own, it gets no number if it is used again."""
        scope = unnumbered_scope(name)
        if self._is_keras_3:
            self._context.inner = tf.name_scope(scope)
        elif self.is_call and not has_variable_scope(layer := self.frame.f_locals["self"]):
            restore = functools.partial(vars(layer).pop, "_name_scope", None)
            vars(layer)["_name_scope"] = lambda: (restore(), scope)[1]
            self.on_exit(lambda _: restore())

    def on_exit(self, action: Callable[[Any], object]) -> None:
        """Has `action` called with the layer's output, or with None if the layer fails or only infers shapes."""
        self._context.actions.append(action)


def unnumbered_scope(name: str) -> str:
    """What to give `tf.name_scope` for `name` under the current scope, so that it adds no number."""
    return f"{tf.get_current_name_scope()}/{name}/".lstrip("/")


class _LayerContext:
    """Stands in for the context that one call of a layer runs in."""

    def __init__(self, inner: Any, frame: FrameType) -> None:
        self.inner, self._frame = inner, frame
        self.actions: list[Callable[[Any], object]] = []

    def __enter__(self) -> Any:
        return self.inner.__enter__()

    def __exit__(self, *error: Any) -> None:
        self.inner.__exit__(*error)
        output = self._frame.f_locals.get("outputs") if self.actions and error[0] is None else None
        # The frame refers to this object, and a cycle would keep its tensors.
        del self._frame
        for action in self.actions:
            action(None if _is_placeholder(output) else output)


def _is_placeholder(output: Any) -> bool:
    if isinstance(output, (list, tuple, dict)):
        return any(map(_is_placeholder, output.values() if isinstance(output, dict) else output))
    return is_placeholder_class(type(output))


def has_variable_scope(layer: Any) -> bool:
    """Whether it is one of TF1's layers, which run in a variable scope of their own."""
    return vars(layer).get("_current_scope") is not None


def watch_layers(watcher: Watcher) -> Any:
    """Has this thread's layers reported to `watcher`, and returns the layer that is now running.

    `stateless_call` runs a layer without saying which. Then its scope is returned.
    """
    running = None
    keras_3, keras_2 = _states(len(sys.modules))
    if keras_3:
        state = vars(keras_3.GLOBAL_STATE_TRACKER)
        if not isinstance(scopes := state.get("name_scope_stack"), _WatchedNameScopes):
            cls = _WatchedNameScopes if sys.modules[_KERAS_3_CONFIG].backend() == "tensorflow" else _OtherBackendScopes
            scopes = state["name_scope_stack"] = _watched(cls, scopes or [], watcher)
            counters = state.get("object_name_uids") or collections.defaultdict(int)
            state["object_name_uids"] = _watched(_WatchedCounters, counters, watcher)
        if scopes:
            running = scopes.innermost_layer()
        if running is None and state.get("stateless_scope") and is_in_stateless_call():
            running = state["stateless_scope"]
    for module in keras_2:
        if type(context := vars(module._call_context).get("call_context")) is not _WatchedCallContext:
            context = module._call_context.call_context = _watched(_WatchedCallContext, module.call_context(), watcher)
            if type(graphs := module.backend.PER_GRAPH_OBJECT_NAME_UIDS) is not _WatchedGraphs:
                module.backend.PER_GRAPH_OBJECT_NAME_UIDS = _watched(_WatchedGraphs, graphs, watcher)
        if context.__wrapped__.in_call:
            running = context.layer
    return running


@functools.lru_cache(maxsize=1)
def _states(modules_imported: int) -> tuple[Any, list[Any]]:
    """The modules in which the Keras versions in use keep their state."""
    return sys.modules.get(_KERAS_3_STATE), [sys.modules[name] for name in _KERAS_2_STATES if name in sys.modules]


def training_argument(function: Any) -> dict[str, Any]:
    """`training` as the running layer got it, if `function` takes it. Keras passes it only to layers."""
    state = sys.modules.get(_KERAS_3_STATE)
    contexts = [state and state.get_global_attribute("current_call_ctx")]
    contexts += [sys.modules[name].call_context() for name in _KERAS_2_STATES if name in sys.modules]
    for context in contexts:
        if (training := getattr(context, "training", None)) is not None:
            return {"training": training} if "training" in inspect.signature(function).parameters else {}
    return {}


def fill_abandoned_variables() -> None:
    """Keras 3 fills some variables late. If that fails it keeps the list, and each later layer fails on it too."""
    state = sys.modules.get(_KERAS_3_STATE)
    if state and not state.get_global_attribute("stateless_scope"):
        waiting = state.get_global_attribute("uninitialized_variables") or []
        state.set_global_attribute("uninitialized_variables", [])
        for variable in waiting:
            if variable._value is None:
                with tf.init_scope(), tf_graphs.creators([]):
                    variable._deferred_initialize()
