"""A copy's function still refers to the original's children, so the copies of those children stand in for them."""

import functools
from collections.abc import Callable
from typing import Any

from .._engine.call import Plugin
from .._errors import refusal
from .._stack.reach import Reach
from .._state.store import HasStore, Store

# An original's name, its position among the reachable templates of that name, their number, and its copy.
Position = tuple[str, int, int, Any]


class StandIns(Plugin):
    """Sends a copy's calls of the original's children to their copies."""

    is_inherited = True

    def __init__(self, function: Any, name: str, positions: list[Position]) -> None:
        self._function, self._name, self._positions = function, name, positions

    def stand_in_for(self, child: Store) -> Callable[..., Any] | None:
        return self._copies.get(child)

    @functools.cached_property
    def _copies(self) -> dict[Store, Any]:
        """Found on first use: while a pickle is being read, the function's objects may be half made."""
        templates, found = _reachable_templates(self._function), {}
        for name, index, count, copy in self._positions:
            peers = [item for item in templates if item.name == name]
            if len(peers) != count:
                raise refusal(
                    self._name,
                    f"when it was pickled its function could reach {count} templates named {name!r}, and now it can "
                    f"reach {len(peers)}. Load the pickle with the code that saved it.",
                )
            if peers[index] is not copy:
                found[peers[index]._store] = copy
        return found


def positions_of_children(template: Any) -> list[Position]:
    stores = template._store.family()
    earlier = next((plugin for plugin in stores[0].plugins if isinstance(plugin, StandIns)), Plugin())
    templates, positions = _reachable_templates(template.func), []
    for original in templates:
        called: Any = earlier.stand_in_for(original._store) or original
        if called._store in stores:
            peers = [item for item in templates if item.name == original.name]
            positions.append((original.name, peers.index(original), len(peers), called))
    return positions


def _reachable_templates(function: Any) -> list[Any]:
    return [item for item in Reach([function]).everything() if issubclass(type(item), HasStore)]
