"""A store as plain data for `pickle` and `copy.deepcopy`, and back. docs/saving.md has the formats."""

import collections
from types import FrameType
from typing import Any

import tensorflow as tf

from .._compat import keras_layers
from .._engine.call import Call, Plugin
from .._engine.once import named_key
from .._engine.scopes import open_scope
from .._engine.temporaries import Suspect
from .._engine.writes import watch_writes
from .._errors import TemplateError, refusal
from .._stack.reach import Reach, owned_by
from .._state.entries import Entry, Key, ObjectEntry, Place, VariableEntry
from .._state.store import ChildEntry, HasStore, InnerEntry, Store

_SCOPE_SETTINGS = ("initializer", "regularizer", "partitioner", "dtype", "custom_getter")
_FROM_OUTSIDE = "from outside"
_UNPLACED = (None,)  # The turns of an entry from format 1, until a request has claimed it.


def state_of(store: Store, owned: Reach, reachable: Reach) -> dict[str, Any]:
    """`owned` is what is copied along with the function, and `reachable` all that the function refers to."""
    if store.graph:
        raise refusal(
            store.name, "the values of a v1 graph are in its session. Save them with tf.compat.v1.train.Saver."
        )
    if not store.built:
        store.waiting.refuse_to_lose(store.name, "copy")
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
    for keeper in copied.values():
        if keras_layers.kind_of(type(keeper)) in ("layer", "optimizer"):
            for index, variable in enumerate(keras_layers.variables_of(keeper)):
                in_keras.setdefault(id(variable), (keeper, index))
    keyed = [(key, entry) for key, entry in by_place.items() if entry in numbers]
    return {
        "name": store.name,
        "built": store.built,
        "allow_new": store.allow_new,
        "custom_getter": store.custom_getter,
        "scope": {"name": store.scope.name, **store.scope.settings(*_SCOPE_SETTINGS)} if store.has_scope else None,
        "inner": [state_of(child, owned, reachable) for child in inner],
        "entries": [_entry_state(entry, store, in_keras, inner) for entry in entries],
        "by_name": {name: numbers[entry] for name, entry in by_name.items() if entry in numbers},
        "by_place": {
            _flat_key(key): numbers[entry]
            for key, entry in keyed
            if isinstance(entry, ObjectEntry) or not entry.is_kept
        },
        # A Sonnet module forgets in a new process that it has built, and asks again.
        "by_owner": [
            (_flat(key.place), [copied[keeper] for keeper in key.keepers], key.passes, numbers[entry])
            for key, entry in keyed
            if _may_ask_again(key, entry, copied)
        ],
        "numbered": sorted(store.paths.numbered),
        "skippable": {_flat(place): passes for place, passes in store.skippable.items()},
        "scope_numbers": {_flat_key(key): number for key, number in store.scope_numbers.items()},
    }


def _store_of(entry: Entry) -> Any:
    return entry.store() if isinstance(entry, ChildEntry) else entry.value if isinstance(entry, InnerEntry) else None


def _template_of(entry: Entry) -> Any:
    return entry.template() if isinstance(entry, ChildEntry) else None


def _flat(place: Place) -> tuple[Any, ...]:
    return tuple(place)


def _flat_key(key: Key) -> tuple[Any, ...]:
    return ("once", key.place.folder, key.place.name) if key.passes == "once" else (_flat(key.place), key.passes)


def _key_from(flat: tuple[Any, ...]) -> Key:
    return named_key(*flat[1:]) if flat[0] == "once" else Key(_place_from(flat[0]), flat[1])


def _place_from(flat: tuple[Any, ...]) -> Place:
    if isinstance(flat[0], tuple):
        return Place(*flat)
    # Format 1 has the sites, the folder, the name and the labels in one row.
    end = 0
    while flat[end] and not flat[end].endswith("/") and ": " in flat[end + 1]:
        end += 2
    from_outside = len(flat) > end + 2 and flat[-1] == _FROM_OUTSIDE
    return Place(flat[:end], flat[end], flat[end + 1], flat[end + 2 : len(flat) - from_outside], from_outside)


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
        "is_guarded": bool(variable.writes and variable.writes.has_owner),
        "suspect": variable.suspect and variable.suspect.as_data(),
        "is_unseen": isinstance(entry, ChildEntry) and entry.is_unseen,
        "regularizer": _Lambda(regularizer) if "<" in getattr(regularizer, "__qualname__", "") else regularizer,
        **{"path": entry.path, "is_object": is_object, "is_kept": entry.is_kept},
        **{"is_local": variable.is_local, "part_of": variable.part_of},
    }


class _Lambda:
    """A regularizer that `deepcopy` keeps. A pickle loses it, and the next call brings it back."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __deepcopy__(self, memo: Any) -> Any:
        return self._function

    def __reduce__(self) -> tuple[Any, ...]:
        return type(...), ()


def lost_regularizer(variable: tf.Variable) -> None:
    raise TemplateError(
        f"The regularizer of {variable.name!r} was a lambda, which pickle drops. Call the template once first."
    )


class _Copied(Plugin):
    """Refuses to make anew what the pickle has, which happens if the call that made it has been rewritten."""

    def __init__(self, paths: set[str], without_turns: dict[Key, Entry]) -> None:
        self._paths = paths
        # Format 1 has only counts. Its entries go to the turns in the order in which those first come.
        self._unplaced: dict[Any, list[tuple[Key, Entry]]] = collections.defaultdict(list)
        for key, entry in sorted(without_turns.items(), key=lambda item: int(str(item[0].passes))):
            self._unplaced[key.place, key.keepers].append((key, entry))

    def unrecorded(self, call: Call, key: Key, path: str, frame: FrameType) -> Entry | None:
        if row := self._unplaced.get((key.place._replace(turns=_UNPLACED), key.keepers)):
            old_key, entry = row.pop(0)
            call.store.forget(old_key)
            return entry
        if path in self._paths and not key.keepers:
            raise call.refuse(
                f"the pickle has {path!r}, but the code that made it has changed: the call at {call.where(frame)} "
                "is another. Make a template of the new code, and give it the values with "
                "new.load(old.named_variables)."
            )
        return None


def fill(store: Store, state: dict[str, Any], has_turns: bool) -> None:
    store.set_options(state["allow_new"], state["custom_getter"])
    if scope := dict(state["scope"] or {}):
        open_scope(store, scope.pop("name"))
        store.scope.change_settings(scope)
    inner = [Store(child["name"]) for child in state["inner"]]
    for child, child_state in zip(inner, state["inner"], strict=True):
        child.mark_inner()
        fill(child, child_state, has_turns)
    entries = [_entry_from(saved, store, inner) for saved in state["entries"]]
    for name, number in state["by_name"].items():
        variable = store.record(name, entries[number]).value
        store.published.add_name(variable, store.names.variables, name, variable)
    keyed = {_key_from(key): entries[number] for key, number in state["by_place"].items()}
    for place, keepers, passes, number in state["by_owner"]:
        keyed[Key(_place_from(place), passes, tuple(map(id, keepers)))] = entries[number]
        entries[number].set_kept(True, pinned=tuple(keepers))
    unplaced = {}
    for key, entry in keyed.items():
        if key.passes != "once" and (not has_turns or key.place.turns == _UNPLACED):
            key = key._replace(place=key.place._replace(turns=_UNPLACED))
            unplaced[key] = entry
        store.record(key, entry)
    for place, passes in state["skippable"].items() if has_turns else ():
        store.note_skippable(_place_from(place), passes)
    store.remember_scope_numbers({_key_from(key): number for key, number in state.get("scope_numbers", {}).items()})
    store.paths.note_numbered(*state["numbered"])
    by_place = {entry for entry in entries if isinstance(entry, VariableEntry)} - set(store.by_name.values())
    store.attach(_Copied({entry.path for entry in by_place}, unplaced))
    if state["built"]:
        store.commit()


def _entry_from(saved: dict[str, Any], store: Store, inner: list[Store]) -> Entry:
    value, weight, keeper, path = saved["value"], None, saved["keeper"], saved["path"]
    common = {"where": "a line before the template was copied", "path": path, "is_kept": saved["is_kept"]}
    if saved["in_keras"]:
        layer, index = saved["in_keras"]
        value = keras_layers.variables_of(layer)[index]
        weight = keras_layers.weight_in(layer, value)
    entry: Entry
    if saved["is_object"]:
        entry = ObjectEntry(value=value, **common)
        store.paths.give_folder(value, path + "/")
    elif saved["inner"] is not None and not saved["is_member"]:
        entry = InnerEntry(value=inner[saved["inner"]], **common)
    elif saved["inner"] is not None or isinstance(value, HasStore):
        child = value._store if value else inner[saved["inner"]]
        return store.add_child(child, value, store.paths.take(path), common["where"], saved.get("is_unseen", False))
    else:
        regularizer = lost_regularizer if saved["regularizer"] is ... else saved["regularizer"]
        own = {"is_local": saved["is_local"], "part_of": saved["part_of"], "regularizer": regularizer}
        entry = VariableEntry(value=value, weight=weight, **own, **common)
        if saved.get("suspect"):
            entry.set_suspect(Suspect.from_data(saved["suspect"]))
        if saved["is_guarded"] or entry.suspect:
            watch_writes(entry, saved["is_guarded"])
    if keeper is not None:
        entry.set_kept(True, keeper, pinned=(keeper,))
        if not saved["in_keras"]:
            store.paths.give_folder(keeper, path.rpartition("/")[0] + "/")
    if saved["is_member"]:
        store.paths.take(path)
        store.add(entry)
    return entry
