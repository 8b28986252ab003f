"""Gives each of a template's members a path, and checks automatic numbers against saved ones."""

import collections
import itertools
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from .._compat.keras.keras_layers import name_of
from .._compat.libraries import is_named_by_graph
from .._errors import listing, refusal
from .._numbering import base_of, numbered, with_folders


class Former(NamedTuple):
    """What an older file may have in the place of a folder."""

    folder: str | None = None  # The provisional one that its layer had before.
    name: str = ""  # Its layer's own name, with any counter.
    was_folder: bool = False  # Whether that name was the folder's.


class Paths:
    """The paths that are in use in one template."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._next_number: dict[str, int] = {}
        self._folders: dict[int, str] = {}  # By the id of the layer or object that has the folder.
        self.provisional: set[str] = set()  # The folders of layers that have made nothing but a seed.
        self.former: dict[str, Former] = {}  # By folder.
        self.numbered: set[str] = set()  # Paths that get "_1", "_2"... by order of arrival.

    def take(self, path: str) -> str:
        self._taken.update(with_folders(path))
        return path

    def next_free(self, base: str) -> str:
        for number in itertools.count(self._next_number.get(base, 0)):
            if (path := numbered(base, number)) not in self._taken:
                self._next_number[base] = number
                break
        return path

    def take_numbered(self, base: str) -> str:
        self.numbered.add(base)
        return self.take(self.next_free(base))

    def folder_of(self, owner: object) -> str | None:
        return self._folders.get(id(owner))

    def folders(self) -> dict[int, str]:
        """The folder of each object that has one, by its id."""
        return self._folders.copy()

    def choose_folder(self, owner: object, base: str) -> str:
        """The folder of an object's variables: the one that it has, or else `base` with the next free number."""
        return self.folder_of(owner) or self.move_folder(owner, base)

    def move_folder(self, owner: object, base: str, is_provisional: bool = False) -> str:
        """Gives an object the next free number of `base`, whatever folder it had."""
        folder = self.take_numbered(base) + "/"
        name = name_of(owner)
        self.former[folder] = Former(
            self.folder_of(owner), name, name.startswith("private_") or is_named_by_graph(owner)
        )
        self.provisional.update([folder] * is_provisional)
        return self.give_folder(owner, folder)

    def give_folder(self, owner: object, folder: str) -> str:
        self._folders[id(owner)] = folder
        if hasattr(type(owner), "__weakref__"):  # Any other is a `once` object, which lives as long as its path.
            weakref.finalize(owner, self._folders.pop, id(owner), None)
        return folder

    def release(self, path: str) -> None:
        self._taken.discard(path)
        self._next_number.clear()

    def keep_only(self, paths: Iterable[str]) -> None:
        self._taken = {folder for path in paths for folder in with_folders(path)}
        self._next_number.clear()
        for owner, folder in self._folders.copy().items():
            if folder[:-1] not in self._taken:
                self._folders.pop(owner, None)

    def __contains__(self, path: object) -> bool:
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
        for folder in {folder for path in paths for folder in with_folders(path)}:
            if (base := folder if folder in self.numbered else base_of(folder)) in self.numbered:
                families[base].add(folder)
        return families


def is_seed(path: str) -> bool:
    """Whether a path is that of Keras's random state. It is no parameter, and a file may have it or lack it."""
    return path.rpartition("/")[2].startswith("seed_generator_state")
