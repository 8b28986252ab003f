"""The `rename` argument of `load`: which path each key of the source stands for."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ..._errors import refusal


@dataclasses.dataclass
class View:
    """The keys under one prefix, after renaming."""

    keys: dict[str, str] = dataclasses.field(default_factory=dict)  # By path.
    settled: set[str] = dataclasses.field(default_factory=set)  # The paths that `rename` chose.
    displaced: list[str] = dataclasses.field(default_factory=list)  # Keys whose path it gave to another.
    clashes: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # Paths that it gave to several.
    absorbed: set[str] = dataclasses.field(default_factory=set)  # Paths that were stacked or unstacked into others.

    def add(self, path: str, key: str, is_settled: bool) -> None:
        other = self.keys.setdefault(path, key)
        if other != key and is_settled and path in self.settled:
            self.clashes.setdefault(path, [other]).append(key)
        elif other != key:
            self.keys[path] = key if is_settled else other
            self.displaced.append(other if is_settled else key)
        if is_settled:
            self.settled.add(path)


class Renaming:
    """A mapping from keys or their leading folders to ours, a function from key to path, or neither."""

    def __init__(self, template_name: str, rename: Any) -> None:
        self._name, self._function, self._table = template_name, None, {}
        if isinstance(rename, Mapping) and all(isinstance(old, str) for old in rename):
            for old, new in rename.items():
                self._table[old.strip("/").removesuffix(":0")] = self._checked(old, new)
        elif callable(rename):
            self._function = functools.cache(rename)
        elif rename is not None:
            raise refusal(template_name, f"rename takes a mapping of strings, or a function; got {rename!r}.")
        self.is_given = bool(self._function or self._table)

    def _checked(self, key: str, path: object) -> str | None:
        if path is None or isinstance(path, str):
            return path and path.strip("/")
        raise refusal(self._name, f"rename gives {path!r} for {key!r}. It must give a path, or None to skip the key.")

    def _rule_for(self, key: str) -> str | None:
        """The longest part of the key that the mapping has."""
        while key and key not in self._table:
            key = key.rpartition("/")[0]
        return key if key in self._table else None

    def covers(self, key: str) -> bool:
        return self.is_given and bool(self._function or self._rule_for(key) is not None)

    def path_of(self, key: str) -> str | None:
        if self._function:
            return self._checked(key, self._function(key))
        if not self._table or (old := self._rule_for(key)) is None:
            return key
        new = self._table[old]
        return None if new is None else f"{new}/{key.removeprefix(old).lstrip('/')}".strip("/")

    def skips(self, key: str) -> bool:
        return self.is_given and self.path_of(key) is None

    def view(self, keys: Collection[str], prefix: str, is_guess: bool) -> View:
        """A function cannot know a prefix that is guessed from the template's scope, so it then gets whole keys."""
        if not self.is_given:
            return View({key.removeprefix(prefix): key for key in keys if key.startswith(prefix)})
        view, may_reach_out = View(), is_guess and any(key.startswith(prefix) for key in keys)
        for key in keys:
            rest = key.removeprefix(prefix) if key.startswith(prefix) else None
            if self._function and is_guess:
                if (path := self.path_of(key)) is not None and path.startswith(prefix):
                    view.add(path.removeprefix(prefix), key, True)
            elif rest is not None and self.covers(rest):
                if (path := self.path_of(rest)) is not None:
                    view.add(path, key, True)
            elif (rest is not None or may_reach_out) and self.covers(key):
                if (path := self.path_of(key)) is not None:
                    view.add(path.removeprefix(prefix), key, True)
            elif rest is not None:
                view.add(rest, key, False)
        return view

    def idle_rules(self, keys: Iterable[str], prefix: str) -> list[str]:
        """What the mapping names and the source lacks."""
        names = (name for key in (keys if self._table else ()) for name in (key, key.removeprefix(prefix)))
        used = set(map(self._rule_for, names))
        return [old for old in self._table if old not in used]
