"""Follows a value back through the source of the frames on the stack, to the arguments of the template's function."""

import ast
import functools
from collections.abc import Callable, Iterable, Sequence
from types import FrameType, ModuleType

import numpy as np

from .names import draws, gives_only_a_shape, value_of
from .stack import Step
from .syntax import Function, arguments_for, computed_from


def _value_given(step: Step) -> list[ast.AST]:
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
    is_drawn, inner = False, None
    for step in steps:
        site, call = step.site, step.site.node
        if not (isinstance(call, ast.Call) and site.function):
            return None, is_drawn or _code_draws(step.frame)
        passed = [name for function, name in reached if function is inner]
        start = [node for name in passed for node in arguments_for(call, inner, name)] if inner else _value_given(step)
        is_followed: Callable[[str], bool] = _is_number_in(step.frame) if only_numbers else bool
        nodes, parameters = computed_from(site.source, start, is_followed, functools.partial(value_parts, step.frame))
        is_drawn = is_drawn or any(draws(value_of(node, step.frame)) for node in nodes)
        reached = {pair for pair in reached if pair[0] is not inner} | parameters
        inner = site.function
    return {name for function, name in reached if function is inner}, is_drawn


def _is_number_in(frame: FrameType) -> Callable[[str], bool]:
    return lambda name: isinstance(value_of(name, frame), (float, np.ndarray, np.floating))


def value_parts(frame: FrameType, node: ast.AST) -> Iterable[ast.AST]:
    """The parts of an expression whose values, and not just whose shapes, go into it."""
    if gives_only_a_shape(node, frame):
        return ()
    if isinstance(node, ast.Call) and any(draws(value_of(part, frame), 0) for part in ast.walk(node.func)):
        # The other arguments of a random op are its shape, range or seed.
        return [node.func, *(keyword.value for keyword in node.keywords if keyword.arg in ("mean", "loc"))]
    return ast.iter_child_nodes(node)


def _code_draws(frame: FrameType) -> bool:
    """For code without source."""
    code = frame.f_code
    values = [value_of(name, frame) for name in (*code.co_names, *code.co_varnames, *code.co_freevars)]
    modules = [vars(value) for value in values if issubclass(type(value), ModuleType)]
    return any(map(draws, [*values, *(module.get(name) for module in modules for name in code.co_names)]))
