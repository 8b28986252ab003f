"""The captured templates of a pickle or a deep copy: which are copied, and which original each copy stands in for."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from .._errors import refusal
from .._frames.heap_walk import Reach, owned_by
from .._state.store import HasStore, Store
from .captures import Captures
from .cloning import unbuilt_stand_in
from .stand_ins import StandIns, stand_ins_of


class Same:
    """An object that `deepcopy` leaves as it is."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __deepcopy__(self, memo: Any) -> Any:
        return self._value


def describe_children(
    template: Any, captures: Captures, owned: Reach, is_deep: bool, obstacle: Callable[[Any], str | None]
) -> list[dict[str, Any]]:
    """One dict for each captured template. `obstacle` says why one that has not been called cannot be copied."""
    family, earlier, described = template._store.family(), stand_ins_of(template._store), []
    for original in captures.templates.values():
        if isinstance(earlier, Copied):
            called = earlier.known_replacement(original)
        else:
            called = earlier.replacement(original) if earlier else original
        if isinstance(called, str):
            problem: str | None = called
        else:
            problem = None if called._store in family or called in owned else obstacle(called)
        if problem == "":
            continue  # It has no values, so the copy can make one of its own.
        child = {"name": original.name, "copy": None if problem else called, "problem": problem}
        if original in owned or is_deep:
            child["original"] = original if original in owned else Same(original)
        else:
            peers = captures.named(original.name)
            child |= {"index": peers.index(original), "labels": [captures.label(peer) for peer in peers]}
        described.append(child)
    return described


class Copied(StandIns):
    """Sends a copy's calls of the original's children to their copies."""

    def __init__(self, function: Any, store: Store, children: list[Any], outside: list[Any] | None) -> None:
        super().__init__(function)
        self._name, self._children = store.name, children
        self.own.add(store)
        # For a deep copy: the variables that captured layers had by then. They are no part of any template.
        self._outside = None if outside is None else {id(variable): variable for variable in outside}

    @functools.cached_property
    def _copy_of(self) -> dict[Store, Any]:
        """For each original its copy, or else why it has none."""
        found = {}
        for child in self._children:
            if isinstance(child, tuple):
                original, copy = self._by_position(*child[:3]), child[3]
            else:
                original, copy = self._original_of(child), child["problem"] or child["copy"]
            found[original._store] = copy
        self.own |= weakref.WeakSet(copy._store for copy in found.values() if not isinstance(copy, str))
        return found

    @functools.cached_property
    def _owned(self) -> Reach:
        """What was copied along with the function. The walk is finished at once, before the user adds to it."""
        owned = owned_by(self.function)
        owned.everything()
        return owned

    def _original_of(self, child: dict[str, Any]) -> Any:
        if "original" in child:
            return child["original"]
        peers, labels = self.captures.named(child["name"]), child["labels"]
        self._check_count(child["name"], len(labels), len(peers))
        if len(peers) > 1 and labels != (now := [self.captures.label(peer) for peer in peers]):
            raise refusal(
                self._name,
                f"when it was pickled its function had the templates named {child['name']!r} as {labels}, and now it "
                f"has them as {now}. Load the pickle with the code that saved it.",
            )
        return peers[child["index"]]

    def _by_position(self, name: str, index: int, count: int) -> Any:
        """Format 1 has only the order in which a walk finds the templates."""
        reached = Reach([self.function]).everything()
        peers = [item for item in reached if issubclass(type(item), HasStore) and item.name == name]
        self._check_count(name, count, len(peers))
        return peers[index]

    def _check_count(self, name: str, then: int, now: int) -> None:
        if then != now:
            raise refusal(
                self._name,
                f"when it was pickled its function could reach {then} templates named {name!r}, and now it can "
                f"reach {now}. Load the pickle with the code that saved it.",
            )

    def known_replacement(self, original: Any) -> Any:
        """The copy of a captured template, or why it has none. One that the original never had starts unbuilt."""
        store = original._store
        if store not in self._copy_of and store not in self.own:
            if original in self._owned or self._is_own_method(original):
                self.own.add(store)
            else:
                self._copy_of[store] = twin = unbuilt_stand_in(original)
                twin._store.attach(self)
                self.own.add(twin._store)
        return self._copy_of.get(store, original)

    def _is_own_method(self, template: Any) -> bool:
        instance = getattr(getattr(template.func, "func", template.func), "__self__", None)
        return instance is not None and instance in self._owned

    def replacement(self, original: Any) -> Any:
        """The copy of a captured template."""
        if isinstance(copy := self.known_replacement(original), str):
            raise refusal(self._name, f"this copy has no {original.name!r}, which could not be copied with it. {copy}")
        return copy

    def replaced(self) -> list[Store]:
        """Those that were copied along with the function are its own."""
        templates = self.captures.templates.items()
        return [s for s, item in templates if getattr(self.known_replacement(item), "_store", None) is not s]

    def captured_layers(self) -> dict[int, Any]:
        """A pickle may be opened in another process, where the layers that it names belong to no original."""
        layers = self.captures.layers.items() if self._outside is not None else ()
        return {key: layer for key, layer in layers if layer not in self._owned}

    def may_share(self, variable: Any) -> bool:
        """A layer that was built before any template called it is used as it is, like a captured variable."""
        return id(variable) in (self._outside or ()) or variable in self._owned

    def is_needed(self) -> bool:
        """Not if all that the function refers to was copied along with it."""
        others = (item for item in self.captures.instances.values() if item not in self._owned)
        return bool(self.replaced() or self.captures.traced or self.captured_layers() or list(others))
