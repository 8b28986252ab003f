"""A first call either builds its template, or leaves it as it was (rule 10). Several may run at once."""

from __future__ import annotations

from ._call import Call
from ._owners import is_template, kind_of
from ._reach import Reach
from ._scopes import open_scope


def begin(call: Call) -> None:
    store = call.store
    with store.lock:
        call.is_first = not store.built
        if call.is_first:
            store.first_calls.add(call)
            if not store.has_scope:
                open_scope(store)
            for waiting in store.waiting():
                waiting.begin(store)
    call.note_outside_objects()
    if any(kind_of(item) and not is_template(item) for item in call.outside_objects()):
        call.wait_for_layers_to_build()


def succeed(call: Call) -> None:
    store = call.store
    with store.lock:
        # In a recursion, only the outermost call can tell.
        if not store.built and all(ancestor.store is not store for ancestor in call.ancestors()):
            _list_left_over(call)
            store.commit()
        end(call)


def end(call: Call) -> None:
    store = call.store
    with store.lock:
        if not store.built and store.first_calls <= {call}:
            held = Reach(call.roots)
            own = (entry for entry in store.members.values() if entry.is_variable and not entry.is_kept)
            store.left_over += [entry for entry in own if entry.value in held]
            store.roll_back()
        # A template made inside another is undone with it, so it leaves binding to that one.
        elif store.built and not (store.is_inner and call.parent and call.parent.store.first_calls):
            store.bind_restored()
        store.first_calls.discard(call)


def _list_left_over(call: Call) -> None:
    """Lists what a failed call stored on `self` or in a closure, if it is still there."""
    store, held = call.store, Reach(call.roots)
    for entry in store.left_over:
        if entry.value in held:
            entry.path = store.take_path(entry.path)
            store.add(entry)
    store.left_over = []
