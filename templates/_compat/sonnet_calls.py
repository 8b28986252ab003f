"""Hears of the calls of Sonnet modules. Sonnet has no hook for them and no state to stand in for, but Python has."""

import functools
import sys
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from .bytecode import first_argument

# It gets a module and the frame of its `__call__`, and returns what to call with the output.
Listener = Callable[[Any, FrameType], Callable[[Any], None]]

_CALLS = frozenset({"__call__", "tf____call__"})  # The second is AutoGraph's.


def is_module(item: object) -> bool:
    sonnet = sys.modules.get("sonnet")
    return sonnet is not None and issubclass(type(item), getattr(sonnet, "Module", ()))


def is_sonnets(item: object) -> bool:
    """Whether it is a module or a class of modules, or a function that imports Sonnet as it runs."""
    if type(item) is FunctionType:
        return "sonnet" in item.__code__.co_names
    base = getattr(sys.modules["sonnet"], "Module", ())
    return issubclass(item if issubclass(type(item), type) else type(item), base)  # type: ignore[arg-type]


def listen(listener: Listener) -> Callable[[], None] | None:
    """Reports this thread's modules until the result is called. None if Python has no hook left for that."""
    hooks = (sys.getprofile(), sys.gettrace())
    if any(getattr(hook, "listener", None) is listener for hook in hooks):
        return lambda: None
    if None not in hooks:
        return None
    # A debugger that starts during the call would take the place of a trace function.
    install: Any = sys.setprofile if hooks[0] is None else sys.settrace
    install(_hook_for(listener))
    return functools.partial(install, None)


def _hook_for(listener: Listener) -> Callable[..., Any]:
    """A function that serves as a profile function or as a trace function."""
    running: list[tuple[FrameType, Any, Callable[[Any], None]]] = []

    def hook(frame: FrameType, event: str, output: Any) -> Any:
        if event == "call" and frame.f_code.co_name in _CALLS:
            # A module's `super().__call__` is no second call.
            if is_module(module := first_argument(frame)) and not (running and running[-1][1] is module):
                running.append((frame, module, listener(module, frame)))
                return hook
        elif running and event == "return" and running[-1][0] is frame:
            running.pop()[2](output)
        return None

    vars(hook)["listener"] = listener
    return hook
