"""`template` and `make_template`."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from . import _keras, _tf
from ._call import running
from ._compiled import Compiled, JitCompiled
from ._errors import refusal
from ._sites import remember_source
from ._template import Template, check_arguments
from ._tf import unconverted

P = ParamSpec("P")
R = TypeVar("R")

_binding = threading.RLock()


class _Decorator(Protocol):
    def __call__(self, func: Callable[P, R], /) -> Template[P, R]: ...


@overload
def template(name: Callable[P, R], /) -> Template[P, R]: ...


@overload
def template(
    name: str | None = None,
    *,
    allow_new: bool = False,
    compile: bool = False,
    jit_compile: bool = False,
    custom_getter: Callable[..., Any] | None = None,
) -> _Decorator: ...


@unconverted
def template(
    name: Any = None,
    *,
    allow_new: bool = False,
    compile: bool = False,
    jit_compile: bool = False,
    custom_getter: Callable[..., Any] | None = None,
) -> Any:
    """Makes a function or a method create its variables once, and reuse them on every later call.

    Args:
        name: The template's name; by default the function's.
        allow_new: Lets later calls make trainable variables too, if they have names.
        compile: Runs eager calls as a cached graph.
        jit_compile: The same, with XLA.
        custom_getter: Is asked for each `get_variable`, as in `tf.compat.v1.variable_scope`.

    >>> @template("dense")
    ... def dense(x):
    ...     w = tf.Variable(lambda: tf.ones([x.shape[-1], 1]), name="w")
    ...     return x @ w
    >>> dense(tf.ones([1, 2])).numpy().tolist()
    [[2.0]]
    >>> list(dense.named_variables)
    ['w']
    """
    cls = JitCompiled if jit_compile else Compiled if compile else Template
    make = functools.partial(cls, allow_new=allow_new, custom_getter=custom_getter)

    @unconverted
    def decorate(func: Any) -> Any:
        chosen = getattr(func, "__name__", type(func).__name__).strip("<>") if name is None or name is func else name
        check_arguments(chosen, func, custom_getter)
        return Method(chosen, func, make) if _is_method(func) else make(chosen, func)

    if callable(name):
        return decorate(name)
    if name is not None:
        check_arguments(name, decorate, custom_getter)
    return decorate


@overload
def make_template(
    name_: str,
    func_: None = None,
    create_scope_now_: bool = False,
    unique_name_: str | None = None,
    custom_getter_: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Callable[[Callable[..., R]], Template[..., R]]: ...


@overload
def make_template(
    name_: str,
    func_: Callable[..., R],
    create_scope_now_: bool = False,
    unique_name_: str | None = None,
    custom_getter_: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Template[..., R]: ...


@unconverted
def make_template(
    name_: str,
    func_: Any = None,
    create_scope_now_: bool = False,
    unique_name_: str | None = None,
    custom_getter_: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Stands in for `tf.compat.v1.make_template`. Without `func_` it is a decorator.

    Args:
        name_: The name of the template's scope, numbered if it is taken.
        func_: The function to wrap.
        create_scope_now_: Opens the scope under the current one, not under that of the first call.
        unique_name_: A scope name that is not numbered.
        custom_getter_: Is asked for each `get_variable`.
        **kwargs: Passed to `func_` on every call.
    """

    def make(name: str, func: Any, instance: object = None) -> Template[..., Any]:
        bound = functools.partial(func, **kwargs) if kwargs else func
        made = Template(name, bound, custom_getter=custom_getter_, unique_name=unique_name_, instance=instance)
        if create_scope_now_:
            made._create_scope_now()
        return made

    @unconverted
    def decorate(func: Any) -> Any:
        check_arguments(name_, func, custom_getter_)
        return Method(name_, func, make) if _is_method(func) else make(name_, func)

    check_arguments(name_, decorate, custom_getter_)
    return decorate if func_ is None else decorate(func_)


def _is_method(func: Any) -> bool:
    """Whether a function was defined in a class body. `__set_name__` is not told under `tf.function`."""
    if not inspect.isfunction(func):
        return False
    scope = func.__qualname__.rpartition(".")[0]
    return bool(scope) and not scope.endswith(">") and list(inspect.signature(func).parameters)[:1] == ["self"]


class Method:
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
        if attribute == "call" and _keras.kind_of(owner):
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
            if bound is None or bound._method[1] != id(instance):
                bound = vars(instance)[key] = self._make(
                    self._name, MethodType(self._func, instance), instance=instance
                )
                vars(bound)["_method"] = (self._func, id(instance))
                if isinstance(instance, _tf.Trackable):
                    instance._track_trackable(bound, key, overwrite=True)
            return bound
