"""A template that is called on a `keras.Input` acts as its `as_layer`."""

import inspect
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from .._compat.libraries import is_placeholder_class
from .._errors import refusal

_MOST_ITEMS = 64  # Of one list or dict. A call must not cost more for a longer one.
_is_plain: dict[type, bool] = {}  # For each class met: whether it is neither Keras's placeholder nor a container.
LAYER_MAKERS: list[Callable[[Any], Any]] = []  # `as_layer` adds itself on import.


def has_keras_input(values: Iterable[Any], depth: int = 4) -> bool:
    for value in values:
        cls = type(value)
        if _is_plain.get(cls):
            continue
        if is_placeholder_class(cls):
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
    signature = inspect.signature(template.func)
    bound, parameters = signature.bind(*args, **kwargs), signature.parameters
    for name in {"training", "mask"}.intersection(kwargs).difference(parameters):
        raise refusal(template.name, f"Keras passes {name} only to a function with such a parameter. Add one.")
    if not bound.args:
        raise refusal(template.name, "a Keras layer needs its first input by position. Remove the `*` before it.")
    # Keras 3 takes only tensors by position, and does not take keywords of which only some are tensors.
    count = 1 + len(list(itertools.takewhile(lambda value: has_keras_input([value]), bound.args[1:])))
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values()):
        count = len(bound.args)
    named = dict(zip(list(parameters)[count:], bound.args[count:], strict=False)) | bound.kwargs
    is_plain = {name: not (name in ("training", "mask") or has_keras_input([value])) for name, value in named.items()}
    plain = {name: named.pop(name) for name in is_plain if is_plain[name]}
    return layer(*bound.args[:count], **named, **({"plain_arguments": plain} if plain else {}))
