"""Walks the stack between a template and a request for a variable."""

import sys
import threading
import traceback
from types import FrameType
from typing import NamedTuple

from .._compat.libraries import is_library
from .._compat.roles import REPEATING, Role
from .sites import Site, describe, known

new_tuple = tuple.__new__  # Three times as fast as a named tuple's own constructor.


class Mark(NamedTuple):
    """A library frame with a role, the frame that it called, and the number of steps under it."""

    role: Role
    frame: FrameType
    callee: FrameType | None
    depth: int


class Step(NamedTuple):
    """A frame of the user's code, and its site."""

    frame: FrameType
    site: Site


class Stack(NamedTuple):
    """The frames between a request and its template, innermost first."""

    sites: list[str]  # The module and the name of each site.
    methods: list[FrameType]
    marks: list[Mark]
    steps: list[Step]


def follow(frame: FrameType | None, stop: FrameType | None) -> Stack:
    sites: list[str] = []
    steps: list[Step] = []
    methods, marks, callee = [], [], None
    while frame is not stop and frame is not None:
        code = known.get(id(frame.f_code)) or describe(frame.f_code, frame.f_globals)
        if code.is_notable:
            if not code.is_library:
                site = code.sites.get(frame.f_lasti) or code.site(frame)
                # Comprehensions and AutoGraph split one function into several frames, which the other mode lacks.
                if site.name or site.is_blind or (site.node and (not steps or _is_another(steps[-1].site, site))):
                    steps.append(new_tuple(Step, (frame, site)))
                if site.name:
                    # Not part of the site: AutoGraph shares one conversion among equal functions.
                    sites += (frame.f_globals.get("__name__", ""), site.name)
            elif code.role:
                marks.append(Mark(code.role, frame, callee, len(steps)))
            if code.is_method:
                methods.append(frame)
        callee = frame
        frame = frame.f_back
    return new_tuple(Stack, (sites, methods, marks, steps))


def _is_another(inner: Site, outer: Site) -> bool:
    return inner.definition is not outer.definition or inner.source is not outer.source


def has_marks(frame: FrameType | None, stop: FrameType | None) -> bool:
    """Whether a request is in code that a library may run again. Unlike `follow`, it is cheap enough for each one."""
    while frame is not stop and frame is not None:
        try:
            if (role := known[id(frame.f_code)].role) is not None and role in REPEATING:
                return True
        except KeyError:
            describe(frame.f_code, frame.f_globals)
            continue
        frame = frame.f_back
    return False


def current_task() -> object:
    """The item of a thread pool that this thread is working on, or else the thread."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_pools = (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("concurrent.futures.thread", "run")
        if is_pools and hasattr(task := frame.f_locals["self"], "future"):
            return task
    return threading.current_thread()


def location(frame: FrameType | None, stop: FrameType | None = None) -> str:
    """The user's file and line for a message: the nearest, unless a library has that."""
    in_library: str | None = None
    while frame is not stop and frame is not None:
        if not (code := describe(frame.f_code, frame.f_globals)).is_library:
            site = code.sites.get(frame.f_lasti) or code.site(frame)
            if site.name and not is_library(frame.f_globals.get("__name__")):
                return site.location
            in_library = in_library or site.location
        frame = frame.f_back
    return in_library or (location(stop) if stop else "an unknown line")
