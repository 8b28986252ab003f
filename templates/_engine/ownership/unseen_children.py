"""Children that run where their parent's call cannot see them: in a graph that is traced already, or in a thread."""

import weakref

import tensorflow as tf

from ..._compat.tf import tf_graphs, tf_variables
from ..._compat.tf.tf_tracing import is_thrown_away
from ..._frames.heap_walk import Reach
from ..._frames.stack import current_task
from ..._numbering import numbered
from ..._state.store import HasStore, InnerEntry, Store
from ..call import Call
from .children import list_in_parent

# For each graph: the templates that were called in it, other than through another template.
_called_in: weakref.WeakKeyDictionary[tf.Graph, list[weakref.ref[HasStore]]] = weakref.WeakKeyDictionary()


def note_traced(template: HasStore, call: Call) -> None:
    for graph in tf_graphs.enclosing_graphs()[:-1]:
        if call.parent and graph is call.parent.graph:
            break
        called = _called_in.setdefault(graph, [])
        if (reference := weakref.ref(template)) not in called:
            called.append(reference)


def is_in_a_live_graph(handle: tf.Tensor) -> bool:
    """Whether a traced call of a template uses a resource. Graphs that only found out shapes do not count."""
    graphs = [graph for graph in list(_called_in) if not is_thrown_away(graph)]
    # TensorFlow 2.10 empties the graph of a function that has been freed.
    return any(captured is handle for graph in graphs for captured in getattr(graph, "external_captures", ()))


def list_from_graphs(parent: Call, graphs: list[tf.Graph]) -> None:
    """For graphs that the parent has just run, or put in its trace."""
    for reference in [reference for graph in graphs for reference in _called_in.get(graph, ())]:
        if (child := reference()) is not None:
            _list_unseen(child, parent)
            if parent.graph:
                note_traced(child, parent)


def _list_unseen(template: HasStore, parent: Call) -> None:
    if id(template._store) in parent.store.children or not template._store.has_scope:
        return
    entries = [entry for _, entry in template._store.variables()]
    before = [tf_variables.restored_at(entry.value) for entry in entries]
    list_in_parent(template, parent, parent.scope, unseen_as="")
    if not parent.graph and before != [tf_variables.restored_at(entry.value) for entry in entries]:
        parent.refuse_at_end(
            f"its call used the template {template._store.name!r}, through a tf.function, before it could give that "
            "its saved values. It has them now. Call it again, or build(...) it before its first call."
        )


class _Strangers(set[Store]):
    """For one first call: the templates that other threads have called meanwhile, and that it does not refer to."""


def list_from_thread(template: HasStore, first_calls: list[Call]) -> None:
    """Lists a template in the first call that has handed it to this thread, as through a thread pool.

    A thread does not know who gave it its task. But that call refers to the template, and is older than the task.
    """
    child, task = template._store, current_task() if first_calls else None
    for parent in reversed(first_calls) if task else ():
        if id(child) in parent.store.children or child in parent.part(_Strangers):
            continue
        if parent.store.has_scope and parent.is_older_than(task):
            # Numbered in order of creation, since threads arrive in any order.
            made = [entry.value for entry in list(parent.store.by_place.values()) if isinstance(entry, InnerEntry)]
            reached = [item._store for item in Reach([*parent.roots, parent.store]).instances_of(HasStore)]
            peers = sorted({store for store in (*reached, *made) if store.name == child.name}, key=lambda s: s.number)
            if child in peers:
                return list_in_parent(template, parent, None, numbered(child.name, peers.index(child)))
            parent.part(_Strangers).add(child)
