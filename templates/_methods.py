"""Decorated methods: one template for each instance (rule 8)."""

import functools
import inspect
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any

from ._compat.keras import keras_layers
from ._compat.tf import tf_checkpoints
from ._copies.captures import DecoratedMethod
from ._engine.call import running
from ._errors import refusal
from ._frames.names import is_in_a_class
from ._frames.sites import remember_source
from ._template import Template

_binding = threading.RLock()


def is_method(func: Any) -> bool:
    """Whether a function was defined in a class body. `__set_name__` is not told under `tf.function`."""
    func = getattr(func, "python_function", func)
    return is_in_a_class(func) and list(inspect.signature(func).parameters)[:1] == ["self"]


class Method(DecoratedMethod):
    """A decorated method. Each instance gets a template of its own, and keeps it in its `__dict__`."""

    autograph_info__ = None

    def __init__(self, name: str, func: Callable[..., Any], make: Callable[..., Template[..., Any]]) -> None:
        self._name, self._func, self._make = name, func, make
        self._attribute = func.__name__
        remember_source(func, running.call is not None)
        self.__name__, self.__qualname__, self.__doc__ = func.__name__, func.__qualname__, func.__doc__
        self.__signature__ = inspect.signature(func)

    def __set_name__(self, owner: type, attribute: str) -> None:
        self._attribute = attribute
        if attribute == "call" and keras_layers.kind_of(owner):
            # Keras saves a layer's attributes, but not those that every layer has.
            owner.call_template = property(self.__get__)  # type: ignore[attr-defined]

    def __call__(self, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.__get__(instance)(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        bound = getattr(instance, "__dict__", {}).get(self._attribute)
        # A shallow copy of an instance has the original's template, and an override has its own.
        if bound is None or getattr(bound, "_method", None) != (self._func, id(instance)):
            return self._bind(instance)
        return bound

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._attribute] = value

    def _bind(self, instance: Any) -> Any:
        if not hasattr(instance, "__dict__"):
            raise refusal(
                self._name, f"a {type(instance).__name__} has nowhere to keep it. Add '__dict__' to __slots__."
            )
        overriding = [vars(cls)[self._attribute] for cls in type(instance).__mro__ if self._attribute in vars(cls)]
        depth = next((index for index, other in enumerate(overriding) if other is self), None)
        if depth is None:
            # Under another decorator, whose attribute the template must not hide.
            key = f"{self._attribute}_template" + f"_{self.__qualname__.split('.')[-2]}" * (len(overriding) > 1)
        else:
            key = self._attribute + "_super" * depth
        with _binding:
            bound = vars(instance).get(key)
            if bound is not None and not hasattr(bound, "_method"):
                return bound
            if bound is not None and bound._method[1] == id(instance):
                return bound
            method = MethodType(self._func, instance)
            if bound is None:
                bound = self._make(self._name, method, instance=instance)
            else:
                # A shallow copy shares the variables, as it does any attribute, and its method has it as `self`.
                keywords = getattr(bound.func, "keywords", None)
                bound = bound._sharing(functools.partial(method, **keywords) if keywords else method)
            vars(instance)[key] = bound
            vars(bound)["_method"] = (self._func, id(instance))
            tf_checkpoints.track(instance, bound, key)
            return bound
