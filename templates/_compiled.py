"""`compile=True`: decides whether a call runs a graph or the function. `_compile` has the graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import tensorflow as tf

from ._compat.keras import keras_calls
from ._compat.keras.keras_state import watch_layers
from ._compat.tf import tf_graphs
from ._compat.tf.tf_recomputation import may_be_running as may_be_recomputed
from ._compat.tf.tf_tracing import trace_once, unconverted
from ._compile import nests, shared_graphs, signatures, tracing
from ._compile.graphs import Graphs
from ._compile.nests import Arguments
from ._engine.call import running
from ._engine.run import WATCHER, run
from ._keras.freezing import graph_key
from ._keras.keras_inputs import call_as_layer, has_keras_input
from ._keras.losses import KeepsLosses
from ._state.store import Store
from ._template import Template
from ._values import binding, recomputation

P = ParamSpec("P")
R = TypeVar("R")
_MOST_VARIANTS = 16  # Sets of patterns or of paths. Further ones run the function.


class Compiled(Template[P, R], hidden=["_graphs", "_repeats", "_specs"]):
    """A template with `compile=True`: eager calls run a cached graph."""

    _COPIED = ("_specs",)
    _specs: tuple[Any, ...] = ()  # Its input signature.
    _uses_xla = False
    _graphs: dict[Hashable, Graphs]
    _repeats: shared_graphs.Repeats

    def _attach(self, func: Callable[P, R], store: Store) -> None:
        super()._attach(func, store)
        self.__dict__.update(_graphs={}, _repeats=shared_graphs.Repeats())

    def _graphs_for(self, variant: Hashable, body_of: Callable[[Any], tracing.Body]) -> Graphs:
        """The graphs of the template itself, or those of a function that is made from it, as by `with_outputs`."""
        if variant not in self._graphs:
            self._graphs.setdefault(variant, Graphs(self._store, body_of(self), self._specs, self._uses_xla))
        return self._graphs[variant]

    def _can_run_graphs(self) -> bool:
        is_nested = running.call or watch_layers(WATCHER) is not None or binding.current() or may_be_recomputed()
        return not is_nested and tf_graphs.plain_eager_device() is not None

    def _run_variant(self, variant: Hashable, body_of: Callable[..., tracing.Body], args: Any, kwargs: Any) -> Any:
        """Runs a graph of `body_of(variant, self)`. None if the function must run instead."""
        if (graphs := self._graphs.get(variant)) is None:
            if len(self._graphs) > _MOST_VARIANTS:
                return None
            if not self._store.built:
                self.build(*args, **kwargs)
            graphs = self._graphs_for(variant, functools.partial(body_of, variant))
        outputs = graphs.call((graph_key(self._store), ()), tf_graphs.plain_eager_device(), args, kwargs)
        return outputs and tracing.result_of(self._store, outputs)

    def build(self, /, *args: Any, **kwargs: Any) -> None:
        """As for any template. Without arguments it builds for its input signature."""
        arguments = self._fitted(args if args or kwargs else self._specs, kwargs)
        trace_once(lambda args, kwargs: run(self, self._func, args, kwargs, KeepsLosses()), *arguments)

    def summary(self, /, *args: Any, **kwargs: Any) -> str:
        """As for any template. The arguments are converted as in a call."""
        args, kwargs = self._fitted(args, kwargs) if args or kwargs else ((), {})
        return super().summary(*args, **kwargs)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if has_keras_input(args) or (kwargs and has_keras_input(kwargs.values())):
            return call_as_layer(self, args, kwargs)
        if may_be_recomputed():
            recomputation.note_template(self._store)
        return self._run_compiled(*(self._fitted(args, kwargs) if self._specs else (args, kwargs)))

    def _run_compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        store, parent, device = self._store, running.call, tf_graphs.plain_eager_device()
        is_in_layer = watch_layers(WATCHER) is not None
        inherited = keras_calls.passed_down() if is_in_layer else ()
        # Other values or another template may take the place of what its graphs have.
        is_replaced = parent and any(each.needs_python or each.stand_in_for(store) for each in parent.plugins)
        if is_replaced or binding.current() or (inherited and not nests.PLAIN.issuperset(map(type, inherited))):
            return run(self, self._func, *self._without_graphs(args, kwargs))
        if device is not None:
            if not store.built:
                self.build(*args, **kwargs)
        elif tf.config.functions_run_eagerly():
            return run(self, self._func, args, kwargs)
        elif not (self._uses_xla or tf_graphs.executing_eagerly()):
            return self._trace(inherited, *self._without_graphs(args, kwargs), is_nested=bool(parent or is_in_layer))
        if parent or is_in_layer:
            return self._announced(lambda: self._execute(inherited, device, args, kwargs), args, kwargs)
        return self._execute(inherited, device, args, kwargs)

    def _announced(self, work: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The template or layer that calls must hear of it, and may freeze it, before a graph is chosen."""
        return run(self, unconverted(lambda *_, **__: work()), args, kwargs)

    def _execute(self, inherited: Hashable, device: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graphs = self._graphs.get(None) or self._graphs_for(None, tracing.body_of)
        if (outputs := graphs.call((graph_key(self._store), inherited), device, args, kwargs)) is not None:
            return tracing.result_of(self._store, outputs)
        result = run(self, self._func, *self._without_graphs(args, kwargs))
        return _with_tensors(result, (np.ndarray, int, float, str, tf.Variable))

    def _trace(self, inherited: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], is_nested: bool) -> Any:
        """In another trace."""
        call = shared_graphs.describe(inherited, (args, kwargs))
        if call and self._repeats.may_share(graph_key(self._store), call):
            if is_nested:
                return self._announced(lambda: self._repeat(call), args, kwargs)
            with self.name_scope:
                return self._repeat(call)
        result = run(self, self._func, args, kwargs)
        if call:
            self._repeats.note_first(graph_key(self._store), call, result)
        return result

    def _repeat(self, call: shared_graphs.TracedCall) -> Any:
        outputs = self._repeats.call(self, graph_key(self._store), call)
        return run(self, self._func, *call.arguments) if outputs is None else tracing.result_of(self._store, outputs)

    def _fitted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return signatures.fitted(self._store.name, self._func, self._specs, args, kwargs)

    def _without_graphs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """An eager call builds by tracing, and so makes the variables of both sides of a branch."""
        args, kwargs = self._fitted(args, kwargs)
        if not tf_graphs.executing_eagerly():
            return signatures.relaxed(self._specs, args), kwargs
        if tf.config.functions_run_eagerly():
            return args, kwargs
        if not self._store.built:
            self.build(*args, **kwargs)
        return _with_tensors((args, kwargs), np.ndarray)


class JitCompiled(Compiled[P, R]):
    """A template with `jit_compile=True`: its graphs are compiled by XLA."""

    _uses_xla = True


def _with_tensors(nest: Any, types: Any) -> Any:
    """Converts the leaves of these types, as `tf.function` does."""
    return tf.nest.map_structure(lambda leaf: tf.convert_to_tensor(leaf) if isinstance(leaf, types) else leaf, nest)
