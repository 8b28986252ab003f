"""`template` and `make_template`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from ._compat.tf.tf_tracing import unconverted
from ._compile import signatures
from ._compiled import Compiled, JitCompiled
from ._engine.tf1.scopes import open_scope
from ._methods import Method, is_method
from ._template import Template, check_arguments

P = ParamSpec("P")
R = TypeVar("R")


class _Decorator(Protocol):
    """What `template(...)` returns, for type checkers."""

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
    input_signature: Sequence[Any] | None = None,
    custom_getter: Callable[..., Any] | None = None,
) -> _Decorator: ...


@unconverted
def template(
    name: str | Callable[P, R] | None = None,
    *,
    allow_new: bool = False,
    compile: bool = False,
    jit_compile: bool = False,
    input_signature: Sequence[Any] | None = None,
    custom_getter: Callable[..., Any] | None = None,
) -> Template[P, R] | _Decorator:
    """Makes a function or a method create its variables once, and reuse them on every later call.

    Write `@template` or `@template("name", ...)`. A method, whose first parameter must be named `self`, gets one
    template for each instance. A variable is known by its name if it comes from `get_variable`, and otherwise by the
    calls and loop turns that lead to it. If the first call fails, the template stays unbuilt. A later call that does
    not fit the first raises `TemplateError`.

    Args:
        name: The template's name; by default the function's.
        allow_new: Lets later calls make trainable variables too, if they have names.
        compile: Runs eager calls as a cached graph.
        jit_compile: The same, with XLA.
        input_signature: For a compiled template: specs for its leading arguments, as for `tf.function`. One graph
            then serves all inputs that fit them.
        custom_getter: Is asked for each `get_variable`, as in `tf.compat.v1.variable_scope`.

    Returns:
        A `Template`, which is called like the function.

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

    def make(name: str, func: Any, instance: object = None) -> Template[..., Any]:
        made = cls(name, func, allow_new=allow_new, custom_getter=custom_getter, instance=instance)
        vars(made).update({"_specs": tuple(input_signature)} if input_signature else {})
        return made

    @unconverted
    def decorate(func: Any) -> Any:
        chosen = name if isinstance(name, str) else str(getattr(func, "__name__", type(func).__name__)).strip("<>")
        check_arguments(chosen, func, custom_getter)
        if input_signature is not None:
            signatures.check(chosen, input_signature, is_compiled=cls is not Template)
        return Method(chosen, func, make) if is_method(func) else make(chosen, func)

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
    func_: Callable[..., R] | None = None,
    create_scope_now_: bool = False,
    unique_name_: str | None = None,
    custom_getter_: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Template[..., R] | Callable[[Callable[..., R]], Template[..., R]]:
    """Stands in for `tf.compat.v1.make_template`. Without `func_` it is a decorator.

    Args:
        name_: The name of the template's scope, numbered if it is taken.
        func_: The function to wrap.
        create_scope_now_: Opens the scope under the current one, not under that of the first call.
        unique_name_: A scope name that is not numbered.
        custom_getter_: Is asked for each `get_variable`.
        **kwargs: Passed to `func_` on every call.

    >>> scale = make_template("scale", lambda x, size: x * get_variable("w", [size]), size=3)
    >>> scale(1.0).shape, list(scale.named_variables)
    (TensorShape([3]), ['w'])
    """

    def make(name: str, func: Any, instance: object = None) -> Template[..., Any]:
        check_arguments(name, func, custom_getter_)
        bound = functools.partial(func, **kwargs) if kwargs else func
        made = Template(name, bound, custom_getter=custom_getter_, unique_name=unique_name_, instance=instance)
        if create_scope_now_ and not made._store.has_scope:
            open_scope(made._store)
        return made

    @unconverted
    def decorate(func: Any) -> Any:
        check_arguments(name_, func, custom_getter_)
        return Method(name_, func, make) if is_method(func) else make(name_, func)

    check_arguments(name_, decorate, custom_getter_)
    return decorate if func_ is None else make(name_, func_)
