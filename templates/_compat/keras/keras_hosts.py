"""Giving a Keras layer weights that it did not make, and that it looks up each time it is asked for them."""

import functools
import itertools
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf

from ..tf import tf_graphs
from ..tf.tf_checkpoints import Node, track
from ..tf.tf_tracing import unconverted
from .keras_layers import Settings, is_keras_3, package_of


class Lender(Protocol):
    """What a `LiveWeights` layer asks."""

    def weights(self, trainable: bool) -> list[Any]: ...

    def seeds(self) -> list[Any]: ...

    def penalties(self) -> list[tuple[Any, tf.Variable]]: ...

    def is_trainable(self) -> bool: ...

    def set_trainable(self, trainable: bool) -> None: ...

    def supports_jit(self) -> bool | None: ...

    def frozen_parts(self) -> frozenset[Any]: ...

    def freeze_only(self, parts: frozenset[Any]) -> None: ...


def _asking(ask: Callable[[Lender], list[Any]]) -> property:
    return property(lambda layer: ask(layer.link) if "link" in vars(layer) else [], lambda layer, _: None)


class _Penalty:
    """A variable's regularization loss, as Keras 2 keeps it."""

    def __init__(self, variable: tf.Variable) -> None:
        self._variable = variable

    def using(self, regularizer: Callable[[Any], Any]) -> Callable[[], Any]:
        self._regularizer = regularizer
        return self.compute

    @unconverted
    def compute(self) -> Any:
        if (term := self._regularizer(self._variable)) is not None:
            term = tf.convert_to_tensor(term)
            term.penalty_of = id(self._variable)
        return term


class LiveWeights:
    """Mixed into a layer, ahead of Keras's class. Keras reads these attributes of sublayers directly."""

    link: Lender

    _trainable_variables = _trainable_weights = _asking(lambda link: link.weights(trainable=True))
    _non_trainable_variables = _non_trainable_weights = _asking(lambda link: link.weights(trainable=False))
    _seed_generators = _asking(lambda link: [types.SimpleNamespace(state=state) for state in link.seeds()])

    @property
    def _callable_losses(self) -> list[Callable[[], Any]]:
        # Keras 2 gathers these from all layers, and several may have one variable.
        gathered = sys._getframe(1).f_locals.get("collected_losses", ())
        counted = {getattr(term, "penalty_of", None) for term in gathered}
        penalties = self.link.penalties() if "link" in vars(self) else []
        # An export looks each up by identity.
        known = vars(self).setdefault("_self_penalties", {})
        return [
            known.setdefault(id(variable), _Penalty(variable)).using(regularizer)
            for regularizer, variable in penalties
            if id(variable) not in counted
        ]

    @_callable_losses.setter
    def _callable_losses(self, _: object) -> None:
        pass

    @property
    def supports_jit(self) -> bool:
        """In doubt, Keras should not choose XLA by itself, nor turn it off for a user who has asked for it."""
        if "link" in vars(self) and (known := self.link.supports_jit()) is not None:
            return known
        frames = itertools.islice(traceback.walk_stack(sys._getframe()), 4)
        return all(frame.f_code.co_name != "_resolve_auto_jit_compile" for frame, _ in frames)

    @supports_jit.setter
    def supports_jit(self, _: object) -> None:
        pass

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy of a Keras 2 host has an empty layer in its place, and gets another when it is called."""
        return package_of(self).layers.Layer, ()

    @property
    def _trainable(self) -> bool:
        return "link" not in vars(self) or self.link.is_trainable()

    @_trainable.setter
    def _trainable(self, trainable: bool) -> None:
        if "link" in vars(self) and not (trainable and _is_reviving()):
            self.link.set_trainable(bool(trainable))

    @property
    def trainable(self) -> Any:
        # Keras 2 notes each layer's flag in `compile`, and puts it back for `fit`. One flag would lose the children's.
        is_noted = sys._getframe(1).f_code.co_name == "_get_trainable_state"
        return self.link.frozen_parts() if is_noted else self._trainable

    @trainable.setter
    def trainable(self, value: Any) -> None:
        if isinstance(value, frozenset):
            self.link.freeze_only(value)
        else:
            self._trainable = value


class AroundTemplate:
    """Mixed into a layer that is only a template, ahead of Keras's class. It has the template's flag."""

    template: Any

    @property
    def _trainable(self) -> bool:
        return "template" not in vars(self) or self.template.trainable

    @_trainable.setter
    def _trainable(self, trainable: bool) -> None:
        if "template" in vars(self) and not (trainable and _is_reviving()):
            self.template.trainable = trainable


def _is_reviving() -> bool:
    """Keras 2 sets the flag again as it loads a SavedModel, which would overwrite those of the template's children."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 8)
    return any(frame.f_code.co_name == "_revive_layer_or_model_from_config" for frame, _ in frames)


def add_sublayer(host: Any, layer: Any, template: Any) -> None:
    """Keras refuses new state on a built layer, but learns of a template only when that is called."""
    (host._layers if is_keras_3(host) else host._self_tracked_trackables).append(layer)
    if not _is_within(template, vars(host)):
        # The saver goes by attributes.
        vars(host).setdefault("called_templates", []).append(template)
        track(host, _CalledTemplate(template), f"called_template_{len(host.called_templates) - 1}")


class _CalledTemplate(Node):
    """Puts a template in its host's checkpoints. A restore does not require it, since older checkpoints lack it."""

    def __init__(self, template: Any) -> None:
        self._children = {"template": template}

    def children(self) -> dict[str, Any]:
        return self._children

    children_to_write = children

    def children_to_match(self) -> dict[str, Any]:
        return {}

    def child(self, name: str) -> Any:
        return self._children.get(name)

    def restoring(self, saved: Any) -> None:
        pass

    def restoring_by_name(self, restore: Any) -> None:
        pass


def is_in_sublayers(template: Any, host: Any) -> bool:
    """Whether a layer under the host has the template as an attribute."""
    return any(_is_within(template, vars(layer)) for layer in host._flatten_layers(include_self=False))


def _is_within(target: Any, value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return value is target or any(_is_within(target, part) for part in parts)


def can_wrap(variable: tf.Variable) -> bool:
    """Keras 3's variables have known shapes, and hold numbers."""
    return variable.shape.is_fully_defined() and variable.dtype != tf.string


def wrapper_for(layer: Any, variable: tf.Variable, path: str, autocast: bool = False) -> Any:
    """Keras 3's own kind of variable around an existing one."""
    options = {"dtype": variable.dtype.name, "trainable": variable.trainable, "autocast": autocast}
    # Older versions would make a copy, and train that.
    with tf.init_scope(), tf_graphs.creators([(tf_graphs.OUR_PRIORITY, lambda *_, **__: variable)]):
        wrapper = package_of(layer).Variable(variable, name=path.replace("/", "."), **options)
    # Later versions have made it a read-only property.
    setattr(wrapper, "path" if "path" in vars(wrapper) else "_path", f"{layer.name}/{path}")
    return wrapper


def update_wrapper(wrapper: Any, settings: Settings) -> None:
    wrapper._regularizer, wrapper._constraint = settings.regularizer, settings.constraint
    wrapper._overwrite_with_gradient = getattr(wrapper._value, "overwrite_with_gradient", False)


def autocast(layer: Any, variable: tf.Variable, path: str) -> Any:
    """The variable as a weight of a layer with mixed precision: it reads as the dtype that the layer computes in."""
    if is_keras_3(layer):
        return wrapper_for(layer, variable, path, autocast=True)
    base = next(cls for cls in type(layer).__mro__ if cls.__module__.endswith(".base_layer"))
    return sys.modules[base.__module__].autocast_variable.create_autocast_variable(variable)


def replace_weights(layer: Any, replacement: Callable[[Any], Any]) -> None:
    """Has a layer compute with `replacement(variable)` in place of each of its own variables."""
    if is_keras_3(layer):
        for wrapper in layer._trainable_variables:
            wrapper._value = replacement(wrapper._value)
        return
    for name, weight in list(vars(layer).items()):
        variable = getattr(weight, "_variable", weight) if isinstance(weight, tf.Variable) else None
        if variable is not None and (value := replacement(variable)) is not variable:
            # Under mixed precision the weight is a wrapper that casts.
            vars(layer)[name] = value if weight is variable else tf.cast(value, layer.compute_dtype)


def when_built(layer: Any, action: Callable[[], object]) -> Callable[[], object] | None:
    """For a layer that is about to be called: runs `action` between its build and its `call`. May return the undo."""
    if layer.built:
        action()
    # Keras 3 tells of the layer again when it is built, and Keras 2 does not.
    elif not is_keras_3(layer):
        undo = functools.partial(vars(layer).pop, "_maybe_build", None)
        vars(layer)["_maybe_build"] = lambda inputs: (undo(), layer._maybe_build(inputs), action())
        return undo
    return None
