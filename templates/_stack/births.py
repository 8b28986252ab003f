"""Tells whether an object was made during a call, at a cost that does not depend on the size of the heap.

Objects do not record when they were made. But the garbage collector lists the youngest ones in that order, until
it next runs. So while a template is running, that list is noted before each collection. A noted id may be used
again only by a newer object, which is then noted in its turn.
"""

import gc
import itertools
from collections.abc import Iterator

# The calls that are running, in any thread. The engine adds and removes each.
running_calls: dict[object, None] = {}

_LONGEST_YOUNG_LIST = 10_000


class _Register:
    """The order in which objects were made, by id, since the last collection that no call saw."""

    def __init__(self) -> None:
        self._order: dict[int, int] = {}
        self._numbers = itertools.count()

    def _young_objects(self) -> Iterator[tuple[int, int]]:
        # Lazy, so that `|=` lists and notes them in one step, which no other thread can come between.
        objects = itertools.chain.from_iterable(map(gc.get_objects, [0]))
        return zip(map(id, objects), self._numbers, strict=False)

    def before_collection(self, phase: str, details: object) -> None:
        if phase == "start":
            if not running_calls:
                self._order = {}
                return
            self._order |= self._young_objects()

    def is_newer(self, item: object, than: object) -> bool:
        """Whether `item` was made after `than`, which was itself made while a call was running."""
        first = next(self._numbers)
        self._order |= self._young_objects()
        if next(self._numbers) - first > _LONGEST_YOUNG_LIST:
            gc.collect(0)  # None came by itself, as when a full buffer frees one object for each that it gains.
        order = self._order
        return order.get(id(item), -1) > order.get(id(than), -1)


_register = _Register()
gc.callbacks.append(_register.before_collection)
is_newer = _register.is_newer
