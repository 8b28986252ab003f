"""A first call either builds its template, or leaves it as it was (rule 10). Several may run at once."""

from .._stack.reach import Reach
from .call import BEFORE_FIRST_CALLS, Call
from .claims import claim_if_optimizers
from .scopes import open_scope


def begin(call: Call) -> None:
    for prepare in BEFORE_FIRST_CALLS:
        prepare()
    store = call.store
    claim_if_optimizers(call, store, call.roots)
    with store.lock:
        if not store.built:
            call.mark_first()
            store.begin_first_call(call)
            if not store.has_scope:
                open_scope(store)


def serve_waiting(call: Call) -> None:
    with call.store.lock:
        call.store.waiting.begin_first_call(call.store.left_over)


def succeed(call: Call) -> None:
    store = call.store
    with store.lock:
        # In a recursion, only the outermost call can tell.
        if not store.built and all(ancestor.store is not store for ancestor in call.ancestors()):
            store.commit(Reach(call.roots).__contains__)
        end(call)


def end(call: Call) -> None:
    store = call.store
    with store.lock:
        if not store.built and store.first_calls <= {call}:
            store.roll_back(Reach(call.roots).__contains__)
        # A template made inside another is undone with it, so it is final only when that one is.
        elif store.built and not (store.is_inner and call.parent and call.parent.store.first_calls):
            store.make_final(list(store.members.values()))
        store.end_first_call(call)
