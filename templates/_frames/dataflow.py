"""Follows a value back through the source of the frames on the stack, to the arguments of the template's function."""

import ast
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

import numpy as np

from .loops import value_of
from .stack import Step
from .syntax import Function, arguments_for, computed_from, is_random_name, last_name


def first_argument(step: Step) -> list[ast.AST]:
    """The value in `tf.Variable(value)` or `variable.assign(value)`."""
    call = step.site.node
    if not isinstance(call, ast.Call):
        return []
    named = [
        keyword.value for keyword in call.keywords if keyword.arg in ("initial_value", "value", "initializer", None)
    ]
    return [*(call.args[:1] or named)]


def trace_back(steps: Sequence[Step], only_numbers: bool) -> tuple[set[str] | None, bool]:
    """The outermost function's parameters that go into the innermost call's first argument, and whether it is random.

    None stands for all, where there is no source. With `only_numbers`, it follows only floats and NumPy arrays.
    """
    steps = [step for step in steps if step.site.name]
    reached: set[tuple[Function, str]] = set()
    is_random, inner = False, None
    for step in steps:
        site, call = step.site, step.site.node
        if not (isinstance(call, ast.Call) and site.function):
            return None, is_random or _draws(step.frame.f_code, step.frame.f_globals)
        passed = [name for function, name in reached if function is inner]
        start = (
            [node for name in passed for node in arguments_for(call, inner, name)] if inner else first_argument(step)
        )
        is_followed: Callable[[str], bool] = _is_number_in(step.frame) if only_numbers else bool
        nodes, parameters = computed_from(site.source, start, is_followed)
        is_random = is_random or any(_is_random(node, step.frame) for node in nodes)
        reached = {pair for pair in reached if pair[0] is not inner} | parameters
        inner = site.function
    return {name for function, name in reached if function is inner}, is_random


def _is_number_in(frame: FrameType) -> Callable[[str], bool]:
    return lambda name: isinstance(value_of(name, frame), (float, np.ndarray, np.floating))


def _is_random(node: ast.AST, frame: FrameType) -> bool:
    if not isinstance(node, (ast.Name, ast.Attribute)):
        return False
    value = value_of(node, frame)
    code = getattr(value, "__code__", None) or getattr(type(value).__call__, "__code__", None)
    namespace = getattr(value, "__globals__", {})
    is_users = isinstance(code, CodeType) and not str(namespace.get("__name__")).startswith(("tensorflow", "numpy"))
    return is_random_name(last_name(node)) or (is_users and _draws(code, namespace))


def _draws(code: Any, namespace: dict[str, Any], depth: int = 2) -> bool:
    """Whether a function names a source of random numbers, itself or in a function that it calls."""
    helpers = (getattr(namespace.get(name), "__code__", None) for name in code.co_names if depth)
    inner = [other for other in (*helpers, *code.co_consts) if isinstance(other, CodeType)]
    names = (*code.co_names, *code.co_freevars, *code.co_varnames)
    return any(map(is_random_name, names)) or any(_draws(other, namespace, max(depth - 1, 0)) for other in inner)
