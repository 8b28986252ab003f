"""Checks for `load` that automatic numbers (`dense`, `dense_1`) mean the same in the source as in the template."""

import collections

from ..._errors import TemplateError
from ..._numbering import numbered, split_number, with_folders
from ..._state.store import InnerEntry, Store
from .prefixes import by_folder


def check(store: Store, ours: list[str], saved: list[str], may_grow: bool, skipped: set[Store]) -> None:
    """With `may_grow`, a series that one loop makes may be longer here than in the source."""
    ours_under, saved_under = by_folder(ours), by_folder(saved)
    for member, folder in store.tree("", dict.fromkeys(skipped, "")).items():
        here, there = ours_under.get(folder, []), saved_under.get(folder, [])
        if (member is store or member not in skipped) and set(here) != set(there):
            _check_own(member, here, there, may_grow)


def _check_own(store: Store, ours: list[str], saved: list[str], may_grow: bool) -> None:
    added = _added_by_loops(store, {folder for path in saved for folder in with_folders(path)}) if may_grow else ()
    try:
        store.paths.check_numbering(store.name, [path for path in ours if not f"{path}/".startswith(added)], saved)
    except TemplateError as error:
        raise TemplateError(
            f"{error} Or say where each saved one goes, even if its name stays: load(..., rename={{saved: ours, ...}})."
        ) from None


def _added_by_loops(store: Store, saved: set[str]) -> tuple[str, ...]:
    """The folders that the source lacks, and that were made by the same code as all before them in their series."""
    sites = collections.defaultdict(set)
    for key, entry in store.by_place.copy().items():
        path = getattr(store.children.get(id(entry.value)), "path", "") if isinstance(entry, InnerEntry) else entry.path
        for folder in with_folders(path):
            sites[folder].add(key.place.sites)
    for key, number in store.scope_numbers.copy().items():
        base = key.place.folder.removeprefix(store.scope.prefix)
        sites[numbered(base, number)].add(key.place.sites)
    for child, listed in store.live_children():
        if not child.is_inner:
            sites[listed.path].add((listed.where,))
    added = []
    for folder in sites.keys() - saved:
        base, count = split_number(folder)
        if count and base in store.paths.numbered:
            earlier = [numbered(base, number) for number in range(count)]
            added += [f"{folder}/"] if all(sites.get(other) == sites[folder] for other in earlier) else []
    return tuple(added)
