"""Checks for `load` that automatic numbers (`dense`, `dense_1`) mean the same in the source as in the template."""

import collections
import re

from ..._errors import TemplateError
from ..._state.store import InnerEntry, Store
from .prefixes import by_folder

_NUMBER = re.compile(r"_\d+$")


def check(store: Store, ours: list[str], saved: list[str], may_grow: bool, visited: set[Store]) -> None:
    """With `may_grow`, a series that one loop makes may be longer here than in the source."""
    visited.add(store)
    if set(ours) == set(saved):
        return
    ours_under, saved_under = by_folder(ours), by_folder(saved)
    added = _added_by_loops(store, {*saved, *(folder[:-1] for folder in saved_under)}) if may_grow else ()
    try:
        store.paths.check_numbering(store.name, [path for path in ours if not f"{path}/".startswith(added)], saved)
    except TemplateError as error:
        raise TemplateError(
            f"{error} Or say where each saved one goes, even if its name stays: load(..., rename={{saved: ours, ...}})."
        ) from None
    for child, entry in store.live_children():
        if child not in visited:
            folder = entry.folder_under("")
            check(child, ours_under.get(folder, []), saved_under.get(folder, []), may_grow, visited)


def _added_by_loops(store: Store, saved: set[str]) -> tuple[str, ...]:
    """The folders that the source lacks, and that were made by the same code as all before them in their series."""
    sites = collections.defaultdict(set)
    for key, entry in store.by_place.copy().items():
        path = getattr(store.children.get(id(entry.value)), "path", "") if isinstance(entry, InnerEntry) else entry.path
        for end in re.finditer("/|$", path):
            sites[path[: end.start()]].add(key.place.sites)
    for key, number in store.scope_numbers.copy().items():
        base = key.place.folder.removeprefix(store.scope.prefix)
        sites[f"{base}_{number}" if number else base].add(key.place.sites)
    for child, listed in store.live_children():
        if not child.is_inner:
            sites[listed.path].add((listed.where,))
    added = []
    for folder in sites.keys() - saved:
        base = _NUMBER.sub("", folder)
        if base != folder and base in store.paths.numbered:
            earlier = [base, *(f"{base}_{number}" for number in range(1, int(folder.rpartition("_")[2])))]
            added += [f"{folder}/"] if all(sites.get(other) == sites[folder] for other in earlier) else []
    return tuple(added)
