"""Tells whether an object was made during a call, at a cost that does not depend on the size of the heap.

Objects do not record when they were made. But the garbage collector lists the youngest ones in that order, until
it next runs. So while a template is running, that list is noted before each collection. A noted id may be used
again only by a newer object, which is then noted in its turn.
"""

import gc
import itertools
from collections.abc import Callable, Iterator

next_number = itertools.count().__next__
# The calls that are running in any thread, with the `next_number()` of their start. The engine adds and removes them.
running_calls: dict[object, int] = {}

_LONGEST_YOUNG_LIST = 10_000


class _Register:
    """The order in which objects were made, by id, since the last collection that no call saw."""

    def __init__(self) -> None:
        self._order: dict[int, int] = {}

    def _young_objects(self) -> Iterator[tuple[int, int]]:
        # Lazy, so that `|=` lists and notes them in one step, which no other thread can come between.
        objects = itertools.chain.from_iterable(map(gc.get_objects, [0]))
        return zip(map(id, objects), iter(next_number, None), strict=False)

    def before_collection(self, phase: str, details: object) -> None:
        if phase == "start":
            if not running_calls:
                self._order = {}
                return
            self._order |= self._young_objects()

    def newer_than(self, other: object) -> Callable[[object], bool]:
        """Tells, of the objects that exist now, those made after `other`. A call must have been running since then."""
        first = next_number()
        self._order |= self._young_objects()
        if next_number() - first > _LONGEST_YOUNG_LIST:
            gc.collect(0)  # None came by itself, as when a full buffer frees one object for each that it gains.
        order, start = self._order, running_calls.get(other, -1)  # In case a collection took it unnoted.
        return lambda item: order.get(id(item), -1) > max(order.get(id(other), -1), start)


_register = _Register()
gc.callbacks.append(_register.before_collection)
newer_than = _register.newer_than


def is_newer(item: object, than: object) -> bool:
    return newer_than(than)(item)
