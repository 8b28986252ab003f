"""`expose`, and the outputs that `Template.with_outputs` picks from a recorded call."""

import difflib
import fnmatch
import itertools
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeVar

from .._compat.tf import tf_graphs
from .._compat.tf.tf_tracing import unconverted
from .._engine.call import running
from .._errors import TemplateError, refusal
from .._state.entries import VariableEntry
from .._state.store import Store
from .enclosures import Enclosure
from .recorder import Visit, VisitPaths, recorders_of

T = TypeVar("T")
Outputs = dict[str, list[Any]]

_RETURN_IT = "A graph cannot return a tensor from there. Return it from the {}, and pass that result to expose(...)"
_FIXES = {
    Enclosure.LOOP: _RETURN_IT.format("loop"),
    Enclosure.BRANCH: _RETURN_IT.format("branch"),
    Enclosure.FUNCTION: "Put tf.function around the result of with_outputs instead, or give the child compile=True",
    Enclosure.RECOMPUTATION: "It would have no gradient. Call without a tape, or without tf.recompute_grad",
}


@unconverted
def expose(value: T, name: str) -> T:
    """Returns `value`, and offers it to `with_outputs` and `summary` under the path that a variable `name` would have.

    >>> @template
    ... def rectify(x):
    ...     return tf.nn.relu(expose(x - 3.0, "shifted"))
    >>> result, outputs = rectify.with_outputs()(1.0)
    >>> float(result), outputs
    (0.0, {'shifted': [-2.0]})
    """
    if not (isinstance(name, str) and name):
        raise TemplateError(f"expose takes a value and then a name, as in expose(x, 'logits'); got the name {name!r}.")
    if (call := running.call) and call.plugins:
        for recorder in recorders_of(call):
            recorder.exposed(call, value, name, sys._getframe(1))
    return value


def check_patterns(store: Store, patterns: Sequence[object]) -> None:
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise refusal(
                store.name,
                f"with_outputs takes patterns, and returns the function to call, as in "
                f"with_outputs('*/attention', 'logits')(x); got {pattern!r}.",
            )


def pick(root: Visit, patterns: Sequence[str]) -> Outputs:
    """The outputs whose paths match, in the order of the calls."""
    paths = VisitPaths(root)
    visits: dict[str, list[Visit]] = {}
    enclosed: dict[str, Enclosure] = {}
    # Recomputing takes away only gradients.
    harmless = (None, Enclosure.RECOMPUTATION if tf_graphs.nothing_records() else None)
    for visit in root.descendants():
        if visit.has_output and not visit.repeats and (path := paths.path_of(visit)):
            if visit.enclosure in harmless:
                visits.setdefault(path, []).append(visit)
            elif visit.enclosure:
                enclosed[path] = visit.enclosure
    if patterns:
        enclosed = {path: Enclosure.FUNCTION for path in _out_of_sight(paths) if path not in visits} | enclosed
        wanted = {path for pattern in patterns for path in _matching(root.store, pattern, visits, enclosed)}
        visits = {path: found for path, found in visits.items() if path in wanted}
    return {path: _outputs_of(root.store, path, found) for path, found in visits.items()}


def _out_of_sight(paths: VisitPaths) -> Iterator[str]:
    """The children and layers in graphs that have been traced before, for which no Python has run in this call."""
    for store, prefix in paths.prefixes.items():
        yield from (prefix + entry.path for _, entry in store.live_children() if entry.is_unseen)
        for entry in store.members.copy().values():
            if isinstance(entry, VariableEntry) and entry.traced_in:
                yield from (prefix + folder[:-1] for folder in entry.folders if folder)
                yield from [prefix[:-1]] if prefix else ()


def _matching(store: Store, pattern: str, paths: Collection[str], enclosed: dict[str, Enclosure]) -> list[str]:
    for path, enclosure in enclosed.items():
        if matches(path, pattern):
            raise refusal(
                store.name,
                f"with_outputs({pattern!r}) asks for {path!r}, which is computed inside {enclosure.value}. "
                f"{_FIXES[enclosure]}; or use a pattern that leaves it out.",
            )
    if found := [path for path in paths if matches(path, pattern)]:
        return found
    nearest = "".join(f"\n  {path}" for path in nearest_paths(pattern, paths))
    raise refusal(
        store.name,
        f"with_outputs({pattern!r}) matches no child, layer or exposed value of this call. "
        + (f"The nearest paths are:{nearest}\n" if nearest else "It has none. ")
        + "A pattern must match a whole path, and `*` stands for any text. What runs inside an inner tf.function or "
        "in another thread is not seen. For the result of a plain function, such as slim's, write expose(value, name).",
    )


def matches(path: str, pattern: str) -> bool:
    return path == pattern or fnmatch.fnmatchcase(path, pattern)


def nearest_paths(pattern: str, paths: Collection[str]) -> list[str]:
    matcher = difflib.SequenceMatcher(b=pattern.replace("*", "").strip("/"))

    def likeness(text: str) -> float:
        matcher.set_seq1(text)
        return matcher.ratio()

    return sorted(paths, key=lambda path: -max(map(likeness, [path, *path.split("/")])))[:5]


def _outputs_of(store: Store, path: str, visits: list[Visit]) -> list[Any]:
    exposed = [visit.output for visit in visits if isinstance(visit.subject, str)]
    # A cell that is made and wrapped in the call has the path of its template.
    called = [visit.output for visit in visits if isinstance(visit.subject, Store)]
    called = called or [visit.output for visit in visits if not isinstance(visit.subject, str)]
    if exposed and called and any(one is not other for one, other in itertools.zip_longest(exposed, called)):
        raise refusal(
            store.name,
            f"{path!r} is both an exposed value and a layer or child, so their outputs would be mixed up. "
            "Pass another name to expose.",
        )
    return called or exposed
