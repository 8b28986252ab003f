"""Decides which recorded thing a request without a `get_variable` name stands for (rules 3, 4, 6)."""

import itertools
import re
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from ..._compat.bytecode import first_argument, local
from ..._compat.keras import keras_layers, keras_state
from ..._compat.libraries import is_library
from ..._compat.roles import Role
from ..._compat.tf.tf_graphs import SCOPE
from ..._frames import idioms
from ..._frames.heap_walk import Reach, is_held
from ..._frames.names import value_of
from ..._frames.owners import has_folder, kind_of, owners_in
from ..._frames.sites import SiteText
from ..._frames.stack import Stack, follow
from ..._numbering import base_of
from ..._state.entries import Key, Place
from ..._state.paths import is_seed
from ..call import Call, running
from ..checks import check_marks
from ..pass_counts import Repetition
from ..thread_locks import claim
from . import constructions
from .turns import Turns, count_pass

# What stands for the name of a variable and of a `once` object that have none.
UNNAMED = (None, "", "once()")


class Label(NamedTuple):
    """The part that a layer has in its variables' paths."""

    owner: Any
    text: str
    is_chosen: bool  # Whether the user named the layer.


def without_counted_names(name: str, outer: Sequence[Label]) -> str:
    """For a name such as `self.name + "conv"`, which has the counter of a layer around it."""
    for label in reversed(outer):
        if (own := keras_layers.name_of(label.owner)) != label.text and own in name and name != own:
            return name.replace(own, label.text, 1)
    return name


class _Sublayers(dict[int, tuple[Any, ...]]):
    """For one call: the sublayers that lead to each Keras 3 variable, by its id."""


class Asker:
    """Who asks for a variable, as far as the stack tells."""

    owners: Sequence[Any] = ()  # The objects whose methods ask, outermost first.
    outside: Sequence[Any] = ()  # Those that are older than the call. One may turn out to keep what is made.
    labels: Sequence[Label] = ()  # Those that have a folder.
    weight: keras_layers.Weight | None = None  # What Keras knows of the variable.
    is_recorded = True  # False for a library's own bookkeeping.

    def __init__(self, call: Call, name: str | None, frame: Any) -> None:
        self.call, self.name, self.frame, self.folder = call, name, frame, call.scope.folder
        _, methods, self.marks, _ = follow(frame, call.frame)
        self._find_owners(methods, None)
        self._label()

    def _find_owners(self, methods: list[FrameType], instance: object) -> None:
        self.owners = owners_in(methods, self.call.instance) + ([] if instance is None else [instance])
        if self.owners and kind_of(self.owners[-1]) == "variable":
            *self.owners, wrapper = self.owners
            self.weight = keras_layers.Weight(wrapper)
            if base_of(self.name or "") == "variable":
                self.name = None
            if self.owners and keras_layers.is_filled_late(self.owners[-1], self.frame):
                self._find_sublayers(wrapper)
        for mark in self.marks:
            if mark.role is Role.ADD_WEIGHT:
                self.weight = keras_layers.weight_being_added(mark.frame)
            elif mark.role is Role.BOOKKEEPING:
                self.is_recorded = False
        if self.name and any(kind_of(owner) == "optimizer" for owner in self.owners):
            # A slot is named after its variable, with that variable's process-wide counters.
            self.name = re.sub(r"_\d+(?![a-zA-Z0-9])|:\d+", "", self.name)

    def _find_sublayers(self, wrapper: Any) -> None:
        sublayers = self.call.part(_Sublayers)
        if id(wrapper) not in sublayers:
            sublayers.update(keras_layers.sublayers_leading_to_variables(self.owners[-1]))
        # If no layer has it, it was made by a rehearsal of `call`, and is dropped with that.
        self.is_recorded = id(wrapper) in sublayers
        self.owners = [*self.owners, *sublayers.get(id(wrapper), ())]

    def rename(self, name: str | None) -> None:
        self.name = name or self.name

    def _label(self) -> None:
        outside, counted = set(map(id, self.outside)), self.call.counted_names()
        owners = [owner for owner in self.owners if has_folder(owner) or self.call.store.paths.folder_of(owner)]
        labels: list[Label] = []
        for owner in owners:
            text, is_chosen = keras_state.label(owner, None if id(owner) in outside else counted)
            labels.append(Label(owner, without_counted_names(text, labels), is_chosen))
        self.labels = labels
        if self.name and self.weight:
            self.name = without_counted_names(self.name, labels)

    def known_folder(self, label: Label, around: str) -> str | None:
        """The folder that a layer has. One that it got for a seed, before its name was known, gives way to a name."""
        folder = self.call.folder_of(label.owner)
        if folder and folder in self.call.store.paths.provisional and not is_seed(self.name or ""):
            is_named = any(each.is_chosen for each in self.labels[: [*map(id, self.labels)].index(id(label)) + 1])
            return None if is_named and around + label.text not in (folder[:-1], base_of(folder[:-1])) else folder
        return folder

    @property
    def what(self) -> str:
        """For a message. It has no path before it is recorded."""
        return repr(self.folder + "/".join([*(label.text for label in self.labels), self.name or "Variable"]))

    @property
    def is_named(self) -> bool:
        return any(label.is_chosen for label in self.labels) if self.labels else self.name not in UNNAMED


class Request(Asker):
    """A request that goes by its place, with the call that answers it and its key."""

    key: Key
    shared_key: Key  # The key that it has if no outside object keeps it.
    stack: Stack
    is_one_for_all_turns = False  # Whether its layer was constructed before any loop over tensors that calls it.
    _turns: Turns | None = None  # Those of a request with owners, while it goes by their count.

    def __init__(self, call: Call, name: str | None, frame: FrameType, instance: object = None) -> None:
        self.call, self.name, self.frame, self.folder = call, name, frame, getattr(call.scopes[SCOPE], "folder", "")
        self.stack = _, methods, self.marks, _ = follow(frame, call.frame)
        if methods or self.marks or instance is not None or call is not running.call:
            self._find_owners(methods, instance)
            self._identify_among_owners(instance)
            return
        self.key, turns = count_pass(call, self.stack, self.folder, name)
        if turns and turns.is_doubtful:
            turns.check_count(self.key)

    def _identify_among_owners(self, instance: object) -> None:
        call, passes, recorded = self.call, self.call.passes, self.call.store.by_place
        if not self.is_recorded:
            self.key = Key(Place((), "", None), None)
            return
        self.outside = [owner for owner in self.owners if call.is_outside(owner)]
        self._label()
        self._turns = self._read_turns()
        repetitions = passes.repetitions(call.store, self.stack, self._turns.found)
        labels = tuple(label.text for label in self.labels)
        place = Place(tuple(self.stack.sites), self.folder, self.name, labels, bool(self.outside))
        place = place._replace(turns=self._turns.for_place(place, repetitions))
        self.key = self.shared_key = Key(place, passes.so_far(place, repetitions))
        if self.outside and self.key not in recorded:
            if call.parent and self._is_a_layer_of_the_parents():
                return Request.__init__(self, call.parent, self.name, self.frame, instance)
            if instance is None:  # Methods are bound under a lock of their own.
                # Another thread may be about to record it, on finding that no outside object kept it.
                claim(call, (call.store, self.key))
        passes.add(place)
        if self.weight and self.labels and not self.outside:
            self._go_by_construction(repetitions)
        if not self.outside or self.key in recorded:
            return self.check_context()
        keepers = tuple(map(id, self.outside))
        count = passes.so_far((place, keepers), repetitions)
        passes.add((place, keepers))
        # An optimizer asks again only for the slots of other variables.
        self.key = Key(place, object() if kind_of(self.outside[-1]) == "optimizer" else count, keepers)

    def _read_turns(self) -> Turns:
        return Turns(self.call, self.stack, self._step_that_calls_the_layer())

    def _go_by_construction(self, repetitions: list[Repetition]) -> None:
        layers = [label.owner for label in self.labels]
        inner = itertools.takewhile(
            lambda step: step.frame in self.stack.methods and first_argument(step.frame) is layers[-1], self.stack.steps
        )
        weight = (self.name, self.key.place.labels, *(step.site.name for step in inner))
        if key := constructions.key_for(self.call, layers, weight, self.key, repetitions):
            self.is_one_for_all_turns = constructions.is_made_before_tensor_loops(self.call, layers[-1])
            self.key, self.shared_key, self._turns = key, key, None

    def _step_that_calls_the_layer(self) -> int | None:
        """If a library's layer is building its own weights: which of the user's frames has called it."""
        layers = [label.owner for label in self.labels if not self.call.is_outside(label.owner)]
        if not (layers and self.is_librarys and any(step.site.loops for step in self.stack.steps)):
            return None
        if not all(inner in Reach([outer], is_held) for outer, inner in itertools.pairwise(layers)):
            return None
        frame = next(frame for frame in reversed(self.stack.methods) if local(frame, "self") is layers[0])
        outer = {outer for outer, _ in traceback.walk_stack(frame.f_back)}
        steps = enumerate(self.stack.steps)
        return next((n for n, step in steps if step.frame in outer and not _is_librarys(step.frame)), None)

    @property
    def is_librarys(self) -> bool:
        """Whether a layer, an optimizer or a generator of a library is making it, and not the user's own line."""
        if not (self.owners and kind_of(self.owners[-1])):
            return False
        innermost = next((frame for frame in self.stack.methods if local(frame, "self") is self.owners[-1]), None)
        return bool(self.weight) or innermost is None or _is_librarys(innermost)

    def clashing_path(self) -> str | None:
        """The path that the user's name asks for, if another variable or layer has it."""
        paths, folder = self.call.store.paths, self.folder
        for label in self.labels:
            known = self.known_folder(label, folder)
            if label.is_chosen and not known and folder + label.text in paths:
                return folder + label.text
            folder = known or paths.next_free(folder + label.text) + "/"
        return folder + self.name if self.name and not self.labels and folder + self.name in paths else None

    def _is_a_layer_of_the_parents(self) -> bool:
        """A layer that the parent makes on each call and hands in is the parent's to replay."""
        asking = self.owners[-1]
        return asking is self.outside[-1] and bool(kind_of(asking)) and self.call.is_made_by_a_parent(asking)

    def check_context(self) -> None:
        """Refuses places where the template's own variables could not be the same in every mode."""
        call = self.call
        if call.thread_is_foreign():
            raise call.refuse(
                f"{self.what} at {call.where(self.frame)} is made in another thread than the template's, as under "
                "strategy.run. Make the function that runs there a template of its own."
            )
        if self.marks:
            check_marks(call, self.stack, self.what, self.frame, self.is_one_for_all_turns, self.is_librarys)
        if self._turns and self._turns.is_doubtful:
            self._turns.check_count(self.shared_key)

    def find(self) -> Any:
        return self.call.store.by_place.get(self.key)

    def find_from_another_line(self) -> Any:
        """The weight of a named layer that an earlier call first used on another line. Its constructor gave no sign."""
        if self.outside or not (self.labels and self.labels[0].is_chosen):
            return None
        ours = _without_sites(self.key)
        for key, entry in self.call.store.by_place.copy().items():
            if _without_sites(key) == ours and key.place not in self.call.passes and self._calls_its_layer(key.place):
                return entry
        return None

    def _calls_its_layer(self, other: Place) -> bool:
        """Whether the first line in which another place differs has a name in common with ours for this very layer."""
        steps = (step for step in reversed(self.stack.steps) if step.site.name)
        pairs = zip(reversed(other.sites[1::2]), steps, strict=False)
        theirs, step = next(((name, step) for name, step in pairs if name != step.site.name), (None, None))
        if not (step and isinstance(theirs, SiteText)):
            return False
        names = idioms.names_in_common(theirs.site, step.site)
        return any(value_of(name, step.frame) is self.labels[0].owner for name in names)


def _is_librarys(frame: FrameType) -> bool:
    return is_library(frame.f_globals.get("__name__"))


def _without_sites(key: Key) -> Key:
    return key._replace(place=key.place._replace(sites=()))
