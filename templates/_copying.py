"""`pickle` and `copy.deepcopy` of a template. Stored pickles name the public functions of this module."""

import functools
import importlib
import sys
from types import FunctionType, MethodType
from typing import Any

from ._errors import refusal
from ._features import pickling
from ._features.stand_ins import StandIns, positions_of_children
from ._stack.reach import Reach, owned_by
from ._state.store import Store

_FORMAT = 2
lost_regularizer = pickling.lost_regularizer


def reduce(template: Any) -> tuple[Any, ...]:
    state = {
        "format": _FORMAT,
        "function": _portable(template.func),
        "attributes": {name: getattr(template, name) for name in template._COPIED},
        "is_method": "_method" in vars(template),
        "store": pickling.state_of(template._store, owned_by(template.func), Reach([template.func])),
        "stand_ins": positions_of_children(template),
    }
    return blank, (type(template), template.name), state


def blank(cls: Any, name: str) -> Any:
    template = object.__new__(cls)
    template._attach(blank, Store(name))
    return template


def restore(template: Any, state: dict[str, Any]) -> None:
    store: Store = template._store
    if state["format"] > _FORMAT:
        raise refusal(store.name, f"this pickle has format {state['format']}. Upgrade tf-templates to open it.")
    template._attach(state["function"], store)
    vars(template).update(state["attributes"])
    if state["is_method"]:
        method = getattr(template.func, "func", template.func)
        vars(template)["_method"] = (method.__func__, id(method.__self__))
    pickling.fill(store, state["store"], has_turns=state["format"] > 1)
    if state["stand_ins"]:
        store.attach(StandIns(template.func, store.name, state["stand_ins"]))


class _Reduced:
    """Turns into `function(*arguments)` when it is pickled or copied."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _portable(function: Any) -> Any:
    """A decorated function cannot be pickled as it is: its name leads to the template."""
    if type(function) is functools.partial:
        return _Reduced(bind_keywords, _portable(function.func), function.args, function.keywords)
    if isinstance(function, MethodType):
        return _Reduced(bind_method, _portable(function.__func__), function.__self__)
    if isinstance(function, FunctionType) and function.__module__ in sys.modules:
        try:
            if find_function(function.__module__, function.__qualname__) is function:
                return _Reduced(find_function, function.__module__, function.__qualname__)
        except AttributeError:
            pass
    return function


def bind_keywords(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


def bind_method(function: Any, instance: object) -> MethodType:
    return MethodType(function, instance)


def find_function(module: str, qualified_name: str) -> Any:
    found = functools.reduce(getattr, qualified_name.split("."), importlib.import_module(module))
    found = getattr(found, "python_function", found)
    found = getattr(found, "_func", found)
    return found.func if type(found) is functools.partial else found
