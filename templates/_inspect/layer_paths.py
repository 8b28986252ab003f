"""The path of each layer or module that a call runs, which is called a block here.

A block with variables has their folder. Any other gets a path that no variable has, and keeps it from call to call.
Those paths are not taken from the template's own, so they never change that of a variable.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
import threading
import weakref
from collections.abc import Container, Hashable, Iterable
from types import FrameType
from typing import Any

from .._compat.bytecode import local
from .._compat.keras import keras_layers, keras_state
from .._engine.call import Call, Plugin
from .._engine.ownership.adoption import contents_of
from .._engine.place import constructions
from .._engine.place.turns import count_pass
from .._errors import PACKAGE, TemplateError
from .._frames.owners import has_folder, owners_in
from .._frames.stack import follow
from .._numbering import base_of, numbered, without_numbers
from .._state.entries import VariableEntry
from .._state.store import HasStore, Store
from .enclosures import Situation


@dataclasses.dataclass(eq=False)
class Block:
    """A layer or module, in one call of one template."""

    owner: Any
    parent: Block | None  # The block that called it first.
    folder: str  # The variable scope of that first call.
    label: str  # Its name, without Keras's counter.
    place: Hashable  # What tells it from others of that name, alike on every call.
    path: str = ""  # Within the template. It is a guess until the call has succeeded.
    has_variables_in: tuple[Store, str] | None = None  # The template that lists its variables, and their folder.
    is_in_the_open: bool = False  # Whether it ran outside all loops and branches on tensors.

    @property
    def base(self) -> str:
        """Its path without a number."""
        return (f"{self.parent.path}/" if self.parent else self.folder) + self.label


class _Numbers:
    """Hands out paths that are in no use."""

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self._next: dict[str, int] = {}

    def take(self, base: str, *others: Container[str]) -> str:
        for number in itertools.count(self._next.get(base, 0)):
            if not any(numbered(base, number) in paths for paths in (self.taken, *others)):
                break
        self._next[base] = number
        self.taken.add(path := numbered(base, number))
        return path


class _KnownPaths:
    """The paths that a template's blocks have had: by object for those that last, and by place for the others."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.numbers = _Numbers()
        self._by_place: dict[Hashable, str] = {}
        self._by_object: dict[int, str] = {}

    def recall(self, block: Block) -> str | None:
        return self._by_object.get(id(block.owner)) or self._by_place.get((block.base, block.place))

    def settle(self, taken: Container[str], blocks: Iterable[tuple[Block, str | None]]) -> None:
        """Gives one call's blocks their paths. Each comes after its parent, with the folder of its variables."""
        places: dict[str, Hashable] = {}  # Who has each path in this call. The turns of a graph loop share one.
        with self._lock:
            for block, folder in blocks:
                key = (block.base, block.place)
                path = folder[:-1] if folder else self.recall(block)
                if not path or not (folder or places.get(path, None if path in taken else key) == key):
                    path = self.numbers.take(block.base, taken, places)
                block.path, places[path], self._by_place[key] = path, key, path
                if not folder:
                    self._remember_object(block.owner, path)

    def _remember_object(self, owner: object, path: str) -> None:
        if id(owner) not in self._by_object:
            weakref.finalize(owner, self._by_object.pop, id(owner), None)
        self._by_object[id(owner)] = path


class Blocks(Plugin):
    """The blocks of one call."""

    def __init__(self) -> None:
        self._blocks: dict[int, Block] = {}
        self._guesses = _Numbers()

    def running(self, call: Call, situation: Situation, innermost: Any = None) -> list[Block]:
        """The blocks whose methods are on the stack, outermost first. `innermost` may have no method that shows it."""
        methods, is_in_the_open = situation.stack.methods, situation.enclosure is None
        owners, blocks = owners_in(methods, call.instance), list[Block]()
        if innermost is not None and all(innermost is not owner for owner in (call.instance, *owners)):
            owners.append(innermost)
        for owner in owners:
            if (has_folder(owner) or call.store.paths.folder_of(owner)) and not template_in(owner):
                if id(owner) not in self._blocks:
                    frames = (frame for frame in reversed(methods) if local(frame, "self") is owner)
                    parent = blocks[-1] if blocks else None
                    self._add(call, owner, parent, next(frames, sys._getframe()), is_in_the_open)
                blocks.append(self._blocks[id(owner)])
                blocks[-1].is_in_the_open |= is_in_the_open
        return blocks

    def _add(self, call: Call, owner: Any, parent: Block | None, frame: FrameType, is_in_the_open: bool) -> None:
        label, known = _label(call, owner), call.store.part(_KnownPaths)
        place = constructions.place_of(call, owner) or _place_of_call(call, frame, f"{label} in {id(parent)}")
        block = self._blocks[id(owner)] = Block(owner, parent, call.scope.folder, label, place)
        if path := (_folder_of(call, block) or "")[:-1] or known.recall(block):
            block.path = path
        elif is_in_the_open:
            block.path = self._guesses.take(block.base, call.store.paths, known.numbers.taken)
        else:
            block.path = block.base

    def succeeded(self, call: Call) -> None:
        # An eager call and a trace differ in how many the others are, so these get their numbers first.
        blocks = sorted(self._blocks.values(), key=lambda block: not block.is_in_the_open)
        call.store.part(_KnownPaths).settle(call.store.paths, ((block, _folder_of(call, block)) for block in blocks))
        for block in blocks:
            # A layer that a parent has made and passed in is the parent's.
            calls = reversed((call, *call.ancestors()))
            folders = ((each.store, each.part(_VariableFolders).of(each, block.owner)) for each in calls)
            block.has_variables_in = next(((store, folder) for store, folder in folders if folder), None)


def template_in(layer: Any) -> HasStore | None:
    """The template that one of our own layers calls. That is a child, so the layer needs no path besides."""
    return getattr(layer, "template", None) if type(layer).__module__.startswith(f"{PACKAGE}.") else None


def _folder_of(call: Call, block: Block) -> str | None:
    folder = call.part(_VariableFolders).of(call, block.owner)
    return folder or (block.folder if keras_state.has_variable_scope(block.owner) else None)


class _VariableFolders:
    """Finds the folder of a block's variables. A copy of a template has their paths, but not whose folders they are."""

    def __init__(self) -> None:
        self._paths: dict[int, str] | None = None  # By the id of the variable, for those that have no folders.

    def of(self, call: Call, owner: Any) -> str | None:
        if self._paths is None:
            entries = set(call.store.members.copy().values()).difference(call.store.by_name.copy().values())
            self._paths = {id(e.value): e.path for e in entries if isinstance(e, VariableEntry) and not e.folders}
        return call.folder_of(owner) or (self._from_paths(owner, self._paths, set()) if self._paths else None)

    def _from_paths(self, owner: Any, paths: dict[int, str], seen: set[int]) -> str | None:
        seen.add(id(owner))
        weights, parts = contents_of(owner)
        inside = itertools.chain(
            (paths.get(id(variable)) for variable, _, _ in weights),
            (self._from_paths(part, paths, seen) for part in parts if id(part) not in seen),
        )
        folders = (path.removesuffix("/").rpartition("/")[0] for path in inside if path)
        name = without_numbers(keras_state.label(owner)[0])
        return next((f"{folder}/" for folder in folders if f"/{without_numbers(folder)}".endswith(f"/{name}")), None)


def _label(call: Call, owner: Any) -> str:
    """Only for a layer that the call has made is it known whether "dense_3" was chosen or counted."""
    if id(name := keras_layers.name_of(owner)) in call.counted_names():
        return base_of(name)
    plain, chosen = keras_state.label(owner)[0], keras_state.label(owner, call.counted_names())[0]
    return chosen if chosen != plain and call.is_older_than(owner) else plain


def _place_of_call(call: Call, frame: FrameType, name: str) -> Hashable:
    stack = follow(frame.f_back, call.frame)
    with contextlib.suppress(TemplateError):  # The turns of a loop cannot be told apart, which only a variable minds.
        place, passes, _ = count_pass(call, stack, call.scope.folder, name)[0]
        return place.sites, place.turns, passes
    return tuple(stack.sites), call.passes.add((*stack.sites, name))
