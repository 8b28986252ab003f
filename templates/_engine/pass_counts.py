"""Counts how often one call passes each place, with the turns of a TensorFlow loop counted as one."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from .._compat.roles import Role
from .._frames.stack import Stack
from .._state.store import Store


class Repetition:
    """Code that Python may run several times for what is one pass in a graph: a loop's body."""

    def __init__(self, start: dict[Hashable, int] | None = None) -> None:
        self.start = {} if start is None else start
        self.turn: object = None
        self.touched: set[Hashable] = set()
        self.inner: dict[Any, Repetition] = {}

    def enter(self, anchor: Any, turn: object, start: dict[Hashable, int] | None = None) -> Repetition:
        """The repetition at `anchor` inside this one, on this turn."""
        inner = self.inner.get(anchor) or self.inner.setdefault(anchor, Repetition(start))
        if inner.turn != turn:
            inner.turn, inner.touched, inner.inner = turn, set(), {}
        return inner

    def rewind(self, key: Hashable, count: int) -> int:
        """Takes a count back to where the first turn found it, once in each turn."""
        if key in self.touched:
            return count
        self.touched.add(key)
        return self.start.setdefault(key, count)


class Passes(dict[Hashable, int]):
    """One call's count for each place, and for each name of `get_variable`."""

    _outermost: Repetition | None = None

    def repetitions(self, store: Store, stack: Stack, turns: list[tuple[int, Any]]) -> list[Repetition]:
        """The repeated code that a request is under, outermost first.

        An inner `tf.function` is one place, whoever makes it trace: the sites and `turns` are changed to say so.
        """
        sites, marks = stack.sites, stack.marks
        self._outermost = self._outermost or Repetition()
        chain = [self._outermost]
        for index, (role, frame, callee, depth) in reversed(list(enumerate(marks))):
            if role is Role.LOOP:
                # By line: Python compiles the call of the loop's condition twice.
                chain.append(chain[-1].enter((frame, frame.f_lineno), callee))
            elif role is Role.LAYER_CALL and depth:
                # Keras may run a layer's `call` twice, the first time to build what is in it.
                chain.append(chain[-1].enter(frame, frame.f_lasti))
            elif role is Role.FUNCTION:
                function = frame.f_locals["self"]
                inside = sum(at < depth for at, _ in turns)
                named = 2 * sum(bool(step.site.name) for step in stack.steps[:depth])
                sites[named:], outer, start = store.first_trace_of(function, sites[named:], turns[inside:])
                turns[inside:] = [(depth, turn) for _, turn in outer]
                trace = next((mark.frame for mark in reversed(marks[:index]) if mark.role is Role.TRACE), frame)
                chain.append(chain[-1].enter(function, trace, start))
        return chain[1:]

    def so_far(self, key: Hashable, repetitions: list[Repetition]) -> int:
        """How often `key` has been passed, not counting earlier turns of the repeated code around it."""
        count = self.get(key, 0)
        for repetition in repetitions:
            count = self[key] = repetition.rewind(key, count)
        return count

    def add(self, key: Hashable) -> int:
        """Counts one pass, and returns how many came before it."""
        count = self.get(key, 0)
        self[key] = count + 1
        return count
