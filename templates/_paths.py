"""Gives each of a template's members a path, and checks automatic numbers against saved ones."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Iterator

from ._errors import listing, refusal

_NUMBERED = re.compile(r"(.+)_\d+")


class Paths:
    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._next_number: dict[str, int] = {}
        # Paths that get "_1", "_2"... by order of arrival.
        self.numbered: set[str] = set()

    def take(self, path: str) -> str:
        self._taken.update(_with_folders(path))
        return path

    def next_free(self, base: str) -> str:
        for number in itertools.count(self._next_number.get(base, 0)):
            path = f"{base}_{number}" if number else base
            if path not in self._taken:
                self._next_number[base] = number
                break
        return path

    def take_numbered(self, base: str) -> str:
        self.numbered.add(base)
        return self.take(self.next_free(base))

    def keep_only(self, paths: Iterable[str]) -> None:
        self._taken = {folder for path in paths for folder in _with_folders(path)}
        self._next_number.clear()

    def __contains__(self, path: str) -> bool:
        return path in self._taken

    def check_numbering(self, template_name: str, ours: Iterable[str], saved: Iterable[str]) -> None:
        """Refuses saved values if a number may mean another thing here than it did there."""
        here, there = self._families(ours), self._families(saved)
        for base in sorted(here.keys() & there.keys()):
            if here[base] != there[base]:
                raise refusal(
                    template_name,
                    f"the saved state has\n{listing(sorted(there[base]))}\nbut this template made\n"
                    f"{listing(sorted(here[base]))}\nThese are numbered in the order they are made, so one could get "
                    "another's values. Give each a name of its own (name=...), or make the first call take "
                    "the branches that it took before saving, as build(...) can.",
                )

    def _families(self, paths: Iterable[str]) -> dict[str, set[str]]:
        families = collections.defaultdict(set)
        for folder in {folder for path in paths for folder in _with_folders(path)}:
            match = _NUMBERED.fullmatch(folder)
            if folder in self.numbered:
                families[folder].add(folder)
            elif match and match[1] in self.numbered:
                families[match[1]].add(folder)
        return families


def _with_folders(path: str) -> Iterator[str]:
    return itertools.accumulate(path.split("/"), "{}/{}".format)
