"""Numbers the scopes that have a `default_name`: as TensorFlow does the first time, and the same ever after."""

import itertools
from collections.abc import Callable
from types import FrameType

from ..._compat.roles import Role
from ..._frames.names import gives_a_tensor
from ..._frames.stack import Stack, follow
from ..._numbering import numbered
from ..._state.entries import Key, Place
from ..call import Call, Phase
from ..checks import loop_refusal
from ..place.turns import ARM, count_pass, find_by_name, is_in_tensor_loop


class _Chosen(dict[Key, int]):
    """The numbers that one call has chosen for places that the template did not know."""


def number_for(call: Call, base: str, frame: FrameType, is_open: Callable[[str], object]) -> int:
    """The number of the scope that is about to be opened. It goes by place, so a skipped one does not shift others."""
    store, stack = call.store, follow(frame, call.frame)
    if stack.marks and any(mark.role is Role.CONVERTED_LOOP for mark in stack.marks):
        raise loop_refusal(call, f"the numbered scope {base!r}", frame)
    key, turns = count_pass(call, stack, base, None)
    is_doubtful = turns and turns.is_doubtful and turns.is_in_a_loop and not call.scope.given_reuse
    if turns and is_doubtful and (call.is_first or base.removeprefix(store.scope.prefix) in store.paths):
        turns.check_count(key)
    number = store.scope_numbers.get(key)
    if number is None and key.place.turns and not call.is_first:
        number = find_by_name(call, key, store.scope_numbers)
    if number is None:
        store.paths.numbered.add(base.removeprefix(store.scope.prefix))
        chosen = call.part(_Chosen)
        if not chosen:
            call.at_end(Phase.SETTLE, _remember, call, len(store.members))
        if key not in chosen:
            is_reused = bool(call.scope.given_reuse)
            if key.passes and not is_reused and is_in_tensor_loop(stack):
                raise loop_refusal(call, f"the numbered scope {base!r}", frame)
            taken = _taken_by_other_turns(call, key.place, stack, is_reused)
            chosen[key] = next(n for n in itertools.count() if n not in taken and not is_open(numbered(base, n)))
        number = chosen[key]
    return number


def _taken_by_other_turns(call: Call, place: Place, stack: Stack, is_reused: bool) -> set[int]:
    """Another line may share a scope by its number, as in TF1. A new turn or arm may not, since a trace would not."""
    is_arm = any(isinstance(turn, tuple) and turn[:1] == (ARM,) for turn in place.turns)
    # AutoGraph makes arms of an `if` on a tensor.
    is_arm = is_arm or any(gives_a_tensor(test, frame) for frame, site in stack.steps for test in site.guards)
    if not is_arm and (is_reused or not place.turns):
        return set()
    known = call.store.scope_numbers.copy().items()
    return {n for (other, _, _), n in known if other.folder == place.folder and (is_arm or other.sites == place.sites)}


def _remember(call: Call, members_before: int) -> None:
    if call.is_first or len(call.store.members) > members_before:
        call.store.scope_numbers.update(call.part(_Chosen))
