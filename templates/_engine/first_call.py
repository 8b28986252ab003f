"""A first call either builds its template, or leaves it as it was (rule 10). Several may run at once."""

import functools
from types import GeneratorType, ModuleType
from typing import Any

from .._compat.keras import keras_layers
from .._compat.libraries import is_placeholder_class
from .._compat.tf import tf_ops
from .._frames.names import is_op
from .._state.entries import Entry
from .._state.store import ChildEntry, InnerEntry
from .call import BEFORE_FIRST_CALLS, Call
from .first_values.op_watch import Watch, look_for_hidden_children
from .tf1 import global_step
from .tf1.scopes import open_scope
from .tf1.warm_start import WarmStart
from .thread_locks import claim_if_optimizers

LAZY = frozenset({GeneratorType, map})  # Results that run code after the call has returned.
running_first_calls: dict[Call, None] = {}


def begin(call: Call) -> None:
    for prepare in BEFORE_FIRST_CALLS:
        prepare()
    store = call.store
    claim_if_optimizers(call, store, call.roots)
    with store.lock:
        if not store.built:
            call.is_first = True
            store.first_calls.add(call)
            running_first_calls[call] = None
            if not store.has_scope:
                open_scope(store)


def prepare(call: Call) -> None:
    call.part(Watch).start(call)
    call.part(WarmStart)
    global_step.watch(call)
    with call.store.lock:
        call.store.waiting.begin_first_call(call.store.left_over)


def succeed(call: Call) -> None:
    store = call.store
    with store.lock:
        # In a recursion, only the outermost call can tell.
        if not store.built and all(ancestor.store is not store for ancestor in call.ancestors()):
            store.catch_up()
            look_for_hidden_children(call)
            store.commit(call.has_kept)
        end(call)


def end(call: Call) -> None:
    store = call.store
    with store.lock:
        if not store.built and store.first_calls <= {call}:
            store.roll_back(call.has_kept, functools.partial(_is_lasting, call))
        # A template made inside another is undone with it, so it is final only when that one is.
        elif store.built and not (store.is_inner and call.parent and call.parent.store.first_calls):
            store.make_final(list(store.members.values()))
        store.first_calls.discard(call)
        running_first_calls.pop(call, None)


def _is_lasting(call: Call, entry: Entry) -> bool:
    """An outside object has built for good, and an outside `tf.function` has been traced for good."""
    child = entry.value if isinstance(entry, InnerEntry) else entry.store() if isinstance(entry, ChildEntry) else None
    entries = [entry, *(inner for _, inner in child.variables())] if child and child.is_inner else [entry]
    functions = [function for each in entries for function in each.traced_in or ()]
    return entry.keeper is not None or any(call.is_outside(f) and tf_ops.has_traces(f) for f in functions)


def check_result(call: Call, result: Any) -> None:
    """Refuses a result that would make its variables later, when no call records them."""
    leaves = [result]
    for leaf in leaves:
        if type(leaf) in (list, tuple, dict):
            leaves += leaf.values() if type(leaf) is dict else leaf
        elif type(leaf) in LAZY and _may_make_variables(leaf) and not call.is_outside(leaf):
            raise _made_later(call, leaf, "Return a list of its items.")
        elif is_placeholder_class(type(leaf)) and not call.parent:
            raise call.refuse(
                "it returns one of Keras's placeholders, from which a model would miss some of its variables and "
                "train others twice. Pass the keras.Input to the template as an argument."
            )
        elif not call.parent and keras_layers.is_unbuilt(leaf) and not call.is_outside(leaf):
            raise _made_later(call, leaf, "Call it before you return it, or make it with once(lambda: ...).")


def _made_later(call: Call, result: Any, fix: str) -> Exception:
    return call.refuse(
        f"it returns a {type(result).__name__}, which would make its variables after the call has returned, and so "
        f"afresh each time. {fix}"
    )


def _may_make_variables(lazy: Any) -> bool:
    """False for a generator that calls nothing but TensorFlow's ops and layers that have been built."""
    if not (frame := getattr(lazy, "gi_frame", None)):
        return type(lazy) is not GeneratorType
    names = frame.f_code.co_names
    values = [*frame.f_locals.values(), *(frame.f_globals.get(name) for name in names)]
    for module in values:
        is_searched = (
            issubclass(type(module), ModuleType) and vars(module).get("converted_call") is None
        )  # AutoGraph's.
        found = (getattr(module, name, None) for name in names) if is_searched else ()
        values += [value for value in found if all(value is not other for other in values)]
    return any(callable(value) and not (getattr(value, "built", False) or is_op(value)) for value in values)
