"""All that is done only so that the files of earlier releases open. Each function acts as such a file is read."""

import re
import sys
from collections.abc import Callable, Container, Mapping
from typing import Any

import tensorflow as tf

from ._errors import PACKAGE, TemplateError
from ._numbering import base_of, with_folders, without_numbers
from ._state.entries import Entry, Place, VariableEntry
from ._state.paths import Former
from ._state.store import Store

# A `TemplateLayer` in a Keras file without this key passed its mask on wherever it could not tell.
LAYER_DEFAULTS = {"mask_if_unsure": True}
UNPLACED = (None,)  # The turns of an entry from a pickle of format 1, until a request has claimed it.


def use_saved_path(store: Store, entry: VariableEntry, is_saved: Callable[[str], bool] | None = None) -> None:
    """Gives a variable the path that a file has it under, if that differs by something that means nothing."""
    if not (entry.path and (is_saved or store.waiting.offers)):
        return
    is_saved, path = is_saved or store.waiting.__contains__, entry.path
    others = [] if is_saved(path) else [_with_former_folders(store, path), _other_path_of_slot(store, entry)]
    if other := next((p for p in (entry.former_path, *others) if p and p not in store.members and is_saved(p)), None):
        entry.path, entry.former_path = store.paths.take(other), ""
        store.retired += [path] if is_saved(path) else []
        if store.members.get(path) is entry:
            store.members = {member.path: member for member in store.members.values()}


def use_saved_paths(store: Store, is_saved: Callable[[str], bool], folder: str = "") -> None:
    """The same for all that the template has already."""
    for entry in store.members.copy().values():
        if isinstance(entry, VariableEntry):
            use_saved_path(store, entry, lambda path: is_saved(folder + path))


def _with_former_folders(store: Store, path: str) -> str:
    """A named RNN had the folder of an unnamed one, and a name made of another layer's had Keras's counter in it."""
    former, names = "", dict[str, str]()
    for folder in with_folders(path):
        part, (moved, name, was_folder) = folder.rpartition("/")[2], store.paths.former.get(f"{folder}/", Former())
        old = next((part.replace(new, raw, 1) for new, raw in reversed(names.items()) if new in part), part)
        if was_folder and name not in (base_of(part), old):
            old = name
        elif name and name not in (old, part):
            old, names[base_of(name)] = part, name
        elif name:
            old, names[part] = name, name
        former = moved or f"{former}{old}/"
    return former[:-1]


def _other_path_of_slot(store: Store, entry: VariableEntry) -> str:
    """A slot is named after its variable, and so after the scope that the variable's template was first called in."""
    for child, _ in store.live_children() if entry.folders and store.has_scope else ():
        if child.has_scope and not child.is_inner:
            outer, whole = (without_numbers(each.scope.prefix) for each in (store, child))
            other = whole.removeprefix(outer) if whole.startswith(outer) else outer + whole
            for slash in "/_":
                before, found, after = entry.path.partition("/" + whole.replace("/", slash))
                if found:
                    return f"{before}/{other.replace('/', slash)}{after}"
    return ""


def never_saved(entries: Mapping[str, Entry], saved: Container[str]) -> set[str]:
    """The paths of the weights that a `once` object came with, if a source has none of them."""
    came = {
        path: entry.came_with for path, entry in entries.items() if isinstance(entry, VariableEntry) and entry.came_with
    }
    known = {once for path, once in came.items() if path in saved}
    return {path for path, once in came.items() if once not in known}


def store_of_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Its tables as format 2 has them. It has no turns: the first call finds those."""
    rows: list[Any] = [(key, [], number) for key, number in state["by_place"].items()]
    rows += [((place, count), keepers, number) for place, keepers, count, number in state["by_owner"]]
    by_place = []
    for key, keepers, number in rows:
        if key[0] == "once":
            place, count = _place_of_format_1(key[1:]) | {"turns": ()}, "once"
        else:
            place, count = _place_of_format_1(key[0]), key[1]
        by_place.append({"place": place, "count": count, "keepers": keepers, "entry": number})
    return {**state, "by_place": by_place, "skippable": [], "scope_numbers": []}


def _place_of_format_1(row: tuple[Any, ...]) -> dict[str, Any]:
    """It has the sites, the folder, the name and the labels in one row."""
    end = 0
    while row[end] and not row[end].endswith("/") and ": " in row[end + 1]:
        end += 2
    from_outside = len(row) > end + 2 and row[-1] == "from outside"
    return {
        "calls": list(zip(row[:end:2], row[1:end:2], strict=True)),
        "folder": row[end],
        "name": row[end + 1],
        "layers": row[end + 2 : len(row) - from_outside],
        "from_outside": from_outside,
        "turns": UNPLACED,
    }


def is_unplaced(saved: Place, place: Place) -> bool:
    """Whether a pickle has this place, but in a form that differs. Such entries go out in order."""
    remaining = iter(place.turns)
    lacks_turns = len(saved.turns) < len(place.turns) and all(turn in remaining for turn in saved.turns)
    lacks_turns = lacks_turns and all(type(turn) is int or turn in saved.turns for turn in place.turns)
    # Each of a decorator's ways to call its function had a site of its own.
    sites = tuple(re.sub(r"(: \w+(\w+,)*\*\w+(,\*\*\w+)?) #\d+$", r"\1 #0", name) for name in saved.sites)
    if saved.turns == UNPLACED or lacks_turns:
        return place in (saved._replace(turns=place.turns), saved._replace(turns=place.turns, sites=sites))
    return saved != place == saved._replace(sites=sites)


def child_of_format_1(row: tuple[Any, ...]) -> dict[str, Any]:
    """A captured template. It has no labels, and its index is by the order in which a walk finds the templates."""
    name, index, count, copy = row
    return {"name": name, "index": index, "labels": [None] * count, "copy": copy, "problem": None}


def lost_regularizer(variable: tf.Variable) -> None:
    raise TemplateError(
        f"The regularizer of {variable.name!r} was a lambda, which pickle drops. Call the template once first."
    )


# A pickle of an unpickled template names that function, by the module that it was in.
sys.modules[f"{PACKAGE}._features.unpickling"] = sys.modules[__name__]
