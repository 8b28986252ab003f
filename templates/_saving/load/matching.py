"""Matches the keys given to `load` with a template's paths, and says what does not fit."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import _older_files
from ..._errors import TemplateError, listing, refusal
from ..._state.entries import Spec, VariableEntry
from ..._state.paths import is_seed
from ..._state.store import Store
from ..origins import origin_check
from . import numbered_keys
from .prefixes import Lookup, whole_of
from .renaming import Renaming
from .sources import open_source, under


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
        self,
        store: Store,
        source: object,
        prefix: str | None,
        strict: bool,
        is_optional: Callable[[Any], bool] | None,
        rename: Any,
        files_open: contextlib.ExitStack,
    ) -> None:
        self.name, self.strict, self.report = store.name, strict, LoadReport()
        self.store, self._is_optional = store, is_optional or (lambda entry: False)
        given = None if prefix is None else f"{prefix.strip('/')}/".lstrip("/")
        self._renaming = Renaming(self.name, rename)
        self.saved = open_source(store, source, given or "", self._renaming.skips, files_open)
        self.lookup = Lookup(store, self.saved, given, self._renaming)
        self._whole: tuple[str, Any] = ("", None)  # The value last read for a partition.
        self._mismatched: dict[str, str] = {}
        self._read: dict[str, str | None] = {}  # The key that each path was given.
        has_any = any(key.startswith(given or "") for key in self.saved.keys)
        if not has_any and (prefix or (strict and not is_optional)):
            scopes = sorted({key.rpartition("/")[0] for key in self.saved.keys})
            raise refusal(
                self.name,
                f"the source has nothing under the prefix\n{listing([prefix or ''], near=scopes)}\n"
                f"Pass the scope that it has as prefix=...; its scopes are:\n{listing(scopes)}",
            )

    def read(self, path: str, entry: VariableEntry) -> Any:
        key = self._read[path] = self._key_of(path, entry)
        if key is None:
            return None
        value = self._whole[1] if self._whole[0] == key else self.lookup.read(key)
        self._whole = (key, value) if entry.part_of else ("", None)
        return np.array(value, object) if isinstance(value, bytes) else value

    def _key_of(self, path: str, entry: VariableEntry) -> str | None:
        key = self.lookup.key_of(path)
        # A variable may be named like a partition without being one.
        is_anothers = "/part_" in path and not entry.part_of and whole_of(path) != path
        return None if is_anothers and key == self.lookup.key_of(whole_of(path)) else key

    def note_fit(self, path: str, problem: str | None, may_refuse: bool) -> None:
        # An earlier first call may have failed with other shapes.
        self._mismatched.pop(path, None)
        if problem:
            self._mismatched[path] = f"{path}: {problem}"
            if self.strict and may_refuse and not is_seed(path):
                raise self._refusal([], [])

    def covers(self, other: Matching) -> bool:
        ours, theirs = self.lookup, other.lookup
        if self._renaming.is_given or other._renaming.is_given:
            is_placed = bool(self.report.loaded and other.report.loaded)
            return is_placed and ours.view(ours.prefix).keys.keys() >= theirs.view(theirs.prefix).keys.keys()
        return ours.given == theirs.given and all(key in self.saved.keys for key in other.saved.keys)

    def settle_prefix(self, entries: dict[str, VariableEntry]) -> None:
        """Chooses again with all of the paths. The first call may have taken values from elsewhere by now."""
        self.lookup.choose({path: Spec(e.value.shape, e.value.dtype) for path, e in entries.items()}, is_final=True)
        read = self._read
        wrong = [path for path, key in read.items() if path in entries and key not in (None, self.lookup.key_of(path))]
        if wrong:
            raise refusal(
                self.name,
                f"the source has these in several places, and the first call took the wrong one:\n{listing(wrong)}\n"
                f"Load it again with prefix={self.lookup.prefix[:-1]!r}, or build(...) the template before loading.",
            )

    def check(self, entries: dict[str, VariableEntry]) -> None:
        prefix, names, report = self.lookup.prefix, self.saved.keys, self.report
        view = self.lookup.view(prefix)
        keys = {path: key for path, entry in entries.items() if (key := self._key_of(path, entry))}
        self._check_renaming(keys)
        known = self._check_origins()
        self._check_keys_differ(keys, entries)
        optional = _older_files.never_saved(entries, keys) | {
            path for path, entry in entries.items() if self._is_optional(entry)
        }
        required = [path for path in entries if not is_seed(path) and (path in keys or path not in optional)]
        used = {names.get(key, key) for key in (*keys.values(), *map(view.keys.__getitem__, view.absorbed))}
        retired = (folder + path for member, folder in self.store.tree().items() for path in member.retired)
        used |= {names[view.keys[path]] for path in retired if path in view.keys}
        spare = {path: key for path, key in view.keys.items() if names.get(key, key) not in used and not is_seed(path)}
        self._check_numbering(required, keys, list(spare), known)
        report.mismatched = [path for path in required if path in self._mismatched]
        report.loaded = [path for path in keys if path not in self._mismatched]
        report.missing = [path for path in required if path not in keys]
        unused = {names.get(key, key): key for key in reversed([*spare.values(), *view.displaced]) if not is_seed(key)}
        report.unused = [key.removeprefix(prefix) for name, key in reversed(unused.items()) if name not in used]
        unknown = [] if self.saved.is_checkpoint else report.unused
        self._whole = ("", None)
        if self.strict and (report.missing or report.mismatched or unknown):
            raise self._refusal(report.missing, unknown, list(entries))
        if not self.strict and (required or unknown) and all(map(is_seed, report.loaded)):
            raise self._refusal(report.missing, report.unused, list(entries))

    def _check_renaming(self, keys: dict[str, str]) -> None:
        prefix = self.lookup.prefix
        if keys and (idle := self._renaming.idle_rules(self.saved.keys, prefix)):
            raise refusal(
                self.name,
                f"rename has names that the source lacks:\n{listing(idle, near=under(prefix, self.saved.keys))}\n"
                "Each must be a key of the source, or its leading folders. Write rename={saved: ours}.",
            )
        for path, clashing in self.lookup.view(prefix).clashes.items():
            if path in keys and len({self.saved.keys[key] for key in clashing}) > 1:
                raise refusal(
                    self.name,
                    f"rename gives the path {path!r} to several keys:\n{listing(clashing)}\n"
                    "Have it give None for those to skip.",
                )

    def _check_origins(self) -> origin_check.Origins:
        """Returns those that it has checked."""
        prefix, covers = self.lookup.prefix, self._renaming.covers
        saved = self.saved.origins_in(prefix)
        # A key whose path was given to another is not loaded.
        saved = {path: at for path, at in saved.items() if path not in self.lookup.view(prefix).settled}
        saved = {path: at for path, at in saved.items() if not (is_seed(path) or covers(path) or covers(prefix + path))}
        has_prefix = bool(prefix) or self.saved.is_checkpoint
        origin_check.check(self.store, saved, self.saved.code + (f", prefix={prefix[:-1]!r}" if has_prefix else ""))
        return saved

    def _check_keys_differ(self, keys: dict[str, str], entries: dict[str, VariableEntry]) -> None:
        first: dict[str, str] = {}
        for path, key in keys.items():
            if (other := first.setdefault(key, path)) != path and not entries[path].part_of:
                raise refusal(
                    self.name,
                    f"both {other!r} and {path!r} would get the value of {key!r}. "
                    "Give the templates names of their own, or say which it is with rename=....",
                )

    def _check_numbering(
        self, ours: list[str], keys: dict[str, str], spare: list[str], known: origin_check.Origins
    ) -> None:
        lookup, may_grow = self.lookup, not self.strict
        # Origins tell what a number stood for, and count once the user has said that the model is another.
        settled = lookup.view(lookup.prefix).settled.union(known if may_grow or self._renaming.is_given else ())
        by_name: dict[Store, list[str]] = {}
        by_path, plain = [], lookup.view(lookup.prefix).keys
        for path in ours:
            outside = lookup.outside_scope(path)
            if (
                not outside
                and path in keys
                and lookup.given == ""
                and whole_of(path) not in plain
                and path not in plain
            ):
                outside = self.store, path
            if outside and (scope := lookup.tf1_scope(outside[0])) and keys.get(path, scope).startswith(scope):
                by_name.setdefault(outside[0], []).append(outside[1])
            elif path not in settled:
                by_path.append(path)
        saved = [path for path in by_path if path in keys] + [path for path in spare if path not in settled]
        numbered_keys.check(self.store, by_path, saved, may_grow, set(by_name))
        for store, paths in by_name.items():
            everything, scope = lookup.view(""), lookup.tf1_scope(store) or ""
            rest = [path for path in under(scope, everything.keys) if scope + path not in everything.settled]
            numbered_keys.check(store, paths, [path for path in rest if not is_seed(path)], may_grow, set())

    def _refusal(self, missing: list[str], unknown: list[str], paths: list[str] | None = None) -> TemplateError:
        prefix, ours = self.lookup.prefix, set(paths or ())
        others = [key for key in self.saved.keys if key.removeprefix(prefix) not in ours]
        rivals = self.lookup.rivals_of(self.store) if missing and self.lookup.given is None else []
        sections = {
            f"Missing from the source under the prefix {prefix!r}:": listing(missing, near=others),
            "Of another shape or dtype:": listing([text for at, text in self._mismatched.items() if not is_seed(at)]),
            "In the source but not in the template:": listing(unknown, near=paths or ()),
            "The source has several templates of this name, and prefix=... says which:": listing(
                [repr(rival[:-1]) for rival in rivals]
            ),
        }
        details = "".join(f"\n{title}\n{names}" for title, names in sections.items() if names)
        advice = ", or pass strict=False to load those that match" if self.strict else ""
        return refusal(
            self.name,
            f"the saved values do not fit, and none was loaded.{details}\n"
            f"Convert them, or pass rename=... or prefix=...{advice}.",
        )
