"""The captured templates of a pickle or a deep copy: which are copied, and which original each copy stands in for."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from .._engine.call import Call
from .._errors import refusal
from .._frames.heap_walk import Reach, owned_by
from .._older_files import child_of_format_1
from .._saving.tokens import object_of, token_of
from .._state.store import Store
from .captures import Captures
from .cloning import unbuilt_stand_in
from .stand_ins import StandIns, stand_ins_of


def describe_children(
    template: Any, captures: Captures, owned: Reach, is_deep: bool, obstacle: Callable[[Any], str | None]
) -> list[dict[str, Any]]:
    """One dict for each captured template. `obstacle` says why one that has not been called cannot be copied."""
    family, earlier, described = template._store.tree(), stand_ins_of(template._store), []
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
        if original in owned:
            child["original"] = original
        elif is_deep:
            child["token"] = token_of(original)
        else:
            peers = captures.named(original.name)
            child |= {"index": peers.index(original), "labels": [captures.label(peer) for peer in peers]}
        described.append(child)
    return described


class Copied(StandIns):
    """Sends a copy's calls of the original's children to their copies."""

    def __init__(self, function: Any, store: Store, state: dict[str, Any]) -> None:
        super().__init__(function)
        self._name, self.own = store.name, weakref.WeakSet([store])
        self._children = [each if type(each) is dict else child_of_format_1(each) for each in state["stand_ins"]]
        self._originals = {child["token"]: object_of(child["token"]) for child in self._children if "token" in child}
        # In another process these are gone, and the layers that the function names belong to no original.
        self._layers, self._outside = (
            {id(item): item for item in map(object_of, state.get(kind) or ()) if item is not None}
            for kind in ("captured_layers", "outside_variables")
        )

    @functools.cached_property
    def _copy_of(self) -> dict[Store, Any]:
        """For each original its copy, or else why it has none."""
        found = {self._original_of(child)._store: child["problem"] or child["copy"] for child in self._children}
        self.own |= weakref.WeakSet(copy._store for copy in found.values() if not isinstance(copy, str))
        return found

    @functools.cached_property
    def _owned(self) -> Reach:
        """What was copied along with the function. The walk is finished at once, before the user adds to it."""
        owned = owned_by(self.function)
        owned.everything()
        return owned

    def _original_of(self, child: dict[str, Any]) -> Any:
        if "original" in child or "token" in child:
            return child.get("original") or self._originals[child["token"]]
        name, labels = child["name"], child["labels"]
        peers = [each for each in self.captures.templates.values() if each.name == name]
        peers = peers if None in labels else self.captures.named(name)
        now = [self.captures.label(peer) for peer in peers]
        if len(labels) != len(now) or (len(now) > 1 and None not in labels and labels != now):
            raise refusal(
                self._name,
                f"when it was pickled its function could reach {len(labels)} templates named {name!r}, as {labels}, "
                f"and now it has them as {now}. Load the pickle with the code that saved it.",
            )
        return peers[child["index"]]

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
        """Those that the original captures, unless they were copied along with the function."""
        return {key: layer for key, layer in self._layers.items() if key in self.captures.layers}

    def is_anothers(self, layer: Any, call: Call) -> bool:
        """Whether `once` has given it a layer that the original has or will get."""
        return id(layer) in self._layers

    def may_share(self, variable: Any) -> bool:
        """A layer that was built before any template called it is used as it is, like a captured variable."""
        return id(variable) in self._outside or variable in self._owned

    def is_needed(self) -> bool:
        """Not if all that the function refers to was copied along with it."""
        others = (item for item in self.captures.instances.values() if item not in self._owned)
        return bool(self.replaced() or self.captures.traced or self.captured_layers() or list(others))
