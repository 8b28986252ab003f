"""Every use of private Keras API, for Keras 3 and for Keras 2 under either of its names.

Keras is never imported here: a program that has not imported it has no layers.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import wrapt

from ._tf import Role

_PACKAGES = ("keras", "tf_keras")
_KERAS_3_STATE = "keras.src.backend.common.global_state"
_KERAS_2_STATES = ("tf_keras.src.engine.base_layer_utils", "keras.src.engine.base_layer_utils", "keras.engine.base_layer_utils")
_KINDS = {
    "Layer": "layer",
    "Metric": "layer",
    "SeedGenerator": "layer",
    "BaseOptimizer": "optimizer",
    "_BaseOptimizer": "optimizer",
    "OptimizerV2": "optimizer",
    "Variable": "variable",
    "KerasVariable": "variable",
}
_ROLES = {
    ("layer", "__call__"): Role.LAYER_CALL,
    ("base_layer", "add_weight"): Role.ADD_WEIGHT,
    ("base_layer_v1", "add_weight"): Role.ADD_WEIGHT,
    ("seed_generator", "global_seed_generator"): Role.PROCESS_STATE,
}
_AUTOMATIC_NAME = re.compile(r"((?:forward_|backward_)?(.+))_(\d+)")


def role_of(module: str, function: str) -> Role | None:
    if module.partition(".")[0] not in _PACKAGES:
        return None
    return _ROLES.get((module.rpartition(".")[2], function))


def kind_of(cls: type) -> str | None:
    """Whether a class is one of Keras's layers, optimizers or variable wrappers."""
    bases = (base.__name__ for base in cls.__mro__ if base.__module__.partition(".")[0] in _PACKAGES)
    return next((_KINDS[name] for name in bases if name in _KINDS), None)


def is_keras_3(layer: Any) -> bool:
    return hasattr(layer, "_tracker")


def name_counters() -> dict[str, int]:
    """How many automatic names Keras 3 has given out, by class."""
    state = sys.modules.get(_KERAS_3_STATE)
    return dict(state.get_global_attribute("object_name_uids") or {}) if state else {}


def label(owner: Any, counters_before: dict[str, int] | None) -> tuple[str, bool]:
    """An object's name without Keras's process-wide counter, and whether the user chose it.

    For an object made during the call, `counters_before` tells "dense_3" chosen from "dense_3" counted.
    """
    name = str(getattr(owner, "name", None) or getattr(owner, "_name", None) or type(owner).__name__.lower())
    defaults = (type(owner).__name__.replace("_", "").lower(), "model")
    match = _AUTOMATIC_NAME.fullmatch(name)
    if not match or match[2].replace("_", "").lower() not in defaults:
        return name, name.replace("_", "").lower() not in defaults
    if counters_before is not None and match[1] == match[2]:
        if hasattr(owner, "_self_tracked_trackables"):
            module = next(base.__module__ for base in type(owner).__mro__ if ".engine.base_layer" in base.__module__)
            chosen = name in sys.modules[module].backend.OBSERVED_NAMES
        else:
            chosen = not counters_before.get(match[2], 0) <= int(match[3]) < name_counters().get(match[2], 0)
        if chosen:
            return name, True
    return match[1], False


class Settings(NamedTuple):
    trainable: bool
    constraint: Any
    regularizer: Any


def settings_of_wrapper(wrapper: Any) -> Callable[[], Settings]:
    """Keras 3 keeps these on its own variable class, and sets some after creation."""
    return lambda: Settings(wrapper.trainable, wrapper.constraint, wrapper.regularizer if wrapper.trainable else None)


def settings_of_add_weight(frame: FrameType) -> Callable[[], Settings]:
    """Keras 2 keeps the regularizer in a closure, and freezes layers, not variables."""
    layer, trainable, constraint, regularizer = (frame.f_locals[name] for name in ("self", *Settings._fields))
    return lambda: Settings(bool(trainable and layer.trainable), constraint, regularizer)


def holders(layer: Any) -> dict[int, tuple[Any, ...]]:
    """The sublayers that lead to each Keras 3 variable, by its id.

    Keras 3 may build a layer with variables left empty, and fill them when their layers have returned.
    """
    own = [*layer._trainable_variables, *layer._non_trainable_variables]
    found: dict[int, tuple[Any, ...]] = {}
    for inner in (*layer._layers, *layer._metrics):
        chains = holders(inner) if hasattr(inner, "_layers") else dict.fromkeys(map(id, inner.variables), ())
        found.update({key: (inner, *chain) for key, chain in chains.items()})
    found.update({id(generator.state): (generator,) for generator in layer._seed_generators})
    return found | dict.fromkeys(map(id, own), ())


def is_filled_late(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_name not in ("_deferred_initialize", "__init__"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "_deferred_initialize"


@contextlib.contextmanager
def outside_shape_inference() -> Iterator[None]:
    """Makes layers create their variables at once, which Keras 3 puts off while it infers shapes."""
    state = sys.modules.get(_KERAS_3_STATE)
    if not (state and state.get_global_attribute("symbolic_scope")):
        yield
        return
    scope = state.get_global_attribute("stateless_scope")
    state.set_global_attribute("stateless_scope", None)
    try:
        yield
    finally:
        state.set_global_attribute("stateless_scope", scope)


# Keras has no hook for "a layer is being called". Each version notes it in one thread-local
# object, and a proxy in that object's place passes the news on.


class _WatchedNameScopes(wrapt.ObjectProxy):
    def append(self, scope: Any) -> None:
        self.__wrapped__.append(scope)
        if hasattr(scope.caller, "_losses"):
            self._self_notify(scope.caller)

    def innermost_layer(self) -> Any:
        return next((scope.caller for scope in reversed(self) if hasattr(scope.caller, "_losses")), None)


class _WatchedCallContext(wrapt.ObjectProxy):
    def enter(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        self._self_notify(layer)
        return self.__wrapped__.enter(layer, *args, **kwargs)

    def innermost_layer(self) -> Any:
        return self.layer


def watch_layers(notify: Callable[[Any], None]) -> Any:
    """Has this thread's layer calls reported to `notify`, and returns the layer now running."""
    running = None
    if state := sys.modules.get(_KERAS_3_STATE):
        scopes = getattr(state.GLOBAL_STATE_TRACKER, "name_scope_stack", None)
        if type(scopes) is not _WatchedNameScopes:
            scopes = state.GLOBAL_STATE_TRACKER.name_scope_stack = _WatchedNameScopes(scopes or [])
            scopes._self_notify = notify
        if scopes:
            running = scopes.innermost_layer()
    for name in _KERAS_2_STATES:
        if state := sys.modules.get(name):
            context = state.call_context()
            if type(context) is not _WatchedCallContext:
                context = state._call_context.call_context = _WatchedCallContext(context)
                context._self_notify = notify
            if context.in_call:
                running = context.innermost_layer()
    return running


def added_losses(layer: Any) -> list[list[Any]]:
    """The lists to which a layer's own `add_loss` and activity regularizer append."""
    return [layer._losses] if is_keras_3(layer) else [layer._eager_losses, layer._losses]
