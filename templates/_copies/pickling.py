"""Writes a store as plain data, for `pickle` and `copy.deepcopy`. docs/contributing/formats.md has the format."""

from typing import Any

import tensorflow as tf

from .._compat.keras import keras_layers
from .._compat.libraries import is_library
from .._compat.tf import tf_copies
from .._compat.tf1 import v1_scopes
from .._engine.first_values.temporaries import Suspect
from .._engine.first_values.writes import Writes
from .._engine.ownership import caches
from .._engine.place.constructions import WeightKeys
from .._errors import refusal
from .._frames.heap_walk import Reach, owned_by
from .._frames.owners import kind_of
from .._saving.uncalled_heads import refuse_to_lose
from .._state.entries import Entry, Key, ObjectEntry, Place, VariableEntry
from .._state.store import ChildEntry, InnerEntry, Store
from .moved_keys import SavedLines, lines_of

_SCOPE_SETTINGS = ("initializer", "regularizer", "partitioner", "dtype", "custom_getter")


def state_of(store: Store, owned: Reach, reachable: Reach) -> dict[str, Any]:
    """`owned` is what is copied along with the function, and `reachable` all that the function refers to."""
    if store.graph:
        raise refusal(
            store.name, "the values of a v1 graph are in its session. Save them with tf.compat.v1.train.Saver."
        )
    refuse_to_lose(store, "copy")
    store.catch_up()
    for entry, cached in caches.cached_in(store):
        if cached not in owned and cached in reachable:
            raise caches.sharing_refusal(store, entry, "copy")
    by_name, by_place = store.by_name.copy(), store.by_place.copy()
    made = (entry for entry in by_place.values() if isinstance(entry, InnerEntry) and not entry.is_kept)
    inner = {entry.value: number for number, entry in enumerate(made)}
    entries = [
        entry
        for entry in dict.fromkeys([*store.members.values(), *by_name.values(), *by_place.values()])
        if _is_copied(store, entry, owned, reachable)
        and (_store_of(entry) is None or _store_of(entry) in inner or _template_of(entry))
    ]
    numbers = {entry: number for number, entry in enumerate(entries)}
    # Keras copies a layer by saving it, so the copy's variables must be looked up in it again.
    in_keras: dict[int, Any] = {}
    copied = {id(item): item for item in [*owned.everything(), *owned_by(store).everything()]}
    for item in [*copied.values(), *(entry.value for entry in entries if isinstance(entry, VariableEntry))]:
        if issubclass(type(item), tf.Variable):
            tf_copies.make_copyable(item)
    for keeper in copied.values():
        if kind_of(keeper) == "optimizer":
            _refuse_if_started(store, keeper)
        if keras_layers.kind_of(type(keeper)) in ("layer", "optimizer"):
            for index, variable in enumerate(keras_layers.variables_of(keeper)):
                in_keras.setdefault(id(variable), (keeper, index))
    keyed = [(key, entry) for key, entry in by_place.items() if entry in numbers]
    return {
        "name": store.name,
        "built": store.built,
        "allow_new": store.allow_new,
        "is_frozen": store.is_frozen,
        "retired": list(store.retired),
        "custom_getter": store.custom_getter,
        "scope": _scope_data(store) if store.has_scope else None,
        "inner": [state_of(child, owned, reachable) for child in inner],
        "entries": [_entry_state(entry, store, in_keras, inner) for entry in entries],
        "by_name": {name: numbers[entry] for name, entry in by_name.items() if entry in numbers},
        "by_place": [
            {**_key_data(key), "keepers": [], "entry": numbers[entry], "constructed": _construction_data(store, key)}
            for key, entry in keyed
            if isinstance(entry, ObjectEntry) or not entry.is_kept
        ]
        # A Sonnet module forgets in a new process that it has built, and asks again.
        + [
            {**_key_data(key), "keepers": [copied[keeper] for keeper in key.keepers], "entry": numbers[entry]}
            for key, entry in keyed
            if _may_ask_again(key, entry, copied)
        ],
        "lines": {**store.part(SavedLines), **lines_of(key for key, _ in keyed)},
        "numbered": sorted(store.paths.numbered),
        "skippable": [{"place": _place_data(place), "count": count} for place, count in store.skippable.items()],
        "scope_numbers": [{**_key_data(key), "number": number} for key, number in store.scope_numbers.items()],
    }


def _scope_data(store: Store) -> dict[str, Any]:
    data = {"name": store.scope.name, **store.scope.settings(*_SCOPE_SETTINGS)}
    return data | {"custom_getter": store.custom_getter} if v1_scopes.is_a_strategys(data["custom_getter"]) else data


def _refuse_if_started(store: Store, optimizer: Any) -> None:
    """An optimizer knows its slots by the identity of each variable, so its copy would start them afresh."""
    held = owned_by(optimizer)
    if any(entry.is_kept and not entry.value.trainable and entry.value in held for _, entry in store.variables()):
        raise refusal(
            store.name,
            f"a copy of its {type(optimizer).__name__} would lose its state. Write twin = template.clone(share=False) "
            "and twin.load(template), or save it with tf.train.Checkpoint.",
        )


def _store_of(entry: Entry) -> Any:
    return entry.store() if isinstance(entry, ChildEntry) else entry.value if isinstance(entry, InnerEntry) else None


def _template_of(entry: Entry) -> Any:
    return entry.template() if isinstance(entry, ChildEntry) else None


def _place_data(place: Place) -> dict[str, Any]:
    return {
        "calls": list(zip(place.sites[::2], place.sites[1::2], strict=True)),
        "folder": place.folder,
        "name": place.name,
        "layers": place.labels,
        "from_outside": place.from_outside,
        "turns": place.turns,
    }


def _key_data(key: Key) -> dict[str, Any]:
    return {"place": _place_data(key.place), "count": key.passes}


def _construction_data(store: Store, key: Key) -> dict[str, Any] | None:
    """Where a weight's layer was constructed, unless that depends on another package's text."""
    made_at = store.part(WeightKeys).construction_of(key)
    return _key_data(made_at) if made_at and not any(map(is_library, made_at.place.sites[::2])) else None


def _may_ask_again(key: Key, entry: Entry, copied: dict[int, Any]) -> bool:
    if not (entry.is_kept and isinstance(entry, VariableEntry) and isinstance(key.passes, int)):
        return False
    return all(keeper in copied and not keras_layers.kind_of(type(copied[keeper])) for keeper in key.keepers)


def _is_copied(store: Store, entry: Entry, owned: Reach, reachable: Reach) -> bool:
    if isinstance(entry, ObjectEntry) and isinstance(
        entry.value, (tf.lookup.StaticHashTable, tf.lookup.StaticVocabularyTable)
    ):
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


def _entry_state(entry: Any, store: Store, in_keras: dict[int, Any], inner: dict[Store, int]) -> dict[str, Any]:
    is_child, is_object = _store_of(entry) is not None, isinstance(entry, ObjectEntry)
    variable = entry if isinstance(entry, VariableEntry) else VariableEntry(where="")
    regularizer = None if variable.is_kept and variable.weight else variable.regularizer
    in_layer = in_keras.get(id(entry.value)) if entry.is_kept and not is_child else None
    number = inner.get(_store_of(entry))
    return {
        "value": None if number is not None or in_layer else _template_of(entry) if is_child else entry.value,
        "inner": number,
        "in_keras": in_layer,
        "keeper": entry.keeper and (in_layer[0] if in_layer else entry.keeper()),
        "is_member": store.members.get(entry.path) is entry,
        "is_guarded": bool((writes := entry.check_of(Writes)) and writes.has_owner),
        "suspect": (suspect := entry.check_of(Suspect)) and suspect.as_data(),
        "is_unseen": isinstance(entry, ChildEntry) and entry.is_unseen,
        "regularizer": _Lambda(regularizer) if "<" in getattr(regularizer, "__qualname__", "") else regularizer,
        "path": entry.path,
        "is_object": is_object,
        "is_kept": entry.is_kept,
        "is_local": variable.is_local,
        "part_of": variable.part_of,
        "block_rank": variable.block_rank,
        "came_with": variable.came_with,
    }


class _Lambda:
    """A regularizer that `deepcopy` keeps. A pickle loses it, and the next call brings it back."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __deepcopy__(self, memo: Any) -> Any:
        return self._function

    def __reduce__(self) -> tuple[Any, ...]:
        return type(...), ()
