"""Refuses to hand a variable, layer or template that the user has cached to a second key of that cache.

A cache asks again only for a new key, and to the template that looks like any later call. So the call that makes
something looks for it among what the function can reach, and notes the way to it. The first call that asks again
looks along that way alone.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..._errors import TemplateError, refusal
from ..._frames import idioms
from ..._frames.heap_walk import Reach
from ..._frames.owners import has_folder, kind_of
from ..._frames.sites import Site
from ..._state.entries import Check, Entry
from ..._state.store import Store
from ..call import Call, Phase, Plugin
from ..place.requests import Request

_CONTAINERS = (dict, list, tuple, set, collections.deque)
_LRU_CACHE = type(functools.cache(len))


class _Holding(Check):
    """Where the function keeps one thing that it made."""

    def __init__(self, target: Any, roots: list[Any], sites: list[Site]) -> None:
        self.target, self.roots, self.sites = weakref.ref(target), roots, sites
        self.way: set[int] = set()  # The ids of the objects that lead to it. Empty if nothing holds it.

    def locate(self, reach: Reach) -> None:
        target = self.target()
        way = reach.way_to(target)[:-1] if target is not None else []
        self.way, self.root = set(map(id, way)), id(way[0]) if way else None
        self.is_in_list = any(isinstance(item, (list, collections.deque)) for item in way)
        self.fills_itself = any(isinstance(item, _LRU_CACHE) or hasattr(type(item), "__missing__") for item in way)
        # Another key may have a container of its own, beside the one on the way.
        steps = zip([None, *way], way, way[1:], strict=False)
        self._siblings = {(id(item), type(inner)) for outer, item, inner in steps if _is_container(outer, item)}
        self.roots = []  # Last, since this tells other threads that the rest is set.

    @property
    def is_a_cache(self) -> bool:
        return bool(self.way) and (self.fills_itself or any(map(idioms.is_cache_miss, self.sites)))

    def references(self, call: Call, roots: list[Any], target: Any) -> int:
        """How many references to `target` there are on the way, beside it, and in objects that the call has made."""
        is_new = call.ages.newer_than(call)

        def is_near(outer: Any, item: Any) -> bool:
            is_known = id(item) in self.way or (id(outer), type(item)) in self._siblings
            return item is not target and (is_known or is_new(item) or _is_dict_of(outer, item))

        return Reach(roots, within=is_near).references_to(target)

    def asked_again(self, request: Request, entry: Any, initial_value: Any) -> None:
        """For something that is asked for again, and that a cache may hold."""
        call = request.call
        is_racing = call.is_first and all(ancestor.store is not call.store for ancestor in call.ancestors())
        if is_racing or call.is_older_than(entry):
            return
        if self.roots:
            _locate([self])
        old, new, roots = self.target(), _target(request, entry.value), _roots(request)
        sites = [step.site for step in request.stack.steps]
        if not self.way or (self.is_in_list and not self.fills_itself and any(map(idioms.keeps_a_log, sites))):
            return entry.drop_check(self)
        count = functools.partial(self.references, call, roots)
        before = count(old) if old is not None else 0
        is_elsewhere = all(id(root) != self.root for root in roots)
        is_miss = (before or is_elsewhere) and any(map(idioms.is_cache_miss, sites))
        if self.fills_itself or is_miss or (before and new is not old and count(new)):
            raise _refusal(request, entry)
        if before:
            has_two = (lambda: count(old) > before) if new is old else (lambda: count(old) and count(new))
            call.at_end(Phase.CHECK, _check_at_end, request, entry, has_two)
        entry.drop_check(self)


def _is_dict_of(outer: Any, item: Any) -> bool:
    return type(item) is dict and not isinstance(outer, _CONTAINERS) and getattr(outer, "__dict__", None) is item


def _is_container(outer: Any, item: Any) -> bool:
    return isinstance(item, _CONTAINERS) and not _is_dict_of(outer, item)


class _Unlocated(list[_Holding]):
    """What an outermost call and its children have made. One walk serves them all."""


class _Spoilt(Plugin):
    """A cache has been given a wrong variable, and would go on using it. So every later call is refused too."""

    def __init__(self, error: TemplateError) -> None:
        self._message = str(error)

    def start(self, call: Call) -> None:
        raise TemplateError(self._message)


def _roots(request: Request) -> list[Any]:
    function, args, kwargs = request.call.roots
    return [function, *args, *kwargs.values(), *request.outside]


def _target(request: Request, value: Any) -> Any:
    """What a cache would hold: the outermost layer that the call made, or else the thing itself."""
    inline = (owner for owner in request.owners[len(request.outside) :] if has_folder(owner))
    return next((owner for owner in inline if not request.call.is_outside(owner)), value)


def watch(request: Request, entry: Entry, value: Any) -> None:
    """For something that has just been made. Keras and Sonnet keep their own weights, and do not ask again."""
    if request.outside and request.outside[-1] is request.owners[-1] and (request.weight or request.is_librarys):
        return
    outermost = [request.call, *request.call.ancestors()][-1]
    unlocated = outermost.part(_Unlocated)
    if not unlocated:
        outermost.at_end(Phase.SETTLE, _locate, unlocated)
    holding = _Holding(_target(request, value), _roots(request), [step.site for step in request.stack.steps])
    unlocated.append(holding)
    entry.checks = (holding, *entry.checks)


def _locate(holdings: list[_Holding]) -> None:
    roots: Iterable[Any] = {id(root): root for holding in holdings for root in holding.roots}.values()
    # An optimizer refers to the variables that it trains, and is no cache of them.
    reach = Reach(roots, within=lambda _, item: kind_of(item) != "optimizer")
    for holding in holdings:
        holding.locate(reach)
    holdings.clear()


def cached_in(store: Store) -> Iterator[tuple[Entry, Any]]:
    """The variables whose function will not ask for them again, each with what its cache holds."""
    for _, entry in store.variables():
        if (holding := entry.check_of(_Holding)) and holding.is_a_cache and (target := holding.target()) is not None:
            yield entry, target


def sharing_refusal(store: Store, entry: Entry, noun: str) -> TemplateError:
    return refusal(
        store.name,
        f"a {noun} would share {entry.path!r}, which {entry.where} has put in a cache of the function's. "
        "In place of the cache, write once(lambda: ..., name=key).",
    )


def _check_at_end(request: Request, entry: Entry, has_two_keys: Callable[[], Any]) -> None:
    if has_two_keys():
        request.call.store.attach(_Spoilt(error := _refusal(request, entry)))
        raise error


def _refusal(request: Request, entry: Entry) -> TemplateError:
    call, what = request.call, repr(entry.path) if entry.path else request.what
    return call.refuse(
        f"{call.where(request.frame)} would get {what} from an earlier call, which put it in a "
        "cache, and both are kept: two keys would share one variable. In place of the cache, write "
        "once(lambda: ..., name=key) in a template with allow_new=True, or make them all before the call."
    )
