"""Which turn of each Python loop, and which arm of each TensorFlow branch, a request is in (rule 3)."""

import ast
import functools
import sys
from collections.abc import Hashable
from types import FrameType
from typing import Any, TypeVar

from ..._compat.roles import Role, arm_of
from ..._frames.loop_names import loops_that_name_a_scope, loops_that_name_a_variable, names_set_by
from ..._frames.loops import Loop
from ..._frames.stack import Stack, Step, new_tuple
from ..._frames.syntax import arguments_for, bindings_in, mentions_random, parameters_of
from ..._state.entries import Key, Place
from ..call import Call, Phase
from ..pass_counts import Repetition

T = TypeVar("T")

ARM = "arm"
# What stands for the name of a variable, a construction and a `once` object that have none.
UNNAMED = (None, "", "()", "once()")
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
            if type(turn := loop.range_name and frame.f_locals.get(loop.range_name)) is not int:
                return None
            turns += (turn,)
    return turns


class _Passed(dict[Hashable, tuple[int, int, str]]):
    """For one call: how often each doubtful place has been passed, how often it must be, and its line."""


class Turns:
    """The turns of one request, innermost first, each with the number of steps inside it."""

    is_doubtful = False  # Whether it goes by count through a loop that may skip a turn.
    _may_skip_equal_turns = False
    # For each list in which a turn is known by its position: its length, and the item if that is an integer.
    _lists: tuple[tuple[int, int | None], ...] = ()
    _named_positions: tuple[int, ...] = ()  # Of the turns that go by a name, which several items may turn out to have.
    _choices: tuple[tuple[int, bool], ...] = ()  # Indices of turns with several candidates, and whether they may skip.

    def __init__(self, call: Call, stack: Stack, layer_step: int | None = None, is_named: bool = False) -> None:
        self._call, self._stack, self._is_named = call, stack, is_named
        self.found: list[tuple[int, Any]] = []
        self._loops: dict[int, Loop] = {}  # By the index of their turns.
        self._read(set() if layer_step is None else _loops_that_share_a_layer(stack, layer_step))

    def _read(self, ignored: set[Loop]) -> None:
        guards: list[ast.AST] = []  # Those of the frames inside the current one.
        has_turn = has_count = False
        branches = [mark for mark in self._stack.marks if mark.role is Role.BRANCH]
        listed = 0
        arms = [(mark.depth, (ARM, arm)) for mark in branches if (arm := arm_of(mark.frame, mark.callee)) is not None]
        for depth, (frame, site) in enumerate(self._stack.steps):
            self.found += (here := [arm for arm in arms[listed:] if arm[0] <= depth])
            listed += len(here)
            if site.statement:
                self.found.append((depth, site.statement))
            for loop in site.loops:
                if loop not in ignored:
                    may_skip = bool(guards or loop.guards or loop.is_filtered or listed)
                    if self._read_loop(loop, frame, depth, may_skip, [*guards, *loop.guards]):
                        has_turn, self._loops[len(self.found) - 1] = True, loop
                    else:
                        has_count, self.is_doubtful = True, self.is_doubtful or may_skip or not loop.stops_early
            guards += site.guards
        self.found += arms[listed:]
        # What else repeats a place is out of sight, as in `map`, or is a list that has one number twice.
        self.is_doubtful |= not has_count and (not has_turn or self._may_skip_equal_turns)
        self.is_doubtful |= bool(self._lists)

    def _read_loop(self, loop: Loop, frame: FrameType, depth: int, may_skip: bool, guards: list[ast.AST]) -> bool:
        turn = loop.turn(frame)
        if loop.range_name and turn is not None:
            self.found.append((depth, turn))
            return True
        is_named = may_skip and (loop in self._named_by_scopes or loop in self._named_by_keywords)
        is_random = not (is_named or loop.is_numbered) and any(map(mentions_random, guards))
        positions = loop.positions(frame, may_skip and not is_named) if turn is None or is_random else ()
        if is_random and (len(positions) > 1 or (turn is None and not positions)):
            raise self._call.refuse(
                f"{self._call.where(sys._getframe())} is in a loop that skips turns at random, and its "
                f"turns look alike, so it cannot tell which were meant. {_ADVICE}"
            )
        self._may_skip_equal_turns |= may_skip
        number = loop.enumerated_number(frame) if type(turn) is int else None
        if number is not None or (turn is None and positions):
            self._lists += ((length, number),) if (length := loop.length_of_list(frame)) else ()
        if turn is None and is_named and not positions:
            self._named_positions += tuple(at for at in loop.positions(frame, may_skip)[:1] if type(at) is int)
        if turn is None and positions:
            if len(positions) > 1:
                self._choices += ((len(self.found), may_skip),)
            turn = positions if len(positions) > 1 else positions[0]
        if turn is not None:
            self.found.append((depth, turn))
        return turn is not None

    @functools.cached_property
    def _named_by_scopes(self) -> set[Loop]:
        sites = tuple(step.site for step in self._stack.steps)
        return loops_that_name_a_scope(sites) if self._call.frame and self._call.scope.folder else set()

    @functools.cached_property
    def _named_by_keywords(self) -> set[Loop]:
        """A name that is the same in each turn does not tell them apart."""
        return loops_that_name_a_variable(tuple(step.site for step in self._stack.steps)) if self._is_named else set()

    def find_by_scope(self, key: Key, recorded: dict[Key, T]) -> T | None:
        """The one thing that this line has made in this scope, if a loop has now put that scope in another turn."""
        named = {index for index, loop in self._loops.items() if loop in self._named_by_scopes}

        def masked(key: Key) -> Key:
            turns = tuple(None if index in named else turn for index, turn in enumerate(key.place.turns))
            return key._replace(place=key.place._replace(turns=turns))

        near = (old for old in (list(recorded) if named else ()) if old.place.folder == key.place.folder)
        alike = [old for old in near if masked(old) == masked(key)]
        is_clear = len({recorded[old] for old in alike}) == 1 and not any(o.place in self._call.passes for o in alike)
        return recorded[alike[0]] if is_clear else None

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
        """For a doubtful request: each call must pass its place as often as the call that made its variables."""
        call, store, (place, count, _) = self._call, self._call.store, key
        if any(mark.role is Role.FUNCTION for mark in self._stack.marks) or not isinstance(count, int):
            return
        for depth, (length, number) in enumerate(self._lists):
            self._check_list(place._replace(turns=(*place.turns, count, depth)), length, number)
        for depth, position in enumerate(self._named_positions):
            known = self._first(place._replace(turns=(*place.turns, count, depth)), "position", position)
            if position != known and place in store.skippable:
                raise call.refuse(
                    f"{call.where(sys._getframe())} is in a loop in which several items have one name, and this call "
                    f"has other items of that name, so it cannot tell which were meant. {_ADVICE}"
                )
        first = store.by_place.get(Key(place, 0))
        is_being_made = first.making_call is not None if first else place not in store.skippable
        if call.is_first or is_being_made:
            if count:
                store.note_skippable(place, count + 1)
        elif count or place in store.skippable:
            self._expect(place, count + 1, store.skippable.get(place, 1))

    def _check_list(self, place: Place, length: int, number: int | None) -> None:
        """A position says which item is meant only if the list is as long as before, or has the same number there."""
        call, first_length = self._call, self._first(place, "length", length)
        is_same_item = number is not None and abs(number) == self._first(place, "item", abs(number))
        if length != first_length and not is_same_item:
            raise call.refuse(
                f"{call.where(sys._getframe())} is in a loop over {first_length} items that it knows by position, and "
                f"this call has {length}, so it cannot tell which were meant. {_ADVICE}"
            )

    def _first(self, place: Place, what: str, value: int) -> int:
        store, place = self._call.store, place._replace(turns=(*place.turns, what))
        if place not in store.skippable:
            store.note_skippable(place, value)
        return store.skippable[place]

    def _expect(self, place: Place | Hashable, passed: int, expected: int) -> None:
        counts = self._call.part(_Passed)
        if not counts:
            self._call.at_end(Phase.CHECK, _check_counts, self._call)
        before, _, where = counts.get(place) or (0, 0, self._call.where(sys._getframe()))
        counts[place] = (max(before, passed), expected, where)


def count_pass(call: Call, stack: Stack, folder: str, name: str | None) -> tuple[Key, Turns | None]:
    """Counts a pass through a place that has no owners, and gives its key. The turns are None if they are plain."""
    read = None
    if stack.marks or (turns := plain_turns(stack.steps)) is None:
        read = Turns(call, stack, is_named=name not in UNNAMED)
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
            if names & names_set_by(loop):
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
