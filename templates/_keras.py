"""Every use of private Keras API, for Keras 3 and for Keras 2 under either of its names.

`tests/test_private_api.py` fails when a release moves one.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf
import wrapt

from . import _tf
from ._tf import Role

Counters = dict[tuple[Any, str], int]

_PACKAGES = ("keras", "tf_keras")
_KERAS_3_STATE = "keras.src.backend.common.global_state"
_KERAS_2_STATES = (
    "tf_keras.src.engine.base_layer_utils",
    "keras.src.engine.base_layer_utils",
    "keras.engine.base_layer_utils",
)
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
    ("engine.sequential", "call"): Role.LAYER_CALL,
    ("base_layer", "add_weight"): Role.ADD_WEIGHT,
    ("base_layer_v1", "add_weight"): Role.ADD_WEIGHT,
    ("seed_generator", "global_seed_generator"): Role.BOOKKEEPING,
    ("base_rnn", "reset_states"): Role.RNN_STATE,
    ("base_conv_rnn", "reset_states"): Role.RNN_STATE,
    ("training", "_init_batch_counters"): Role.BOOKKEEPING,
    ("training", "_configure_steps_per_execution"): Role.BOOKKEEPING,
}
_AUTOMATIC_NAME = re.compile(r"((?:forward_|backward_)?(.+))_(\d+)")


def role_of(module: str, function: str) -> Role | None:
    if module.partition(".")[0] not in _PACKAGES:
        return None
    return next((role for (end, name), role in _ROLES.items() if name == function and module.endswith(f".{end}")), None)


def kind_of(cls: type) -> str | None:
    """Whether a class is one of Keras's layers, optimizers or variable wrappers."""
    bases = (base.__name__ for base in cls.__mro__ if base.__module__.partition(".")[0] in _PACKAGES)
    return next((_KINDS[name] for name in bases if name in _KINDS), None)


def is_layer(item: object) -> bool:
    return kind_of(type(item)) == "layer" and hasattr(item, "_losses")


def is_engine_of(outer: object, inner: object) -> bool:
    """A Keras 3 `Sequential` builds its layers itself, and calls them through a functional model."""
    return getattr(outer, "__dict__", {}).get("_functional") is inner


def is_keras_3(layer: Any) -> bool:
    return hasattr(layer, "_tracker")


def name_counters() -> Counters:
    """How many automatic names Keras has given out, by class. Keras 2 counts in each graph."""
    state = sys.modules.get(_KERAS_3_STATE)
    uids = (state and state.get_global_attribute("object_name_uids")) or {}
    counters: Counters = {(None, name): count for name, count in uids.items()}
    for module in filter(None, map(sys.modules.get, _KERAS_2_STATES)):
        for graph in _tf.enclosing_graphs():
            uids = module.backend.PER_GRAPH_OBJECT_NAME_UIDS.get(graph, {})
            counters.update({((module, id(graph)), key[-1]): count for key, count in uids.copy().items()})
    return counters


def label(owner: Any, counters_before: Counters | None) -> tuple[str, bool]:
    """An object's name without Keras's process-wide counter, and whether the user chose it.

    For an object made during the call, `counters_before` tells "dense_3" chosen from "dense_3" counted.
    """
    name = str(getattr(owner, "name", None) or getattr(owner, "_name", None) or type(owner).__name__.lower())
    defaults = (type(owner).__name__.replace("_", "").lower(), "model")
    match = _AUTOMATIC_NAME.fullmatch(name)
    if not match or match[2].replace("_", "").lower() not in defaults:
        return name, name.replace("_", "").lower() not in defaults
    if counters_before is not None and match[1] == match[2] and _may_be_chosen(owner, name):
        counted = ((key, count) for key, count in name_counters().items() if key[1] == match[2])
        if not any(counters_before.get(key, 0) <= int(match[3]) < count for key, count in counted):
            return name, True
    return match[1], False


def _may_be_chosen(owner: Any, name: str) -> bool:
    """Keras 2 notes each name that a layer is given."""
    modules = (base.__module__ for base in type(owner).__mro__ if base.__module__.endswith(".engine.base_layer"))
    return all(name in sys.modules[module].backend.OBSERVED_NAMES for module in modules)


class Settings(NamedTuple):
    trainable: bool
    constraint: Any
    regularizer: Any


class Weight(NamedTuple):
    """What Keras knows of a variable, beyond the `tf.Variable`."""

    # Keras 3 keeps the settings on a variable class of its own, and changes some after creation.
    wrapper: Any = None
    # Keras 2 freezes layers, not variables, and keeps the regularizer in a closure.
    layer: Any = None
    given: Settings | None = None

    def settings(self) -> Settings:
        if self.given:
            return self.given._replace(trainable=self.given.trainable and self.layer.trainable)
        wrapper = self.wrapper
        return Settings(wrapper.trainable, wrapper.constraint, wrapper.regularizer if wrapper.trainable else None)


def weight_being_added(add_weight: FrameType) -> Weight:
    arguments = add_weight.f_locals
    given = Settings(bool(arguments["trainable"]), arguments["constraint"], arguments["regularizer"])
    return Weight(layer=arguments["self"], given=given)


def own_weights(layer: Any) -> list[tuple[tf.Variable, str, Weight]]:
    """The variables of a layer, metric or seed generator itself, each with its name."""
    if not hasattr(layer, "_self_tracked_trackables"):
        return [(wrapper._value, wrapper.name, Weight(wrapper)) for wrapper in _own_wrappers(layer)]
    found = []
    for weight in (*layer._trainable_weights, *layer._non_trainable_weights):
        terms = [term for term in layer._callable_losses if _regularizes(term, weight)]
        regularizer = (lambda _, term=terms[0]: term()) if terms else None
        given = Settings(any(weight is other for other in layer._trainable_weights), weight.constraint, regularizer)
        found.append((getattr(weight, "_variable", weight), weight.name, Weight(layer=layer, given=given)))
    return found


def _own_wrappers(owner: Any) -> list[Any]:
    if hasattr(owner, "_layers"):
        return [*owner._trainable_variables, *owner._non_trainable_variables]
    is_metric = hasattr(owner, "variables")
    return owner.variables if is_metric else [owner.state]


def _regularizes(term: Any, weight: Any) -> bool:
    inner = getattr(term, "args", [None])[0]
    return any(argument is weight for argument in getattr(inner, "args", ()))


def sublayers(layer: Any) -> list[Any]:
    if hasattr(layer, "_self_tracked_trackables"):
        return list(layer._flatten_layers(recursive=False, include_self=False))
    return [*layer._layers, *layer._metrics, *layer._seed_generators] if hasattr(layer, "_layers") else []


def _all_weights(layer: Any, without: Any = ()) -> list[tuple[tf.Variable, str, Weight]]:
    inner = (part for part in sublayers(layer) if not isinstance(part, without))
    return own_weights(layer) + [weight for part in inner for weight in _all_weights(part, without)]


def variables_of(holder: Any, without: Any = ()) -> list[tf.Variable]:
    """The `tf.Variable`s of a layer, with its sublayers', or of an optimizer."""
    if kind_of(type(holder)) == "optimizer":
        variables = holder.variables if isinstance(holder.variables, list) else holder.variables()
        return [getattr(variable, "_value", variable) for variable in variables]
    return [variable for variable, _, _ in _all_weights(holder, without)]


def weight_in(holder: Any, variable: tf.Variable) -> Weight | None:
    weights = [] if kind_of(type(holder)) == "optimizer" else _all_weights(holder)
    return next((weight for other, _, weight in weights if other is variable), None)


def holders(layer: Any) -> dict[int, tuple[Any, ...]]:
    """The sublayers that lead to each Keras 3 variable, by its id.

    Keras 3 may build a layer with variables left empty, and fill them when their layers have returned.
    """
    found = {key: (inner, *chain) for inner in sublayers(layer) for key, chain in holders(inner).items()}
    return found | {id(weight.wrapper): () for _, _, weight in own_weights(layer)}


def is_filled_late(layer: Any, frame: FrameType | None) -> bool:
    if not is_keras_3(layer):
        return False
    while frame and frame.f_code.co_name not in ("_deferred_initialize", "__init__"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "_deferred_initialize"


def _is_inferring_shapes(state: Any) -> bool:
    # Keras before 3.5 has no symbolic scope.
    names = (str(getattr(graph, "name", "")) for graph in _tf.enclosing_graphs())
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


def watch_layers(notify: Callable[[Any], None]) -> Any:
    """Has this thread's layer calls reported to `notify`, and returns the layer now running."""
    running = None
    keras_3, keras_2 = _states(len(sys.modules))
    if keras_3:
        scopes = vars(keras_3.GLOBAL_STATE_TRACKER).get("name_scope_stack")
        if type(scopes) is not _WatchedNameScopes:
            scopes = keras_3.GLOBAL_STATE_TRACKER.name_scope_stack = _WatchedNameScopes(scopes or [])
            scopes._self_notify = notify
        if scopes:
            running = scopes.innermost_layer()
    for state in keras_2:
        context = vars(state._call_context).get("call_context")
        if type(context) is not _WatchedCallContext:
            context = state._call_context.call_context = _WatchedCallContext(state.call_context())
            context._self_notify = notify
        if context.__wrapped__.in_call:
            running = context.layer
    return running


@functools.lru_cache(maxsize=1)
def _states(modules_imported: int) -> tuple[Any, list[Any]]:
    """The modules in which the Keras versions in use keep their state."""
    return sys.modules.get(_KERAS_3_STATE), [sys.modules[name] for name in _KERAS_2_STATES if name in sys.modules]


def forget_cached_scopes(layer: Any) -> None:
    """TF1's layers and cells keep a `variable_scope` object, which takes them back into its graph."""
    for attribute in ("rnncell_scope", "_always_reuse_variable_scope"):
        vars(layer).pop(attribute, None)


def is_from_shape_inference(loss: Any) -> bool:
    """Keras 2 calls a layer in a graph of its own to build a model around it."""
    graph = None if isinstance(loss, _tf.EagerTensor) else getattr(loss, "graph", None)
    return str(getattr(graph, "name", "")).endswith("_scratch_graph") and graph not in _tf.enclosing_graphs()


def added_losses(layer: Any) -> list[list[Any]]:
    """The lists to which a layer's own `add_loss` and activity regularizer append."""
    return [layer._losses] if is_keras_3(layer) else [layer._eager_losses, layer._losses]


def suspend_training(layer: Any) -> Callable[[], None] | None:
    """Freezes a layer's behaviour, such as batch normalization's, but not its variables. Returns the undo."""
    if not layer.trainable or (is_keras_3(layer) and not layer.built):
        return None
    vars(layer)["_trainable"] = False
    return lambda: vars(layer).update(_trainable=True)


def training_argument(function: Any) -> dict[str, Any]:
    """`training` as the running layer got it, if `function` takes it. Keras passes it only to layers."""
    state = sys.modules.get(_KERAS_3_STATE)
    contexts = [state and state.get_global_attribute("current_call_ctx")]
    contexts += [sys.modules[name].call_context() for name in _KERAS_2_STATES if name in sys.modules]
    for context in contexts:
        if (training := getattr(context, "training", None)) is not None:
            return {"training": training} if "training" in inspect.signature(function).parameters else {}
    return {}


def package_of(layer: Any) -> Any:
    """The Keras that a layer comes from: a process may have both."""
    roots = (base.__module__.partition(".")[0] for base in type(layer).__mro__)
    return sys.modules[next(root for root in roots if root in _PACKAGES)]


def valid_name(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_") or "template"


def unique_layer_name(keras: Any, text: str) -> str:
    """Keras numbers a layer's default name after its class, and has no public way to number another."""
    return type(valid_name(text), (keras.layers.Layer,), {})().name


def add_sublayer(host: Any, layer: Any, template: Any) -> None:
    """Keras refuses new state on a built layer, but learns of a template only when that is called."""
    (host._layers if is_keras_3(host) else host._self_tracked_trackables).append(layer)
    if not _is_within(template, vars(host)):
        # The saver goes by attributes.
        vars(host).setdefault("called_templates", []).append(template)


def _is_within(target: Any, value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return value is target or any(_is_within(target, part) for part in parts)


def add_weight(layer: Any, variable: tf.Variable, path: str, settings: Settings, known: Weight | None) -> Weight | None:
    """Makes an existing variable a layer's weight. Keras's own `add_weight` would make another."""
    if not is_keras_3(layer):
        (layer._trainable_weights if settings.trainable else layer._non_trainable_weights).append(variable)
        if settings.regularizer:
            layer.add_loss(lambda: settings.regularizer(variable))
        return known
    if known is None or known.wrapper is None:
        options = {"dtype": variable.dtype.name, "trainable": settings.trainable, "autocast": False}
        # Older versions would make a copy, and train that.
        with _tf.creators([(_tf.OUR_PRIORITY, lambda *_, **__: variable)]):
            wrapper = package_of(layer).Variable(variable, name=path.replace("/", "."), **options)
        # Later versions have made it a read-only property.
        setattr(wrapper, "path" if "path" in vars(wrapper) else "_path", f"{layer.name}/{path}")
        wrapper._regularizer, wrapper._constraint = settings.regularizer, settings.constraint
        known = Weight(wrapper)
    (layer._trainable_variables if settings.trainable else layer._non_trainable_variables).append(known.wrapper)
    return known


def finish_building_loaded_model() -> None:
    """Traces the model that is being loaded, and loads its optimizer again.

    Keras skips `call` in a layer that has `build` or `compute_output_shape`, so its templates have no variables yet.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    loader = [frame for frame in frames if frame.f_code.co_name == "_load_state"][-1]
    parameters = loader.f_code.co_varnames[: loader.f_code.co_argcount]
    model, weights, assets, _, skip_mismatch, _, *failures = (loader.f_locals[name] for name in parameters)
    if is_keras_3(model):
        # Without its scope, the templates could not tell that the model is calling them.
        with model._open_name_scope():
            _trace_keras_3_model(model)
    else:
        # Keras 2 forgets the shape if the model's `build` does not call its own.
        configs = (frame.f_locals.get("config_dict") for frame in frames if frame.f_code.co_name == "load_model")
        saved = (next(configs, None) or {}).get("build_config", {})
        if shape := saved.get("input_shape", model._build_input_shape):
            package_of(model).Model.build(model, shape)
    optimizer = getattr(model, "optimizer", None)
    if getattr(optimizer, "built", False) or getattr(optimizer, "_built", False):
        model.compile_from_config(model.get_compile_config())
        loader.f_globals["_load_state"](model.optimizer, weights, assets, "optimizer", skip_mismatch, set(), *failures)


def _trace_keras_3_model(model: Any) -> None:
    inputs = getattr(getattr(model, "_functional", model), "_inputs_struct", None)
    shapes = model._build_shapes_dict or {}
    if inputs is not None:
        sys.modules["keras.src.backend"].compute_output_spec(model.call, inputs)
    elif len(shapes) == 1:
        model._build_by_run_for_single_pos_arg(*shapes.values())
    elif shapes:
        model._build_by_run_for_kwargs(shapes)


def _saveable_base() -> type:
    """Keras 3 saves an attribute only if it is of this class."""
    uses_keras_3 = hasattr(tf.keras, "ops")  # This also makes TensorFlow import Keras.
    module = sys.modules.get("keras.src.saving.keras_saveable")
    if uses_keras_3 and module is None:
        raise ImportError(
            "templates needs Keras 2, or 3.3.3 or later: this Keras would leave templates out of saved models. "
            'Run: pip install "keras>=3.3.3"'
        )
    return module.KerasSaveable if module else object


class Saveable(_saveable_base()):  # type: ignore[misc]
    """What Keras's savers need in order to call an attribute's `save_own_variables` and `load_own_variables`."""

    def _obj_type(self) -> str:
        return "Layer"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Keras 2 has no class to inherit but `Layer` itself, and would leave the template out of its files.
        caller = sys._getframe(1)
        return caller.f_globals["base_layer"].Layer if caller.f_code.co_name == "_is_keras_trackable" else type(self)

    def __dir__(self) -> Iterable[str]:
        # The savers would go on into the children and the cell, whose variables the template has saved.
        return [] if sys._getframe(1).f_code.co_name in ("_walk_saveable", "_walk_trackable") else super().__dir__()
