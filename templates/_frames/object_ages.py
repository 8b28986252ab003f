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


def _young_ids() -> Iterator[int]:
    """Lazy, so that the caller lists them and reads them to the end in one step, which no thread can come between.

    The list must not outlast that step: it has the tuples that are being filled, and Python then fails to resize them.
    """
    return map(id, itertools.chain.from_iterable(map(gc.get_objects, [0])))


class _Register:
    """The order in which objects were made, by id, since the last collection that no call saw."""

    def __init__(self) -> None:
        self._order: dict[int, int] = {}

    def _young_objects(self) -> Iterator[tuple[int, int]]:
        return zip(_young_ids(), iter(next_number, None), strict=False)

    def before_collection(self, phase: str, details: object) -> None:
        if phase == "start":
            if not running_calls:
                self._order = {}
                return
            self._order |= self._young_objects()

    def is_newer(self, item: object, than: object) -> bool:
        """Whether `item` was made after `than`. A call must have been running since then."""
        young = list(_young_ids())
        if len(young) > _LONGEST_YOUNG_LIST:
            gc.collect(0)  # None came by itself, as when a full buffer frees one object for each that it gains.
        newest = next(filter({id(item), id(than)}.__contains__, reversed(young)), None)
        return self._is_noted_later(item, than) if newest is None else newest == id(item)

    def newer_than(self, other: object) -> Callable[[object], bool]:
        """`is_newer` for many objects."""
        self._order |= self._young_objects()
        return lambda item: self._is_noted_later(item, other)

    def _is_noted_later(self, item: object, than: object) -> bool:
        # The call's own number counts too, in case a profiler let a collection take it unnoted.
        return self._order.get(id(item), -1) > max(self._order.get(id(than), -1), running_calls.get(than, -1))


_register = _Register()
gc.callbacks.append(_register.before_collection)
is_newer, newer_than = _register.is_newer, _register.newer_than
