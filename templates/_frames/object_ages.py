"""Tells whether an object was made during a call, at a cost that does not depend on the size of the heap.

Objects do not record when they were made. But the garbage collector lists the youngest ones in that order, until
it next runs. So while a thread runs a template, that list is noted before each collection. A noted id may be used
again only by a newer object, which is then noted in its turn.
"""

import array
import functools
import gc
import itertools
from collections.abc import Callable, Iterator
from typing import Any

_LONGEST_YOUNG_LIST, _MOST_LISTS = 10_000, 1000


def _young_lists() -> Iterator[bytes]:
    """The ids of the young objects, each time that it is asked.

    No Python code runs for that, so no thread can come between. The objects themselves must not be kept: among them
    are tuples that are being filled, and Python then fails to resize those.
    """
    ids = map(map, itertools.repeat(id), map(gc.get_objects, itertools.repeat(0)))
    return map(bytes, map(array.array, itertools.repeat("Q"), map(list, ids)))


class _Hook(map):  # type: ignore[type-arg]
    """Takes one step when it is asked for "start". Python would drop a Ctrl-C that came in a callback of our own."""

    start = property(next)


class Ages:
    """The order in which objects were made, since one thread's outermost call began."""

    def __init__(self) -> None:
        self.lists: list[bytes] = []  # One for each collection. The engine empties it when that call ends.
        self.folded: dict[int, int] = {}  # The rank of each id of older lists, in which ids come again and again.
        self._numbers, self._young = itertools.count(), _young_lists()
        self.callback = functools.partial(getattr, _Hook(self.lists.append, _young_lists()))  # For `gc.callbacks`.

    def is_newer(self, item: object, than: object) -> bool:
        """Whether `item` was made after `than`, which must have been made during the outermost call."""
        young = next(self._young)
        if len(young) > 8 * _LONGEST_YOUNG_LIST:
            gc.collect(0)  # None came by itself, as when a full buffer frees one object for each that it gains.
        if len(self.lists) > _MOST_LISTS:
            self._fold()
        for ids in itertools.chain([young], reversed(self.lists)):
            found = _last_index(ids, item), _last_index(ids, than)
            if max(found) >= 0:
                return found[0] > found[1]
        return self.folded.get(id(item), -1) > self.folded.get(id(than), -1)

    def newer_than(self, other: object) -> Callable[[object], bool]:
        """`is_newer` for many objects."""
        self.callback("start", None)
        self._fold()
        return lambda item: self.folded.get(id(item), -1) > self.folded.get(id(other), -1)

    def _fold(self) -> None:
        for _ in range(len(self.lists)):
            self.folded.update(zip(memoryview(self.lists[0]).cast("Q"), self._numbers, strict=False))
            del self.lists[0]


def _last_index(ids: bytes, item: Any) -> int:
    wanted, index = bytes(array.array("Q", [id(item)])), len(ids)
    while (index := ids.rfind(wanted, 0, index + 7)) > 0 and index % 8:
        pass
    return index
