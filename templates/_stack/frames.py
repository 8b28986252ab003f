"""Walks the stack between a template and a request for a variable."""

import sysconfig
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from .._compat.roles import Role
from .sites import Site, describe, known

_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))


class Mark(NamedTuple):
    """A library frame with a role, the frame that it called, and the number of sites under it."""

    role: Role
    frame: FrameType
    callee: FrameType | None
    depth: int


def follow(frame: FrameType | None, stop: FrameType | None) -> tuple[list[str], list[FrameType], list[Mark]]:
    """The sites, method frames and marks from `frame` out to `stop`, innermost first."""
    sites: list[str] = []
    methods = []
    marks = []
    callee = None
    while frame is not stop and frame is not None:
        code = known.get(id(frame.f_code)) or describe(frame.f_code, frame.f_globals)
        if code.is_notable:
            if not code.is_library:
                if name := (code.sites.get(frame.f_lasti) or code.site(frame)).name:
                    # Not part of the site: AutoGraph shares one conversion among equal functions.
                    sites += (frame.f_globals.get("__name__", ""), name)
            elif code.role:
                marks.append(Mark(code.role, frame, callee, len(sites)))
            if code.is_method:
                methods.append(frame)
        callee = frame
        frame = frame.f_back
    return sites, methods, marks


def has_marks(frame: FrameType | None, stop: FrameType | None) -> bool:
    """The part of `follow` that every request by name needs, at a fraction of the cost."""
    while frame is not stop and frame is not None:
        try:
            if known[id(frame.f_code)].role:
                return True
            frame = frame.f_back
        except KeyError:
            describe(frame.f_code, frame.f_globals)
    return False


def user_sites(frame: FrameType | None, stop: FrameType | None = None) -> Iterator[Site]:
    while frame is not stop and frame is not None:
        code = describe(frame.f_code, frame.f_globals)
        if not code.is_library:
            yield code.sites.get(frame.f_lasti) or code.site(frame)
        frame = frame.f_back


def location(frame: FrameType | None, stop: FrameType | None = None) -> str:
    """The user's file and line for a message: the nearest, unless an installed package has that."""
    installed = None
    for site in user_sites(frame, stop):
        if site.name and not site.location.startswith(_INSTALLED):
            return site.location
        installed = installed or site.location
    return installed or (location(stop) if stop else "an unknown line")
