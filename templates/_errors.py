"""The one error class, and the wording that its messages share."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable

_MOST_NAMES_SHOWN = 20


class TemplateError(ValueError):
    """A template cannot give the right variable. The message has the cause and the fix."""

    __module__ = "templates"
    # Without these, AutoGraph and Keras would re-raise a copy with a longer message.
    ag_pass_through = True
    _keras_call_info_injected = True


def refusal(template_name: str, problem: str) -> TemplateError:
    return TemplateError(f"Template {template_name!r}: {problem}")


def listing(names: Collection[str], near: Iterable[str] = ()) -> str:
    """One indented line for each name, with its closest match in `near`."""
    candidates = list(near)
    lines = []
    for name in list(names)[:_MOST_NAMES_SHOWN]:
        matches = difflib.get_close_matches(name, candidates, n=1)
        lines.append(f"  {name}" + (f" (near match: {matches[0]})" if matches else ""))
    if len(names) > len(lines):
        lines.append(f"  and {len(names) - len(lines)} more")
    return "\n".join(lines)
