"""Enters what a request has made in the store, and settles who keeps it (rules 5, 6, 9)."""

import weakref
from collections.abc import Iterable
from typing import Any

from ... import _older_files
from ..._compat.keras import keras_layers
from ..._compat.roles import Role
from ..._frames.stack import Mark
from ..._state.entries import Entry, Key, VariableEntry
from ..._state.store import Store
from ..call import Phase
from ..checks import check_new, loop_refusal
from ..place.requests import Request
from ..place.turns import find_by_name, is_in_tensor_loop
from .naming import base_path, path_for


def find_again(request: Request) -> Any:
    """The entry that a plugin or a name gives for a request that the store does not know, if one has."""
    call = request.call
    for plugin in call.plugins:
        if entry := plugin.unrecorded(call, request.key, base_path(request, False), request.frame):
            return call.store.record(request.key, entry)
    is_possible = request.key.place.turns and not call.is_first
    entry = find_by_name(call, request.key, call.store.by_place) if is_possible else None
    entry = entry or (None if call.is_first else request.find_from_another_line())
    return entry and call.store.record(request.key, entry)


def new_entry(request: Request, trainable: bool) -> VariableEntry:
    """An entry that still lacks its variable. It has a path if it is to be listed."""
    call, where = request.call, request.call.where(request.frame)
    is_kept = any(call.is_from_once(owner) for owner in request.outside)
    if not request.outside:
        check_may_be_new(request, trainable)
    is_listed = call.is_first or is_kept or not request.outside
    is_listed = is_listed or call.store.paths.next_free(base_path(request, False)) in call.store.waiting
    path = path_for(request) if is_listed else ""
    folders = tuple(call.folder_of(label.owner) or "" for label in request.labels)
    entry = VariableEntry(where=where, path=path, folders=folders, is_kept=is_kept)
    if path and "/" in (request.name or ""):
        entry.former_path = (folders[-1] if folders else request.folder) + str(request.name)
    call.is_making(entry)
    _older_files.use_saved_path(call.store, entry)
    return entry


def record(request: Request, entry: Entry, trainable: bool) -> None:
    if entry.path:
        request.call.store.add(entry)
    request.call.store.record(request.key, entry)
    if request.outside:
        request.call.at_end(Phase.SETTLE, _settle, request, entry, trainable)


def note_functions(entries: Iterable[Entry], marks: list[Mark]) -> None:
    """Notes that the inner `tf.function`s among the marks now have these variables in their graphs."""
    functions = [mark.frame.f_locals["self"] for mark in marks if mark.role is Role.FUNCTION]
    for entry in entries if functions else ():
        for function in functions:
            entry.note_traced_in(function)


def hand_to_layer(request: Request, entry: VariableEntry) -> None:
    """Notes that a new layer gets an old variable. If it makes a new one too, that goes beside this one."""
    for label, folder in zip(request.labels, entry.folders, strict=False):
        request.call.note_folder(label.owner, folder)


def check_may_be_new(request: Request, trainable: bool) -> None:
    """For something that is about to become the template's own."""
    call, where = request.call, request.call.where(request.frame)
    if blind := next((step.site for step in request.stack.steps if step.site.is_blind), None):
        raise call.refuse(
            f"Python has no source positions for {blind.location}, so {request.what} cannot be told from others. "
            "Run Python without -X no_debug_ranges or PYTHONNODEBUGRANGES, and delete the .pyc files made with it; "
            "or make the variable with get_variable(name, ...), or the layer with once(factory, name)."
        )
    if not request.is_one_for_all_turns and is_in_tensor_loop(request.stack):
        raise loop_refusal(call, request.what, request.frame)
    # A layer's statistics belong with its weights. Its random state may start afresh.
    is_statistic = request.weight and request.labels and keras_layers.is_layer(request.labels[-1].owner)
    if trainable or (is_statistic and not call.is_first and request.clashing_path()):
        _check_not_reused(request, where)
        check_new(call, request.what, where, request.is_named, request.clashing_path())


def _check_not_reused(request: Request, where: str) -> None:
    call, paths = request.call, request.call.store.paths
    reuse = getattr(call.scope, "given_reuse", None)
    if reuse and not call.store.scope.given_reuse:
        first = request.labels[0] if request.labels else None
        base = request.folder + (first.text if first else request.name or "Variable")
        is_again = base in paths and not (first and call.folder_of(first.owner))
        if request.clashing_path() or (reuse is True and is_again):
            raise call.refuse(
                f"{request.what} at {where} is made again under reuse, which shares only what get_variable makes. "
                f"To share it, write once(lambda: ..., {base.rpartition('/')[2]!r}) in its place."
            )


def _settle(request: Request, entry: Any, trainable: bool) -> None:
    """Leaves the entry to the outside object that holds it; if none does, it is the template's."""
    call, store = request.call, request.call.store
    is_variable = isinstance(entry, VariableEntry)
    for owner in reversed(request.outside):
        if call.holds(owner, entry.value):
            return _leave_to(owner, request, entry)
    with store.lock:
        store.forget(request.key)
        entry.set_kept(False)
        request.check_context()
        if is_in_tensor_loop(request.stack):
            raise loop_refusal(call, request.what, request.frame)
        if trainable:
            check_new(
                call, request.what, entry.where, request.is_named, None if entry.path else request.clashing_path()
            )
        if store.record(request.shared_key, entry) is not entry:
            store.discard(lambda other: other is entry)
            raise call.refuse(f"two threads made {request.what} at {entry.where} at once. Call it in one thread first.")
        if is_variable and not entry.path:
            entry.path = path_for(request)
            store.add(entry)


def _leave_to(keeper: object, request: Request, entry: Entry) -> None:
    call = request.call
    if call.is_made_by_a_parent(keeper):
        raise call.refuse(
            f"{request.what} at {entry.where} is kept by a {type(keeper).__name__} that the calling template makes "
            "anew on each call, so it would start afresh each time. Make that object with once(...)."
        )
    # The key has the ids of these objects, which others may get after them.
    pinned = tuple(owner for owner in request.outside if not hasattr(type(owner), "__weakref__"))
    entry.set_kept(True, None if call.is_from_once(keeper) else keeper, pinned)
    for owner in request.outside:
        if hasattr(type(owner), "__weakref__"):
            weakref.finalize(owner, _forget, weakref.ref(call.store), request.key)


def _forget(reference: weakref.ref[Store], key: Key) -> None:
    if store := reference():
        store.forget(key)
