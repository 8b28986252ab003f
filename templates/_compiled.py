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
from ._compat.tf.tf_tracing import trace_once, unconverted
from ._compile import nests, shared_graphs
from ._compile.graphs import Graphs
from ._compile.nests import Arguments
from ._compile.specs import Specs
from ._engine.call import Plugin, running
from ._engine.run import WATCHER, run
from ._keras.freezing import graph_key
from ._keras.keras_inputs import call_as_layer, has_keras_input
from ._keras.losses import KeepsLosses, replace_latest
from ._state.store import Store
from ._template import Template

P = ParamSpec("P")
R = TypeVar("R")


class Compiled(Template[P, R], hidden=["_graphs", "_repeats"]):
    """A template with `compile=True`: eager calls run a cached graph."""

    _graphs: Graphs
    _repeats: shared_graphs.Repeats
    _uses_xla = False
    _returns_masks = False  # Whether a trace has returned a tensor with a Keras mask.

    def _attach(self, func: Callable[P, R], store: Store) -> None:
        super()._attach(func, store)
        self.__dict__.update(_graphs=Graphs(self, self._uses_xla), _repeats=shared_graphs.Repeats())

    def build(self, /, *args: Any, **kwargs: Any) -> None:
        """Makes the variables by tracing. After that, one graph serves all inputs that fit the `tf.TensorSpec`s."""
        trace_once(functools.partial(self._trace_directly, plugin=KeepsLosses()), args, kwargs)
        self._store.part(Specs).add(self._func, (args, kwargs))

    def summary(self, /, *args: Any, **kwargs: Any) -> str:
        """As for any template. Arrays have the dtypes that they would have in a call."""
        converted, named = self._graphs.converted((args, kwargs))
        return super().summary(*converted, **named)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if has_keras_input(args) or (kwargs and has_keras_input(kwargs.values())):
            return call_as_layer(self, args, kwargs)
        store, parent, device = self._store, running.call, tf_graphs.plain_eager_device()
        # Other values or another template may take the place of what its graphs have.
        if parent and any(each.needs_python or each.stand_in_for(store) for each in parent.plugins):
            return run(self, self._func, *self._without_graphs(args, kwargs))
        is_in_layer = watch_layers(WATCHER) is not None
        inherited = keras_calls.passed_down() if is_in_layer else ()
        if inherited and not nests.PLAIN.issuperset(map(type, inherited)):
            return run(self, self._func, *self._without_graphs(args, kwargs))
        if device is not None:
            if not store.built:
                self.build(*args, **kwargs)
            # In a Keras model, a mask must go as far as it does when the model is traced.
            if is_in_layer and not self._uses_xla and (self._returns_masks or _has_masks((args, kwargs))):
                return run(self, self._func, *self._without_graphs(args, kwargs))
        elif tf.config.functions_run_eagerly():
            return run(self, self._func, args, kwargs)
        elif not (self._uses_xla or tf_graphs.executing_eagerly()):
            call = shared_graphs.describe(inherited, (args, kwargs))
            if call and self._repeats.may_share(graph_key(store), call):
                if parent or is_in_layer:
                    return self._announced(lambda: self._repeat(call), args, kwargs)
                with self.name_scope:
                    return self._repeat(call)
            result = self._trace_directly(args, kwargs)
            if call:
                self._repeats.note_first(graph_key(store), call, result)
            return result
        if parent or is_in_layer:
            return self._announced(lambda: self._execute(inherited, device, args, kwargs), args, kwargs)
        return self._execute(inherited, device, args, kwargs)

    def _trace_directly(self, args: tuple[Any, ...], kwargs: dict[str, Any], plugin: Plugin | None = None) -> Any:
        result = run(self, self._func, args, kwargs, plugin)
        if _has_masks(result):
            self.__dict__["_returns_masks"] = True
        return result

    def _announced(self, work: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The template or layer that calls must hear of it, and may freeze it, before a graph is chosen."""
        return run(self, unconverted(lambda *_, **__: work()), args, kwargs)

    def _execute(self, inherited: Hashable, device: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outputs = self._graphs.call((graph_key(self._store), inherited), device, args, kwargs)
        if outputs is not None:
            return self._result(outputs)
        result = run(self, self._func, *self._without_graphs(*_without_masks((args, kwargs))))
        return _without_masks(_with_tensors(result, (np.ndarray, int, float, str, tf.Variable)))

    def _repeat(self, call: shared_graphs.TracedCall) -> Any:
        outputs = self._repeats.call(self, graph_key(self._store), call)
        return run(self, self._func, *call.arguments) if outputs is None else self._result(outputs)

    def _result(self, outputs: Any) -> Any:
        if self._store.plugins:
            replace_latest(self._store, tuple(outputs[1:]))
        return outputs[0]

    def _without_graphs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """An eager call builds by tracing, and so makes the variables of both sides of a branch."""
        if not tf_graphs.executing_eagerly() or tf.config.functions_run_eagerly():
            return args, kwargs
        if not self._store.built:
            self.build(*args, **kwargs)
        return _with_tensors(self._graphs.converted((args, kwargs)), np.ndarray)


class JitCompiled(Compiled[P, R]):
    """A template with `jit_compile=True`: its graphs are compiled by XLA."""

    _uses_xla = True


def _has_masks(nest: Any) -> bool:
    return any(map(keras_calls.has_mask, nests.leaves(nest)))


def _without_masks(nest: Any) -> Any:
    """A Keras mask does not pass into or out of a graph."""
    return nests.map_leaves(lambda _, leaf: tf.identity(leaf) if keras_calls.has_mask(leaf) else leaf, nest)


def _with_tensors(nest: Any, types: Any) -> Any:
    """Converts the leaves of these types, as `tf.function` does."""
    return tf.nest.map_structure(lambda leaf: tf.convert_to_tensor(leaf) if isinstance(leaf, types) else leaf, nest)
