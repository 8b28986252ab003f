"""`pickle` and `copy.deepcopy`: a template as plain data, and back. See docs/saving.md for the format."""

from __future__ import annotations

import functools
import importlib
import sys
from types import FunctionType, MethodType
from typing import Any

import tensorflow as tf

from . import _keras
from ._errors import TemplateError, refusal
from ._owners import is_template
from ._reach import CODE, Reach
from ._scopes import open_scope
from ._starting_values import guard
from ._store import Entry, Store

_FORMAT = 1
_SCOPE_SETTINGS = ("initializer", "regularizer", "partitioner", "dtype", "custom_getter")


def reduce(template: Any) -> tuple[Any, ...]:
    store: Store = template._store
    owned = Reach([template.func], without=CODE)
    everything = Reach([template.func]).everything()
    stand_ins = store.stand_ins() if store.stand_ins else {}
    state = {
        "format": _FORMAT,
        "function": _portable(template.func),
        "attributes": {name: getattr(template, name) for name in template._COPIED},
        "is_method": "_method" in vars(template),
        "store": _store_state(store, owned, Reach([template.func])),
        # The copy's function still refers to the original's templates, so their copies must stand in.
        "stand_ins": [
            (*_position(original, everything), stand_ins.get(original._store, original))
            for original in everything
            if is_template(original) and _is_listed(stand_ins.get(original._store, original), store)
        ],
    }
    return blank, (type(template), store.name), state


def blank(cls: Any, name: str) -> Any:
    template = object.__new__(cls)
    template._attach(blank, Store(name, False, None, None))
    return template


def restore(template: Any, state: dict[str, Any]) -> None:
    store: Store = template._store
    if state["format"] != _FORMAT:
        raise refusal(store.name, f"this pickle has format {state['format']}. Upgrade tf-templates to open it.")
    template._attach(state["function"], store)
    vars(template).update(state["attributes"])
    if state["is_method"]:
        method = getattr(template.func, "func", template.func)
        vars(template)["_method"] = (method.__func__, id(method.__self__))
    _fill_store(store, state["store"])
    if state["stand_ins"]:
        store.stand_ins = functools.cache(functools.partial(_find_originals, template, state["stand_ins"]))


class _Reduced:
    """Turns into `function(*arguments)` when it is pickled or copied."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _portable(function: Any) -> Any:
    """A decorated function cannot be pickled as it is: its name leads to the template."""
    if type(function) is functools.partial:
        return _Reduced(bind_keywords, _portable(function.func), function.args, function.keywords)
    if isinstance(function, MethodType):
        return _Reduced(bind_method, _portable(function.__func__), function.__self__)
    if isinstance(function, FunctionType) and function.__module__ in sys.modules:
        try:
            if find_function(function.__module__, function.__qualname__) is function:
                return _Reduced(find_function, function.__module__, function.__qualname__)
        except AttributeError:
            pass
    return function


def bind_keywords(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


def bind_method(function: Any, instance: object) -> MethodType:
    return MethodType(function, instance)


def find_function(module: str, qualified_name: str) -> Any:
    found = functools.reduce(getattr, qualified_name.split("."), importlib.import_module(module))
    found = getattr(found, "python_function", found)
    found = getattr(found, "_func", found)
    return found.func if type(found) is functools.partial else found


def _is_listed(template: Any, root: Store) -> bool:
    stores = [root]
    for store in stores:
        stores += [child for child in store.children if child not in stores]
    return template._store in stores


def _position(template: Any, everything: list[Any]) -> tuple[str, int, int]:
    peers = [item for item in everything if is_template(item) and item.name == template.name]
    return template.name, peers.index(template), len(peers)


def _find_originals(template: Any, stand_ins: list[tuple[str, int, int, Any]]) -> dict[Store, Any]:
    templates = list(filter(is_template, Reach([template.func]).everything()))
    found = {}
    for name, index, count, copy in stand_ins:
        peers = [item for item in templates if item.name == name]
        if len(peers) != count:
            raise refusal(
                template.name,
                f"when it was pickled its function could reach {count} templates named {name!r}, and now it can reach "
                f"{len(peers)}. Load the pickle with the code that saved it.",
            )
        if peers[index] is not copy:
            found[peers[index]._store] = copy
    return found


def _store_state(store: Store, owned: Reach, reachable: Reach) -> dict[str, Any]:
    if store.graph:
        raise refusal(
            store.name, "the values of a v1 graph are in its session. Save them with tf.compat.v1.train.Saver."
        )
    if not store.built and store.waiting():
        raise refusal(
            store.name, "saved values are waiting for its first call. Call it or build(...) it before copying."
        )
    by_name, by_place = store.by_name.copy(), store.by_place.copy()
    inner = {entry.value for entry in by_place.values() if isinstance(entry.value, Store) and not entry.is_kept}
    entries = [
        entry
        for entry in dict.fromkeys([*store.members.values(), *by_name.values(), *by_place.values()])
        if _is_copied(store, entry, owned, reachable)
        and (entry.value in inner if isinstance(entry.value, Store) else True)
    ]
    numbers = {entry: number for number, entry in enumerate(entries)}
    # Keras copies a layer by saving it, so the copy's variables must be looked up in it again.
    holders = Reach(store.objects, without=CODE)
    in_keras: dict[int, Any] = {}
    copied = {id(item): item for item in [*owned.everything(), *holders.everything()]}
    for holder in copied.values():
        if _keras.kind_of(type(holder)) in ("layer", "optimizer"):
            for index, variable in enumerate(_keras.variables_of(holder)):
                in_keras.setdefault(id(variable), (holder, index))
    inner_numbers = {child: number for number, child in enumerate(inner)}
    scope = store.scope if store.has_scope else None
    return {
        "name": store.name,
        "built": store.built,
        "allow_new": store.allow_new,
        "custom_getter": store.custom_getter,
        "scope": scope and {"name": scope.name, **{name: vars(scope)[f"_{name}"] for name in _SCOPE_SETTINGS}},
        "inner": [_store_state(child, owned, reachable) for child in inner_numbers],
        "entries": [_entry_state(entry, store, in_keras, inner_numbers) for entry in entries],
        "by_name": {name: numbers[entry] for name, entry in by_name.items() if entry in numbers},
        "by_place": {
            key: numbers[entry]
            for key, entry in by_place.items()
            if entry in numbers and (entry.is_object or not entry.is_kept)
        },
        # A Sonnet module forgets in a new process that it has built, and asks again.
        "by_owner": [
            (key[0][0], [copied[owner] for owner in key[0][1:]], key[1], numbers[entry])
            for key, entry in by_place.items()
            if entry in numbers and _may_ask_again(key, entry, copied)
        ],
        "numbered": sorted(store.paths.numbered),
        "skippable": store.skippable,
    }


def _may_ask_again(key: Any, entry: Entry, copied: dict[int, Any]) -> bool:
    if not (entry.is_kept and entry.is_variable and isinstance(key[1], int)):
        return False
    return all(owner in copied and not _keras.kind_of(type(copied[owner])) for owner in key[0][1:])


def _is_copied(store: Store, entry: Entry, owned: Reach, reachable: Reach) -> bool:
    if entry.is_object and isinstance(entry.value, (tf.lookup.StaticHashTable, tf.lookup.StaticVocabularyTable)):
        # It cannot be pickled and cannot change, so the copy's `once` makes it again.
        return False
    keeper = entry.keeper() if entry.keeper else None
    if entry.keeper is None or (entry.path and keeper in owned):
        return True
    if entry.path and keeper is not None and keeper in reachable:
        raise refusal(
            store.name,
            f"a copy would share {entry.path!r}: its function captures the {type(keeper).__name__} that keeps it. "
            "Make that object with once(...) in the function, or keep both on one object and copy that.",
        )
    return False


def _entry_state(entry: Entry, store: Store, in_keras: dict[int, Any], inner: dict[Store, int]) -> dict[str, Any]:
    child = entry.child or (entry.value if isinstance(entry.value, Store) else None)
    regularizer = None if entry.is_kept and entry.weight else entry.regularizer
    is_local_function = "<" in getattr(regularizer, "__qualname__", "")
    holder = in_keras.get(id(entry.value)) if entry.is_kept else None
    return {
        "value": None if child in inner or holder else entry.value,
        "inner": inner.get(child) if child else None,
        "in_keras": holder,
        "keeper": entry.keeper and (holder[0] if holder else entry.keeper()),
        "is_member": store.members.get(entry.path) is entry,
        "is_guarded": entry.is_variable and "assign" in vars(entry.value),
        "regularizer": _Unpickled(regularizer) if is_local_function else regularizer,
        **{name: getattr(entry, name) for name in ("path", "is_object", "is_kept", "is_local", "part_of")},
    }


class _Unpickled:
    """A lambda that `deepcopy` keeps. A pickle loses it, and the next call brings it back."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __deepcopy__(self, memo: Any) -> Any:
        return self._function

    def __reduce__(self) -> tuple[Any, ...]:
        return find_function, (__name__, lost_regularizer.__name__)


def lost_regularizer(variable: tf.Variable) -> None:
    raise TemplateError(
        f"The regularizer of {variable.name!r} was a lambda, which pickle drops. Call the template once first."
    )


def _fill_store(store: Store, state: dict[str, Any]) -> None:
    store.allow_new, store.custom_getter, store.skippable = (
        state["allow_new"],
        state["custom_getter"],
        state["skippable"],
    )
    if state["scope"]:
        open_scope(store, state["scope"]["name"])
        store.scope.__dict__.update({f"_{name}": state["scope"][name] for name in _SCOPE_SETTINGS})
    inner = [Store(child["name"], False, None, None) for child in state["inner"]]
    for child, child_state in zip(inner, state["inner"], strict=True):
        child.is_inner = True
        _fill_store(child, child_state)
    entries = [_entry_from(saved, store, inner) for saved in state["entries"]]
    store.by_name.update({name: entries[number] for name, number in state["by_name"].items()})
    store.by_place.update({key: entries[number] for key, number in state["by_place"].items()})
    for place, owners, count, number in state["by_owner"]:
        store.by_place[(place, *map(id, owners)), count] = entries[number]
        entries[number].pinned = tuple(owners)
    for name, entry in store.by_name.items():
        store.published.add_name(entry.value, store.scope.names.variables, name, entry.value)
    store.paths.numbered.update(state["numbered"])
    store.unpickled = {entry.path for entry in entries if entry.is_variable} - {
        entry.path for entry in store.by_name.values()
    }
    store.meets_objects, store.built = True, state["built"]


def _entry_from(saved: dict[str, Any], store: Store, inner: list[Store]) -> Entry:
    fields = {name: saved[name] for name in ("path", "is_object", "is_kept", "is_local", "part_of", "regularizer")}
    entry = Entry(saved["value"], "a line before the template was copied", **fields)
    if saved["inner"] is not None:
        entry.value = inner[saved["inner"]]
    if saved["in_keras"]:
        holder, index = saved["in_keras"]
        entry.value = _keras.variables_of(holder)[index]
        entry.weight = _keras.weight_in(holder, entry.value)
    if saved["keeper"] is not None:
        entry.keeper = lambda: saved["keeper"]
        if not saved["in_keras"]:
            store.folders[id(saved["keeper"])] = entry.path.rpartition("/")[0] + "/"
    if saved["is_guarded"]:
        guard(entry, store.name)
    if entry.is_object:
        store.objects.append(entry.value)
        store.folders[id(entry.value)] = entry.path + "/"
    if saved["is_member"]:
        if not entry.is_object and not isinstance(entry.value, tf.Variable):
            entry.child = getattr(entry.value, "_store", entry.value)
        store.paths.take(entry.path)
        store.add(entry)
    return entry
