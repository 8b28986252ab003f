"""What is inside a layer, for Keras 3 and for Keras 2 under either of its names."""

import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf

from ..libraries import KERAS_PACKAGES
from ..tf import tf_graphs

_Trackable = tf.__internal__.tracking.Trackable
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


def kind_of(cls: type) -> str | None:
    """Whether a class is one of Keras's layers, optimizers or variable wrappers."""
    bases = (base.__name__ for base in cls.__mro__ if str(base.__module__).partition(".")[0] in KERAS_PACKAGES)
    return next((_KINDS[name] for name in bases if name in _KINDS), None)


def is_layer(item: object) -> bool:
    return kind_of(type(item)) == "layer" and hasattr(item, "_losses")


def is_engine_of(outer: object, inner: object) -> bool:
    """A Keras 3 `Sequential` builds its layers itself, and calls them through a functional model."""
    return getattr(outer, "__dict__", {}).get("_functional") is inner


def is_keras_3(layer: Any) -> bool:
    return hasattr(layer, "_tracker")


def package_of(layer: Any) -> Any:
    """The Keras that a layer comes from: a process may have both."""
    roots = (str(base.__module__).partition(".")[0] for base in type(layer).__mro__)
    return sys.modules[next(root for root in roots if root in KERAS_PACKAGES)]


def name_of(owner: Any) -> str:
    return str(getattr(owner, "name", None) or getattr(owner, "_name", None) or type(owner).__name__.lower())


class Settings(NamedTuple):
    """How a variable is trained."""

    trainable: bool
    constraint: Any
    regularizer: Any

    def frozen(self) -> "Settings":
        """Keras 3 drops a frozen weight's penalty, and Keras 2 keeps it."""
        return Settings(False, self.constraint, None if hasattr(tf.keras, "ops") else self.regularizer)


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

    def set_trainable(self, trainable: bool) -> None:
        (self.layer if self.given else self.wrapper).trainable = trainable

    def is_overwritten_by_gradient(self) -> bool:
        """As the scales of float8 layers are."""
        return getattr(self.wrapper, "overwrite_with_gradient", False)

    def drop_repeats(self, variable: tf.Variable) -> None:
        """A Keras 2 layer that adds one weight on each call would list it and its penalty once for each."""
        for weights in (self.layer._trainable_weights, self.layer._non_trainable_weights) if self.given else ():
            repeats = [at for at, weight in enumerate(weights) if getattr(weight, "_variable", weight) is variable]
            if len(repeats) > 1:
                terms = self.layer._callable_losses
                own = [term for term in terms if any(_regularizes(term, weights[at]) for at in repeats)]
                terms[:] = [term for term in terms if term not in own[:-1]]
                weights[repeats[0]] = weights[repeats[-1]]
                weights[:] = [weight for at, weight in enumerate(weights) if at not in repeats[1:]]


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
        if not isinstance(weight, tf.Variable):  # A lookup table, or what a custom getter computed for a TF1 layer.
            continue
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


def variables_of(keeper: Any, without: Any = ()) -> list[tf.Variable]:
    """The `tf.Variable`s of a layer, with its sublayers', or of an optimizer."""
    if kind_of(type(keeper)) == "optimizer":
        variables = keeper.variables if isinstance(keeper.variables, list) else keeper.variables()
        return [getattr(variable, "_value", variable) for variable in variables]
    return [variable for variable, _, _ in _all_weights(keeper, without)]


def weight_in(keeper: Any, variable: tf.Variable) -> Weight | None:
    weights = [] if kind_of(type(keeper)) == "optimizer" else _all_weights(keeper)
    return next((weight for other, _, weight in weights if other is variable), None)


def sublayers_leading_to_variables(layer: Any) -> dict[int, tuple[Any, ...]]:
    """The sublayers that lead to each Keras 3 variable, by its id.

    Keras 3 may build a layer with variables left empty, and fill them when their layers have returned.
    """
    found = {
        key: (inner, *chain)
        for inner in sublayers(layer)
        for key, chain in sublayers_leading_to_variables(inner).items()
    }
    return found | {id(weight.wrapper): () for _, _, weight in own_weights(layer)}


def is_filled_late(layer: Any, frame: FrameType | None) -> bool:
    if not is_keras_3(layer):
        return False
    while frame and frame.f_code.co_name not in ("_deferred_initialize", "__init__"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "_deferred_initialize"


def build_only_once(layer: Any) -> None:
    """Keras 3.16 checks `built` before we hear of the call, so a thread that we made wait would build again."""
    if build := getattr(type(layer), "_build_from_call_spec", None):
        vars(layer)["_build_from_call_spec"] = lambda spec: layer.built or build(layer, spec)


def forget_cached_scopes(layer: Any) -> None:
    """TF1's layers and cells keep a `variable_scope` object, which takes them back into its graph."""
    for attribute in ("rnncell_scope", "_always_reuse_variable_scope"):
        vars(layer).pop(attribute, None)


def is_from_shape_inference(loss: Any) -> bool:
    """Keras 2 calls a layer in a graph of its own to build a model around it."""
    graph = None if isinstance(loss, tf_graphs.EagerTensor) else getattr(loss, "graph", None)
    return str(getattr(graph, "name", "")).endswith("_scratch_graph") and graph not in tf_graphs.enclosing_graphs()


def added_losses(layer: Any) -> list[list[Any]]:
    """The lists to which a layer's own `add_loss` and activity regularizer append."""
    return [layer._losses] if is_keras_3(layer) else [layer._eager_losses, layer._losses]


def suspend_training(layer: Any) -> Callable[[], None] | None:
    """Freezes a layer's behaviour, such as batch normalization's, but not its variables. Returns the undo."""
    if not layer.trainable:
        return None
    frozen = {"_trainable": False}
    if getattr(layer, "_USE_V2_BEHAVIOR", None) is False:  # TF1's batch normalization would use the batch's statistics.
        frozen["_USE_V2_BEHAVIOR"] = True
    vars(layer).update(frozen)
    return lambda: vars(layer).update({name: not value for name, value in frozen.items()})


def valid_name(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_") or "template"


def unique_layer_name(keras: Any, text: str) -> str:
    """Keras numbers a layer's default name after its class, and has no public way to number another."""
    return type(valid_name(text), (keras.layers.Layer,), {})().name


def other_backend_of(layer: Any) -> str | None:
    """The backend of a layer's Keras, unless that is TensorFlow."""
    return None if isinstance(layer, _Trackable) else package_of(layer).backend.backend()


def has_statistics(layer: Any) -> bool:
    """Whether it may have weights of its own that it updates while it is trainable."""
    return not layer.built or bool(
        layer._non_trainable_variables if is_keras_3(layer) else layer._non_trainable_weights
    )


def module_attributes(module: tf.Module) -> list[Any]:
    """What the user put on a `tf.Module`, without its own bookkeeping."""
    return tf.nest.flatten([value for name, value in vars(module).items() if not name.startswith("_self_")])


def is_building(owner: object, method: str) -> bool:
    """Whether Python, Keras or Sonnet runs this method once for each object. A name alone says nothing."""
    if kind_of(type(owner)):
        return method in ("__init__", "build", "_maybe_build")
    is_sonnets = any(str(base.__module__).startswith("sonnet.") for base in type(owner).__mro__)
    return method == "__init__" or (is_sonnets and hasattr(getattr(type(owner), method, None), "__wrapped__")
                                    and method in ("_initialize", "initialize"))  # fmt: skip


def layer_being_named(frame: FrameType | None) -> Any:
    """The layer for which Keras is making up a name, if it is for a layer. Metrics and variables get names too."""
    while frame and "self" not in frame.f_code.co_varnames[:1]:
        frame = frame.f_back
    owner = frame and frame.f_code.co_name in ("__init__", "_init_set_name") and frame.f_locals["self"]
    return owner if any(base.__name__ == "Layer" for base in type(owner).__mro__) else None


def is_metric(item: object) -> bool:
    return any(base.__name__ == "Metric" for base in type(item).__mro__) and bool(kind_of(type(item)))


def is_unbuilt(item: Any) -> bool:
    """Whether a layer would still make weights when it is called."""
    if not is_layer(item) or is_metric(item) or item.built:
        return False
    own_builds = sum("build" in vars(base) for base in type(item).__mro__)
    return own_builds > 1 or any(map(is_unbuilt, sublayers(item)))


def refuses_new_state(error: Exception) -> bool:
    return "cannot add new elements of state" in str(error)


class _Name(str):
    """A variable's name. Keras 3's Adafactor would give it to its slots, which may not have a slash or a colon."""

    def __bool__(self) -> bool:
        # Keras makes up a name for a variable that is given none.
        return sys._getframe(1).f_globals.get("__name__") != "keras.src.backend.common.variables"

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def suit_optimizers(variable: tf.Variable) -> None:
    """Some of Keras 3's optimizers expect of every variable what only Keras's own have."""
    vars(variable).setdefault("path", variable.name.removesuffix(":0"))
    if "_handle_name" in vars(variable):
        variable._handle_name = _Name(variable.name)
