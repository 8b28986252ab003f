"""A template that is called on a `keras.Input` acts as its `as_layer`."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from .._compat import keras_layers
from .._errors import refusal

_MOST_ITEMS = 64  # Of one list or dict. A call must not cost more for a longer one.
_is_plain: dict[type, bool] = {}  # For each class met: whether it is neither Keras's placeholder nor a container.
LAYER_MAKERS: list[Callable[[Any], Any]] = []  # `as_layer` adds itself on import.


def has_keras_input(values: Iterable[Any], depth: int = 4) -> bool:
    for value in values:
        cls = type(value)
        if _is_plain.get(cls):
            continue
        if keras_layers.is_placeholder_class(cls):
            return True
        if not issubclass(cls, (list, tuple, dict)):
            if len(_is_plain) < 1000:  # A program may make classes without end.
                _is_plain[cls] = True
        elif depth and has_keras_input(_first_items(value), depth - 1):
            return True
    return False


def _first_items(container: Any) -> Iterable[Any]:
    items = container.values() if isinstance(container, dict) else container
    return items if len(container) <= _MOST_ITEMS else [next(iter(items))]


def call_as_layer(template: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """There is one layer for all such calls, so a model has each weight once."""
    layer = vars(template).get("_layer") or vars(template).setdefault("_layer", LAYER_MAKERS[0](template))
    signature = inspect.signature(template)
    bound, parameters = signature.bind(*args, **kwargs), signature.parameters
    for name in {"training", "mask"}.intersection(kwargs).difference(parameters):
        raise refusal(template.name, f"Keras passes {name} only to a function with such a parameter. Add one.")
    if not bound.args:
        raise refusal(template.name, "a Keras layer needs its first input by position. Remove the `*` before it.")
    first, *others = bound.args
    # Keras 3 takes nothing but tensors by position, and would not find `training` there.
    names = [name for name in list(parameters)[1 : len(bound.args)] if name != "inputs"]
    if all(has_keras_input([other]) for other in others):
        names = []
    if len(names) == len(others) and all(parameters[n].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD for n in names):
        return layer(first, **dict(zip(names, others, strict=True)), **bound.kwargs)
    return layer(first, *others, **bound.kwargs)
