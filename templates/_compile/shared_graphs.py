"""In another trace, a compiled template's repeated calls share one graph, as those of an inner `tf.function` do.

The first call of each kind is traced in place, like that of any template. It shows whether a graph would do the same.
"""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import tensorflow as tf

from .._compat.tf import tf_graphs
from .._compat.tf.tf_runners import has_hidden_state
from .._engine.call import running
from .._state.store import HasStore
from . import nests, tracing


class TracedCall(NamedTuple):
    """A call with plain arguments in a trace."""

    kind: Hashable  # All that its graph depends on, but for what is frozen.
    arguments: nests.Arguments
    tensors: list[tf.Tensor]


def describe(inherited: Hashable, arguments: nests.Arguments) -> TracedCall | None:
    """None if no graph can stand for the call."""
    plugins = running.call.plugins if running.call else ()
    # The first call outside a parent tells the graph whose variables it has.
    parts: list[Any] = [inherited, running.call is None, *(plugin for plugin in plugins if plugin.is_inherited)]
    tensors: list[tf.Tensor] = []
    if not (tf_graphs.is_plain_trace() and nests.describe(arguments, parts, tensors, in_trace=True)):
        return None
    parts += [None if tensor.shape.rank is None else tuple(tensor.shape.as_list()) for tensor in tensors]
    return TracedCall(tuple(parts), arguments, tensors)


class _Shared(NamedTuple):
    """What the later calls of one kind go by."""

    results: list[tf.TensorSpec]  # Those of the first call.
    function: Any = None  # The concrete function, from the second call on.


class Repeats:
    """The kinds of calls that each graph has made of one template. None stands for one that is always traced anew."""

    def __init__(self) -> None:
        self._graphs: weakref.WeakKeyDictionary[tf.Graph, dict[Hashable, _Shared | None]] = weakref.WeakKeyDictionary()

    def _kinds(self) -> dict[Hashable, _Shared | None]:
        return self._graphs.setdefault(tf_graphs.default_graph(), {})

    def note_first(self, frozen: Hashable, call: TracedCall, result: Any) -> None:
        """Notes a call that was traced in place."""
        is_plain = nests.has_only_tensors(result)
        self._kinds().setdefault((frozen, call.kind), _Shared(_specs(result)) if is_plain else None)

    def may_share(self, frozen: Hashable, call: TracedCall) -> bool:
        return self._kinds().get((frozen, call.kind)) is not None

    def call(self, template: HasStore, frozen: Hashable, call: TracedCall) -> Any:
        """Adds a call of the shared graph, and returns its outputs. None if the call must be traced in place."""
        kinds = self._kinds()
        if (shared := kinds.get((frozen, call.kind))) and shared.function is None:
            shared = kinds[frozen, call.kind] = _traced(template, call, shared.results)
        return shared and tf_graphs.call_in_trace(shared.function, call.tensors)


def _specs(nest: Any) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in nests.leaves(nest) if leaf is not None]


def _traced(template: HasStore, call: TracedCall, results: list[tf.TensorSpec]) -> _Shared | None:
    try:
        function = tracing.concrete_function_of(tracing.body_of(template), call.arguments, _specs(call.tensors))
    except Exception:  # It needs the value of a constant, say. Any other error comes again in place.
        return None
    graph, outer = function.graph, tf_graphs.default_graph()
    collections = (key for key in graph.get_all_collection_keys() if isinstance(key, str))
    is_same = (
        _specs(function.structured_outputs[0]) == results
        # A tensor that it finds in the caller's graph may be another one in the next call.
        and all(type(captured) is tf_graphs.EagerTensor for captured in graph.external_captures)
        # All calls would draw the same seeded random numbers.
        and not has_hidden_state(graph)
        and all(len(graph.get_collection(key)) == len(outer.get_collection(key)) for key in collections)
    )
    return _Shared(results, function) if is_same else None
