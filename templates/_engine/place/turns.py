"""Which turn of each Python loop, and which arm of each TensorFlow branch, a request is in (rule 3).

1. A turn is known by its *item*: a string, an integer, a record's name or a dict's key. See `Loop.turn`.
2. If it has no such item and a test may skip it, it is known by its *position* in the list.
3. Else the passes through a place are *counted*.

What positions and counts rest on must be as in the first call, or the call is refused. That is not needed where each
turn gives its variables a name or a scope of its own: see `find_by_name`.
"""

import ast
import collections
import sys
import zlib
from collections.abc import Container, Hashable
from types import FrameType
from typing import Any, TypeVar

from ..._compat.bytecode import local
from ..._compat.roles import Role, arm_of, keys_being_mapped
from ..._errors import TemplateError
from ..._frames.loops import Indexes, Loop
from ..._frames.names import uses_randomness
from ..._frames.stack import Stack, Step, new_tuple
from ..._frames.syntax import arguments_for, bindings_in, names_set_in, parameters_of
from ..._state.entries import Key, Place
from ..._state.store import Store
from ..call import Call, Phase
from ..pass_counts import Repetition

T = TypeVar("T")

ARM = "arm"
_NOTED = (("length",), ("mark",))  # The ends of the places under which a first call notes each pass.
_AT_RANDOM = "is in a loop that skips turns at random, and its turns look alike"
_ADVICE = (
    "Put each turn in a scope of its own, as in `with scope(item.name):`, or give each variable a name of its own. "
    "Or loop over all the items on every call, as in `for i, item in enumerate(items)`, and skip one with `continue`."
)


def plain_turns(steps: list[Step]) -> tuple[Hashable, ...] | None:
    """The turns of a request that is in no loops but those over `range`, which is quick to read. Otherwise None."""
    turns: tuple[Hashable, ...] = ()
    for frame, site in steps:
        if site.statement:
            turns += (site.statement,)
        for loop in site.loops:
            if type(turn := loop.range_name and site.has_own_locals and local(frame, loop.range_name)) is not int:
                return None
            turns += (turn,)
    return turns


class _Passed(dict[Hashable, tuple[int, int, str]]):
    """For one call: how often each doubtful place has been passed, how often it must be, and its line."""


class _Mapped(dict[FrameType, tuple[Hashable, ...]]):
    """For one call: a digest of the keys that each `map_structure` goes through."""

    def keys_of(self, frame: FrameType) -> tuple[Hashable, ...]:
        return self.get(frame) or self.setdefault(frame, (zlib.crc32(repr(keys_being_mapped(frame)).encode()),))


class Turns:
    """The turns of one request, innermost first, each with the number of steps inside it."""

    is_doubtful = False  # Whether it rests on something that a later call may change unnoticed.
    _is_random = False  # Whether it is counted in a loop that skips turns at random.
    # For each list in which a turn is known by its position: its length, and the item if that is an integer.
    _lists: tuple[tuple[int, int | None], ...] = ()
    _marks: tuple[tuple[Hashable, ...], ...] = ()  # What else must be the same on each pass: see `check_count`.
    _choices: tuple[tuple[int, bool], ...] = ()  # Indices of turns with several candidates, and whether they may skip.

    def __init__(self, call: Call, stack: Stack, layer_step: int | None = None) -> None:
        self._call, self._stack = call, stack
        self.found: list[tuple[int, Any]] = []
        self._read(set() if layer_step is None else _loops_that_share_a_layer(stack, layer_step))

    def _read(self, ignored: set[Loop]) -> None:
        marks = self._stack.marks
        branches = (mark for mark in marks if mark.role is Role.BRANCH)
        arms = [(mark.depth, (ARM, arm)) for mark in branches if (arm := arm_of(mark.frame, mark.callee)) is not None]
        self._marks = tuple(self._call.part(_Mapped).keys_of(mark.frame) for mark in marks if mark.role is Role.MAPPING)
        guards: list[tuple[ast.AST, FrameType]] = []  # Those of the frames inside the current one.
        has_loop = is_in_arm = False
        for depth, (frame, site) in enumerate(self._stack.steps):
            while arms and arms[0][0] <= depth:
                is_in_arm = True
                self.found.append(arms.pop(0))
            if site.statement:
                self.found.append((depth, site.statement))
            for loop in site.loops:
                if loop not in ignored:
                    has_loop, tests = True, guards + [(test, frame) for test in loop.guards]
                    self._read_loop(loop, frame, depth, tests, bool(tests or loop.is_filtered or is_in_arm))
            guards += ((test, frame) for test in site.guards)
        self.found += arms
        # Without a loop, what may repeat the place is out of sight, as in `map`.
        self.is_doubtful |= not has_loop or bool(self._lists or self._marks)

    def _read_loop(self, loop: Loop, frame: FrameType, depth: int, tests: list[Any], may_skip: bool) -> None:
        indexes = self._call.part(Indexes)
        turn = loop.turn(frame, indexes)
        if loop.range_name and turn is not None:
            return self.found.append((depth, turn))
        if loop.is_opaque(frame, turn, may_skip):
            raise _unclear(
                self._call, "is in a loop whose items cannot be read (is its source missing, or `locals()` kept?)"
            )
        length, number = loop.listed(frame)
        positions = loop.positions(frame, indexes, may_skip) if turn is None or tests else ()
        if length and (positions if turn is None else number is not None):
            self._lists += ((length, number),)
        zipped = loop.positions_in_zip(frame, indexes) if may_skip else ()
        self._marks += (zipped,) if zipped else ()
        is_alike = len(positions) > 1 or (turn is None and not (positions or zipped))
        if is_alike and any(uses_randomness(test, at) for test, at in tests):
            if positions:
                raise _unclear(self._call, _AT_RANDOM)
            self._is_random = True
        if turn is None and len(positions) > 1:
            self._choices += ((len(self.found), may_skip),)
            turn = positions
        if turn is not None or positions:
            self.found.append((depth, positions[0] if turn is None else turn))
        # A list may have one item twice, and those turns are counted too.
        self.is_doubtful |= may_skip or (turn is None and not (positions or loop.stops_early))

    @property
    def is_in_a_loop(self) -> bool:
        return any(step.site.loops for step in self._stack.steps)

    def for_place(self, place: Hashable, repetitions: list[Repetition]) -> tuple[Hashable, ...]:
        """The turns for a key. An item that is in its container several times takes its positions in order."""
        turns = [turn for _, turn in self.found]
        for index, may_skip in self._choices:
            if index < len(turns) and isinstance(candidates := turns[index], tuple):
                passes, choice = self._call.passes, (place, tuple(turns), index)
                count = passes.so_far(choice, repetitions)
                passes.add(choice)
                turns[index] = candidates[min(count, len(candidates) - 1)]
                if may_skip:
                    self._expect(choice, count + 1, len(candidates))
        return tuple(turns)

    def check_count(self, key: Key) -> None:
        """For a doubtful request: each call must pass its place as the call that made its variables did."""
        call, store, (place, count, _) = self._call, self._call.store, key
        if any(mark.role is Role.FUNCTION for mark in self._stack.marks) or not isinstance(count, int):
            return
        for depth, (length, number) in enumerate(self._lists):
            self._check_list(place, (count, depth), length, number)
        for depth, candidates in enumerate(self._marks):
            mark = zlib.crc32(repr(candidates[min(count, len(candidates) - 1)]).encode())
            if mark != self._first(place, (count, depth, "mark"), mark) and not self._is_named(place):
                raise _unclear(call, "goes by order, and this call has other items or keys than the first")
        if self._is_random:
            call.at_end(Phase.CHECK, _check_random, call, place, call.where(sys._getframe()))
        first = store.by_place.get(Key(place, 0))
        is_being_made = first.making_call is not None if first else place not in store.skippable
        if call.is_first or is_being_made:
            if count:
                store.skippable[place] = max(count + 1, store.skippable.get(place, 0))
        elif count or place in store.skippable:
            self._expect(place, count + 1, store.skippable.get(place, 1))

    def _check_list(self, place: Place, which: tuple[int, int], length: int, number: int | None) -> None:
        """A position says which item is meant only if the list is as long as before, or has the same number there."""
        first_length = self._first(place, (*which, "length"), length)
        is_same_item = number is not None and abs(number) == self._first(place, (*which, "item"), abs(number))
        if length != first_length and not is_same_item and not self._is_named(place):
            raise _unclear(
                self._call,
                f"is in a loop over {first_length} items that it knows by position, and this call has {length}",
            )

    def _first(self, place: Place, what: tuple[Hashable, ...], value: int) -> int:
        return self._call.store.skippable.setdefault(place._replace(turns=(*place.turns, *what)), value)

    def _is_named(self, place: Place) -> bool:
        """Whether the passes through this line have had several names, and this place's name only once."""
        names = self._call.part(_NameCounts).of(self._call.store, place)
        return len(names) > 1 and names[_names(place)] == 1

    def _expect(self, place: Place | Hashable, passed: int, expected: int) -> None:
        counts = self._call.part(_Passed)
        if not counts:
            self._call.at_end(Phase.CHECK, _check_counts, self._call)
        before, _, where = counts.get(place) or (0, 0, self._call.where(sys._getframe()))
        counts[place] = (max(before, passed), expected, where)


def _unclear(call: Call, problem: str) -> TemplateError:
    return call.refuse(f"{call.where(sys._getframe())} {problem}, so it cannot tell which were meant. {_ADVICE}")


def _names(place: Place) -> Hashable:
    return place.folder, place.name, place.labels


class _NameCounts(dict[Hashable, collections.Counter[Hashable]]):
    """For one call: for each line, in how many turns it has had each name."""

    def of(self, store: Store, place: Place) -> collections.Counter[Hashable]:
        if place.sites not in self:
            passes = {
                (_names(old), old.turns[:-2])
                for old in list(store.skippable)
                if old.sites == place.sites and old.turns[-1:] in _NOTED
            }
            self[place.sites] = collections.Counter(names for names, _ in passes)
        return self[place.sites]


def find_by_name(call: Call, key: Key, recorded: dict[Key, T]) -> T | None:
    """What this line has made under this name, if a loop that names each turn has now put that at another index."""
    place = key.place

    def without(turns: tuple[Hashable, ...], indices: Container[int]) -> Hashable:
        return tuple(None if index in indices else turn for index, turn in enumerate(turns))

    peers = [old for old in list(recorded) if old.place.sites == place.sites and old.passes == key.passes]
    alike = [old for old in peers if _names(old.place) == _names(place)]
    names: dict[Hashable, set[Hashable]] = collections.defaultdict(set)  # By a loop and the turns of all others.
    for old in peers if alike else ():
        for index, turn in enumerate(old.place.turns):
            names[index, without(old.place.turns, [index])].update([_names(old.place)] if type(turn) is int else [])
    naming = {loop[0] for loop, found in names.items() if len(found) > 1}  # type: ignore[index]
    alike = [old for old in alike if naming and without(old.place.turns, naming) == without(place.turns, naming)]
    is_clear = len({recorded[old] for old in alike}) == 1 and not any(old.place in call.passes for old in alike)
    return recorded[alike[0]] if is_clear else None


def _check_random(call: Call, place: Place, where: str) -> None:
    is_alone = call.is_first and not any(getattr(p, "sites", None) == place.sites and p != place for p in call.passes)
    if call.passes[place] > 1 or is_alone:
        raise call.refuse(f"{where} {_AT_RANDOM}, so it cannot tell which were meant. {_ADVICE}")


def count_pass(call: Call, stack: Stack, folder: str, name: str | None) -> tuple[Key, Turns | None]:
    """Counts a pass through a place that has no owners, and gives its key. The turns are None if they are plain."""
    read = None
    if stack.marks or (turns := plain_turns(stack.steps)) is None:
        read = Turns(call, stack)
        repetitions = call.passes.repetitions(call.store, stack, read.found)
        place = Place(tuple(stack.sites), folder, name)
        place = place._replace(turns=read.for_place(place, repetitions))
        call.passes.so_far(place, repetitions)
    else:
        place = new_tuple(Place, (tuple(stack.sites), folder, name, (), False, turns))
    key = new_tuple(Key, (place, call.passes.add(place), ()))
    # Code that is out of sight may repeat a place, as `map` does.
    return key, read or (Turns(call, stack) if key[1] or place in call.store.skippable else None)


def _check_counts(call: Call) -> None:
    for passed, expected, where in call.part(_Passed).values():
        if passed != expected:
            raise call.refuse(
                f"{where} makes a variable on each of {expected} turns that look alike, and this call passed it "
                f"{passed} times, so it cannot tell which were meant. {_ADVICE}"
            )


def _loops_that_share_a_layer(stack: Stack, layer_step: int) -> set[Loop]:
    """The loops that call one layer on every turn. It builds on whichever turn comes first, so that does not count."""
    shared: set[Loop] = set()
    steps = [step for step in stack.steps[layer_step:] if isinstance(step.site.node, ast.Call)]
    wanted: list[ast.AST] = [vars(steps[0].site.node)["func"]] if steps else []
    names: set[str] = set()
    for step, caller in zip(steps, [*steps[1:], None], strict=False):
        parts = [part for node in wanted for part in ast.walk(node)]
        if any(isinstance(part, ast.Call) for part in parts) or not step.site.function:
            break
        names |= {part.id for part in parts if isinstance(part, ast.Name)}
        for loop in step.site.loops:
            if loop.whole is None or names & names_set_in(loop.whole):
                return shared
            shared.add(loop)
        parameters = names.intersection(parameters_of(step.site.function))
        if caller is None or names & bindings_in(step.site.function).keys():
            break
        call: Any = caller.site.node
        wanted = [node for name in parameters for node in arguments_for(call, step.site.function, name)]
        names -= parameters
    return shared


def is_in_tensor_loop(stack: Stack) -> bool:
    return any(loop.is_over_tensors(frame) for frame, site in stack.steps for loop in site.loops)
