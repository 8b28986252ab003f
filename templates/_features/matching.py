"""Matches the keys given to `load` with a template's paths, and says what does not fit."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from .._errors import TemplateError, listing, refusal
from .._state.entries import VariableEntry
from .._state.store import Store
from .sources import open_source

_PART = re.compile(r"/part_\d+$")


@dataclasses.dataclass
class LoadReport:
    """What `load` did. After a `load` on an unbuilt template, the first call fills it in."""

    loaded: list[str] = dataclasses.field(default_factory=list)  # Paths that got their value.
    missing: list[str] = dataclasses.field(default_factory=list)  # Paths that the source lacks.
    mismatched: list[str] = dataclasses.field(default_factory=list)  # Paths that it has in another shape or dtype.
    unused: list[str] = dataclasses.field(default_factory=list)  # Its keys under the prefix that are no path.


class Matching:
    """One source, seen through the paths of one template."""

    def __init__(
        self, store: Store, source: object, prefix: str | None, strict: bool, is_optional: Callable[[Any], bool] | None
    ) -> None:
        self.name, self.strict, self.report = store.name, strict, LoadReport()
        self.store, self._is_optional = store, is_optional or (lambda entry: False)
        self._prefix = self._given = None if prefix is None else f"{prefix.strip('/')}/".lstrip("/")
        self.saved = open_source(self.name, source, self._given or "")
        self._whole: tuple[str, Any] = ("", None)  # The value last read for a partition.
        self._mismatched: dict[str, str] = {}
        has_any = any(key.startswith(self._given or "") for key in self.saved.keys)
        if not has_any and (prefix or (strict and not is_optional)):
            scopes = sorted({key.rpartition("/")[0] for key in self.saved.keys})
            raise refusal(
                self.name,
                f"the source has nothing under the prefix\n{listing([prefix or ''], near=scopes)}\n"
                f"Pass the scope that it has as prefix=...; its scopes are:\n{listing(scopes)}",
            )

    def choose_prefix(self, paths: list[str]) -> str:
        """The template's scope, its name or nothing: the first under which most of `paths` are saved."""
        store, keys = self.store, self.saved.keys

        def matches(prefix: str) -> tuple[int, bool]:
            found = sum(prefix + path in keys or prefix + _PART.sub("", path) in keys for path in paths)
            return found, any(key.startswith(prefix) for key in keys)

        if self._prefix is None and paths:
            names = [store.scope.name if store.has_scope else "", store.unique_name, store.name]
            self._prefix = max([f"{name}/" for name in names if name] + [""], key=matches)
        return self._prefix or ""

    def key_of(self, path: str) -> str | None:
        prefix = self.choose_prefix([path]) if self._prefix is None else self._prefix
        if prefix + path in self.saved.keys:
            return prefix + path
        whole = prefix + _PART.sub("", path)
        return whole if whole in self.saved.keys else None

    def read(self, path: str, entry: VariableEntry) -> Any:
        key = self.key_of(path)
        if key is None or not (key.endswith(path) or entry.part_of):
            return None
        value = self._whole[1] if self._whole[0] == key else self.saved.read(key)
        self._whole = (key, value) if entry.part_of else ("", None)
        return np.array(value, object) if isinstance(value, bytes) else value

    def note_fit(self, path: str, problem: str | None, may_refuse: bool) -> None:
        # An earlier first call may have failed with other shapes.
        self._mismatched.pop(path, None)
        if problem:
            self._mismatched[path] = f"{path}: {problem}"
            if self.strict and may_refuse:
                raise self._refusal([], [])

    def covers(self, other: Matching) -> bool:
        return self._given == other._given and all(key in self.saved.keys for key in other.saved.keys)

    def check(self, entries: dict[str, VariableEntry]) -> None:
        keys = {path: self.key_of(path) for path in entries}
        prefix = self._prefix or ""
        saved = [key.removeprefix(prefix) for key in self.saved.keys if key.startswith(prefix)]
        optional = {path for path, entry in entries.items() if keys[path] is None and self._is_optional(entry)}
        self._check_numbering(self.store, [path for path in entries if path not in optional], saved, set())
        used = {key.removeprefix(prefix) for key in keys.values() if key}
        report = self.report
        report.mismatched = [path for path in entries if path in self._mismatched]
        report.loaded = [path for path in entries if keys[path] and path not in self._mismatched]
        report.missing = [path for path in entries if keys[path] is None and path not in optional]
        report.unused = [path for path in saved if path not in used]
        unknown = [] if self.saved.is_checkpoint else report.unused
        self._whole = ("", None)
        if self.strict and (report.missing or report.mismatched or unknown):
            raise self._refusal(report.missing, unknown, list(entries))

    def _check_numbering(self, store: Store, ours: list[str], saved: list[str], visited: set[Store]) -> None:
        store.paths.check_numbering(store.name, ours, saved)
        visited.add(store)
        ours_under, saved_under = _by_folder(ours), _by_folder(saved)
        for child, entry in store.live_children():
            if child not in visited:
                self._check_numbering(child, ours_under.get(entry.path, []), saved_under.get(entry.path, []), visited)

    def _refusal(self, missing: list[str], unknown: list[str], paths: list[str] | None = None) -> TemplateError:
        others = [key for key in self.saved.keys if key.removeprefix(self._prefix or "") not in (paths or ())]
        sections = {
            f"Missing from the source under the prefix {self._prefix!r}:": listing(missing, near=others),
            "Of another shape or dtype:": listing(list(self._mismatched.values())),
            "In the source but not in the template:": listing(unknown, near=paths or ()),
        }
        details = "".join(f"\n{title}\n{names}" for title, names in sections.items() if names)
        return refusal(
            self.name,
            f"the saved values do not fit, and none was loaded.{details}\n"
            "Rename or convert them, pass prefix=..., or pass strict=False to load those that match.",
        )


def _by_folder(paths: list[str]) -> dict[str, list[str]]:
    # A child with an empty name has no folder.
    folders = {"": list(paths)}
    for path in paths:
        for slash in re.finditer("/", path):
            folders.setdefault(path[: slash.start()], []).append(path[slash.end() :])
    return folders
