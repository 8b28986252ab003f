"""The one error class, and the wording that its messages share."""

import difflib
from collections.abc import Collection, Iterable

from ._compat.tf.tf_tracing import PassesThrough

PACKAGE = __name__.rpartition(".")[0]
_MOST_NAMES_SHOWN = 20


class TemplateError(PassesThrough, ValueError):
    """A template cannot give the right variable. The message has the cause and the fix.

    It is a `ValueError`, and keeps its type and message inside `tf.function` and Keras layers.
    """

    __module__ = "templates"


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
