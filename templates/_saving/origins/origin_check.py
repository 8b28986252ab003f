"""What each automatic name stands for, saved beside the values so that an edited model cannot swap them.

Variables of one series whose origins have changed must each show that they have kept their places, by a part of the
origin that no other has. If two of one shape cannot, the restore is refused. So it is if a part of a saved origin has
gone to another variable, if the saved statement is still there but did not run, if the turn of a loop is another, or
if the saved address leads to another captured object.
"""

import collections
import json
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from ..._errors import listing, refusal
from ..._frames.syntax import function_around, guards_of
from ..._state.paths import is_seed
from ..._state.store import Store
from .statements import Step, functions_in, steps_in
from .survey import Origin, Spot, Survey, series_of

# By path: plain data that says where in the code a variable was made. docs/contributing/formats.md has the format.
Origins = dict[str, Any]
_Series = dict[str, Origin]
_Clue = tuple[str, Hashable]

_TAG = "#origins"
_FORMAT = 1
_PARTS = ("function", "branch", "target", "context", "callee", "text", "shape")
# These name a variable. The other clues are common enough to pass from one statement to another in an edit.
_STRONG = ("target", "callee", "text", "turns", "key", "address", "age")
_DECISIVE = ("turns", "key", "address", "age", "whole")  # One of these in another place is enough to refuse.
_MOVED = "has changed places with another"


def describe(store: Store) -> Origins:
    """The origins of a template's automatically named variables, with its children's."""
    found = {
        path: [_FORMAT, automatic, [",".join(step) for step in steps], list(turns), address, age]
        for path, (automatic, steps, turns, address, age) in Survey(store).origins.items()
        if not is_seed(path)
    }
    return found | store.part(Unchecked)


class Unchecked(dict[str, Any]):
    """The origins that a pickle came with. They hold until a call has found that the code still agrees with them."""


def as_name(origins: Origins) -> str:
    """The name of the empty node that has them in a checkpoint."""
    return _TAG + json.dumps(origins, sort_keys=True, separators=(",", ":"))


def from_names(names: list[str]) -> Origins:
    """The origins among the names of a checkpoint node's children. Older checkpoints have none."""
    return next((json.loads(name.removeprefix(_TAG)) for name in names if name.startswith(_TAG)), {})


def check(store: Store, saved: Origins, source: str) -> None:
    """Refuses if a saved path may have stood for another variable. `source` is code: `load`'s first arguments."""
    if not saved:
        return
    comparison = _Comparison(store, {path: _decode(store, path, data) for path, data in saved.items()})
    doubts: dict[str, str] = {}
    moves: dict[str, str | None] = {}
    for theirs, ours in comparison.series():
        if found := comparison.doubts(theirs, ours):
            doubts |= found
            moves |= comparison.moves(theirs, ours, found)
    if doubts:
        raise refusal(store.name, _advice(comparison.survey, list(store.named()), list(saved), doubts, moves, source))


def _decode(store: Store, path: str, data: Any) -> Origin:
    try:
        version, automatic, steps, turns, address, age = data
        if version == _FORMAT:
            return Origin(int(automatic), tuple(Step(*step.split(",")) for step in steps), tuple(turns), address, age)
    except (AttributeError, TypeError, ValueError):
        pass
    raise refusal(
        store.name,
        f"the file says what {path!r} stands for in a format that this version cannot read. Upgrade templates.",
    )


class _Comparison:
    """The saved origins against a template's. "Theirs" are the saved ones of a series, and "ours" the template's."""

    def __init__(self, store: Store, saved: _Series) -> None:
        self.survey = survey = Survey(store)
        self._saved, self._shapes = saved, {path: str(entry.value.shape) for path, entry in store.named().items()}
        found = survey.found.values()
        self._ran = {(each.spots[: depth + 1], each.turns) for each in found for depth in range(len(each.spots))}
        self._their_turns, self._our_turns = _series_by_turn(saved), _series_by_turn(survey.origins)

    def series(self) -> Iterable[tuple[_Series, _Series]]:
        ours = self.survey.origins
        pairs: dict[str, tuple[_Series, _Series]] = collections.defaultdict(lambda: ({}, {}))
        # A name that is repeated on one side only is automatic on that side only.
        for side, (origins, others) in enumerate([(self._saved, ours), (ours, self._saved)]):
            for path in sorted(origins, key=lambda path: (len(path), path)):
                automatic = origins[path].automatic | others.get(path, origins[path]).automatic
                pairs[series_of(path, automatic)][side][path] = origins[path]
        return pairs.values()

    def doubts(self, theirs: _Series, ours: _Series) -> dict[str, str]:
        """The paths that may get another variable's value, each with the reason."""
        changed = [path for path in theirs if path in ours and not _is_same(theirs[path], ours[path])]
        if not changed:
            return {}
        before, after = (collections.Counter(map(_exactly, side.values())) for side in (theirs, ours))
        old, new = ({path: _clues(origin) for path, origin in side.items()} for side in (theirs, ours))
        lost = {clue for path in old for clue in old[path] - new.get(path, set())}
        moved = lost & {clue for path in new for clue in new[path] - old.get(path, set())}
        counts = collections.Counter(clue for side in (old, new) for clues in side.values() for clue in clues)
        statements = collections.defaultdict(set)  # Those that have each clue. The turns of a loop share one.
        for side, (origins, clues) in enumerate([(theirs, old), (ours, new)]):
            for path, origin in origins.items():
                for clue in clues[path]:
                    statements[clue].add((side, origin.steps))
        doubts, unproven, is_shuffled = {}, [], before == after
        for path in changed:
            address = theirs[path].address
            is_same_object = self._leads_to(address, path)
            if is_same_object and counts["address", address] == 2 and address not in self.survey.addresses.by_position:
                continue
            gone, come = ({kind for kind, _ in moved & (a[path] - b[path])} for a, b in [(old, new), (new, old)])
            kept = old[path] & new[path]
            if self._is_unpacked_otherwise(path) or all(len(statements[clue]) > 2 for clue in kept):
                unproven.append(path)
            if any(clue[0] in _STRONG and counts[clue] == 2 for clue in kept):
                # It has kept something that no other has, so one clue that went elsewhere was only an edit.
                is_traded = bool(gone.intersection(_STRONG) and come.intersection(_STRONG))
                has_moved = is_traded or bool((gone | come).intersection(_DECISIVE))
            else:
                has_moved = bool(gone or come)
            if has_moved or is_shuffled:
                doubts[path] = _MOVED
            elif is_same_object is False:
                doubts[path] = "was saved from another captured object"
            elif self._is_another_turn(path):
                doubts[path] = "was saved from another turn of a loop, or another branch"
            elif self._is_another_branch(path):
                doubts[path] = "was saved from another statement, which is still there but did not run"
        for path in unproven:
            rivals = (other for other in unproven if self._shapes.get(other) == self._shapes.get(path))
            # Statements whose results go the same way, as in `x = f(x)`, are known by nothing but their order.
            differ = (_uses(side[other]) != _uses(side[path]) for other in rivals for side in (theirs, ours))
            if self._is_unpacked_otherwise(path) or any(differ):
                doubts.setdefault(path, "may have changed places with another")
        return doubts

    def _is_unpacked_otherwise(self, path: str) -> bool:
        """As after `q, k = [... for ...]` has become `k, q = [... for ...]`."""
        targets, ours = {step.target for step in self._saved[path].steps}, self.survey.origins[path]
        steps = zip(self.survey.found[path].spots, ours.steps, strict=True)
        return bool(ours.turns) and any(spot.is_unpacked and step.target not in targets for spot, step in steps)

    def _leads_to(self, address: str, path: str) -> bool | None:
        """Whether an address leads to an object that has asked for our variable. None if there is no telling."""
        target, owners = self.survey.addresses.objects.get(address), self.survey.found[path].owners
        return None if target is None or not owners else target in owners

    def _is_another_turn(self, path: str) -> bool:
        theirs, ours = self._saved[path], self.survey.origins[path]
        their_keys, our_keys = _keys(theirs), _keys(ours)
        if their_keys and our_keys and set(their_keys) != set(our_keys):
            return True
        if theirs.turns == ours.turns or len(theirs.turns) != len(ours.turns):
            return False  # A loop may have been added, or written out.
        # If the turn is now that of another series, each turn has a name of its own, and its index does not matter.
        series = {series_of(path, ours.automatic)}
        elsewhere = self._our_turns.get(_turn(path, theirs), series), self._their_turns.get(_turn(path, ours), series)
        return not any(others.isdisjoint(series) for others in elsewhere)

    def _is_another_branch(self, path: str) -> bool:
        theirs, ours, found = self._saved[path].steps, self.survey.origins[path].steps, self.survey.found[path]
        for depth, (spot, step) in enumerate(zip(found.spots, ours, strict=True)):
            if step in theirs:
                continue
            # A saved step that another of ours repeats, if in a renamed function, is that one's to answer for.
            answered = {other[1:] for other in ours} - {step[1:]}
            for saved in (saved for saved in theirs if saved not in ours and saved[1:] not in answered):
                for rival in _rivals(spot, step, saved):
                    if rival not in found.spots and ((*found.spots[:depth], rival), found.turns) not in self._ran:
                        return True
            if 0 < depth < len(theirs) and theirs[:depth] == ours[:depth] and theirs[depth].function != step.function:
                # The same call has led to another function.
                body = functions_in(spot.source).get(theirs[depth].function)
                others = steps_in(spot.source, body).values() if body else ()
                is_called = theirs[depth].function in (other.function for other in ours)
                if not is_called and any(other.statement == theirs[depth].statement for other in others):
                    return True
        return False

    def moves(self, theirs: _Series, ours: _Series, doubts: dict[str, str]) -> dict[str, str | None]:
        """Where each saved value most likely belongs, but for those that are plainly in place. None if nowhere."""
        changed = {path for path in theirs if path not in ours or _exactly(theirs[path]) != _exactly(ours[path])}
        old, new = dict(theirs), dict(ours)
        moves: dict[str, str | None] = {}
        for likeness in _LIKENESSES:
            groups: dict[Hashable, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
            for side, origins in enumerate((old, new)):
                for path, origin in origins.items():
                    groups[likeness(origin)][side].append(path)
            for key, (sources, targets) in groups.items():
                is_exact = likeness in (_exactly, _whole)
                if is_exact or (key and len(sources) == len(targets)):
                    for source, target in zip(sources, targets, strict=False):
                        if is_exact or source != target or doubts.get(source, _MOVED) == _MOVED:
                            moves[source] = target
                            del old[source], new[target]
        moves |= dict.fromkeys(old)
        return {path: target for path, target in moves.items() if path in changed or target != path}


def _exactly(origin: Origin) -> Hashable:
    return origin[1:]


def _is_same(theirs: Origin, ours: Origin) -> bool:
    """One side may lack steps: it had no source, or is an older file, which left out those in installed packages."""
    fewer, more = sorted((theirs.steps, ours.steps), key=len)
    remaining = iter(more)
    return theirs[2:] == ours[2:] and all(step in remaining for step in fewer)


def _uses(origin: Origin) -> Hashable:
    return tuple((step.target, step.context) for step in origin.steps)


def _whole(origin: Origin) -> Hashable:
    """Without the count of equal statements, which an edit to another of them changes."""
    return tuple(step[:-1] for step in origin.steps), origin[2:]


def _keys(origin: Origin) -> tuple[str, ...]:
    """The turns that are no mere index: strings, a dict's keys, and the arms of TensorFlow's branches."""
    return tuple(turn for turn in origin.turns if isinstance(turn, str))


def _by(*fields: str) -> Callable[[Origin], Hashable]:
    return lambda origin: (origin.turns, *(getattr(step, field) for step in origin.steps for field in fields))


def _innermost(field: str) -> Callable[[Origin], Hashable]:
    return lambda origin: (origin.turns, next(filter(None, (getattr(s, field) for s in origin.steps[::-1])), ""))


# From the surest sign that two origins are of one variable to the least.
_LIKENESSES: list[Callable[[Origin], Hashable]] = [
    _exactly,
    _whole,
    lambda origin: origin.age and (origin.age, origin.address),
    lambda origin: origin.address and (origin.address, origin.steps[-1:]),
    lambda origin: origin.age,
    _by("target", "context", "text", "branch"),
    lambda origin: origin.address,
    _by("target", "callee"),
    _by("callee", "context"),
    _by("target"),
    _by("shape"),
    _innermost("target"),
    _keys,
    lambda origin: (origin.turns,),
]


def _clues(origin: Origin) -> set[_Clue]:
    clues: set[_Clue] = {("whole", _whole(origin)), ("turns", origin.turns)}
    clues |= {("address", origin.address), ("age", origin.age)}
    clues |= {("key", turn) for turn in _keys(origin)}
    clues |= {(part, getattr(step, part)) for step in origin.steps for part in _PARTS}
    return {clue for clue in clues if clue[1]}


def _turn(path: str, origin: Origin) -> Hashable:
    return series_of(path, origin.automatic).rpartition("/")[2], origin.turns


def _series_by_turn(origins: _Series) -> dict[Hashable, set[str]]:
    series = collections.defaultdict(set)
    for path, origin in origins.items():
        series[_turn(path, origin)].add(series_of(path, origin.automatic))
    return series


def _rivals(spot: Spot, step: Step, saved: Step) -> Iterator[Spot]:
    """The calls beside ours that may be the saved one, and that a run may take in place of ours."""
    source = spot.source
    twins = {node: other for node, other in steps_in(source, spot.body).items() if other.statement == saved.statement}
    in_branch = {node: other for node, other in twins.items() if other.branch == saved.branch}
    if step.statement == saved.statement:
        twins = {node: other for node, other in (in_branch or twins).items() if in_branch or other.twin == saved.twin}
    elif step.branch == saved.branch:
        twins = in_branch
    if spot.node in twins and all(other.twin != saved.twin for node, other in twins.items() if node is not spot.node):
        return
    own = function_around(source, spot.node)
    for node in twins.keys() - {spot.node}:
        function = function_around(source, node)
        # A layer that is constructed on every run may still be the one that is not called.
        is_there = twins[node] == saved
        if is_there or function is not own or guards_of(source, node, function) or guards_of(source, spot.node, own):
            yield Spot(source, node)


def _advice(
    survey: Survey,
    paths: list[str],
    saved: list[str],
    doubts: dict[str, str],
    moves: dict[str, str | None],
    source: str,
) -> str:
    def load(rename: dict[str, str | None]) -> str:
        targets = {rename.get(path, path) for path in saved}
        is_partial = None in targets or not targets.issuperset(survey.origins)
        return f"  load({source}, rename={_by_folder(rename, paths, saved)!r}{', strict=False' * is_partial})"

    reasons = listing([f"{path}, made at {survey.found[path].where}, {reason}" for path, reason in doubts.items()])
    unmoved: dict[str, str | None] = {path: path if path in survey.origins else None for path in moves}
    text = f"these have automatic names, which stood for other variables when they were saved:\n{reasons}\n"
    if all(moves.get(path, path) is None for path in saved):
        text += "None of the saved values seems to be for this code. Then leave out the load or restore.\n"
    elif moves != unmoved:
        text += f"To give each saved value to the variable that matches it, if there is one, write\n{load(moves)}\n"
    if None in moves.values():
        text += "If you have since named one of them, write that name in place of None.\n"
    text += f"If the names do stand for the same variables as before, write\n{load(unmoved)}\n"
    return text + "Give each a name of its own (name=...) to make it independent of order."


def _by_folder(rename: dict[str, str | None], paths: list[str], saved: list[str]) -> dict[str, str | None]:
    """The same mapping by leading folders, where all that is in a folder goes one way."""
    ways: dict[str, set[str | None]] = collections.defaultdict(set)
    for path in {*saved, *paths}:
        parts, target = path.split("/"), rename.get(path, path)
        for end in range(1, len(parts) + 1):
            rest = "".join(f"/{part}" for part in parts[end:])
            is_whole = path in rename and (target is None or target.endswith(rest))
            ways["/".join(parts[:end])].add(target and target.removesuffix(rest) if is_whole else "")
    short: dict[str, str | None] = {}
    for path in sorted(rename):
        parts = path.split("/")
        for folder in ("/".join(parts[:end]) for end in range(1, len(parts) + 1)):
            if len(ways[folder]) == 1 and "" not in ways[folder]:
                short[folder] = next(iter(ways[folder]))
                break
    return short
