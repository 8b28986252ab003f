"""A template's loss terms: its regularizers, and what its layers added in the latest call."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from .._compat.keras import keras_layers
from .._compat.tf import tf_graphs
from .._engine.call import KERAS_PLUGINS, Call, Plugin, running
from .._engine.tf1.regularizers import ComputedTerms
from .._errors import TemplateError, refusal
from .._state.store import Store
from .host_layers import host_of


class LatestLosses(Plugin):
    """The terms of each thread's latest call. Once there have been any, it has every call gather them."""

    def __init__(self, name: str) -> None:
        self._name, self._thread = name, threading.local()

    def start(self, call: Call) -> None:
        call.part(_Gathering)

    def replace(self, store: Store, terms: tuple[Any, ...]) -> None:
        self._thread.terms = terms
        if terms:
            store.attach(self)

    def terms(self) -> list[tf.Tensor]:
        terms = list(getattr(self._thread, "terms", ()))
        graphs = [] if tf_graphs.executing_eagerly() else tf_graphs.enclosing_graphs()
        symbolic = [term for term in terms if tf.is_tensor(term) and not isinstance(term, tf_graphs.EagerTensor)]
        if any(getattr(term, "graph", None) not in graphs for term in symbolic):
            raise refusal(
                self._name,
                "its layers added losses in the graph of its latest call, which cannot be read from here. "
                "Read `losses` in the same function or loop body that calls the template, and return them.",
            )
        return terms


class KeepsLosses(Plugin):
    """Keeps the terms of a trace from its parent and its host, which get their values when its graph runs."""


class _Gathering(Plugin):
    """Gathers what one call's layers and children add. A host gets those terms from here."""

    def __init__(self) -> None:
        self._terms: tuple[Any, ...] = ()
        self._layers: dict[int, tuple[Any, list[Any]]] = {}  # Each layer, with the terms that it had before.

    def add(self, terms: tuple[Any, ...]) -> None:
        self._terms += terms

    def layer_called(self, call: Call, layer: Any) -> None:
        if id(layer) not in self._layers:
            self._layers[id(layer)] = (layer, [loss for losses in keras_layers.added_losses(layer) for loss in losses])

    def succeeded(self, call: Call) -> None:
        computed = call.part(ComputedTerms)
        if not (self._terms or computed or call.store.plugins or any(map(_has_losses, self._layers.values()))):
            self._layers = {}
            return
        found = {id(loss): loss for loss in (*self._terms, *computed)}
        is_kept = any(type(plugin) is KeepsLosses for plugin in call.plugins)
        for layer, earlier in self._layers.values():
            for losses in filter(None, keras_layers.added_losses(layer)):
                known = set(map(id, earlier))
                new = (loss for loss in losses if id(loss) not in known)
                found.update({id(loss): loss for loss in new if not keras_layers.is_from_shape_inference(loss)})
                if host_of(call) is not None or (is_kept and call.layer is not None):
                    losses[:] = [loss for loss in losses if id(loss) in known]
        self._layers, self._terms = {}, tuple(found.values())
        if found or call.store.plugins:
            call.store.part(LatestLosses, call.store.name).replace(call.store, self._terms)
        if is_kept:
            self._terms = ()
        if self._terms and call.parent and not call.is_threads_first:
            call.parent.part(_Gathering).add(self._terms)

    def returned(self, call: Call, template: Any, result: Any) -> None:
        for loss in self._terms if self._terms and host_of(call) is not None else ():
            call.layer.add_loss(loss)


def _has_losses(noted: tuple[Any, list[Any]]) -> bool:
    return any(keras_layers.added_losses(noted[0]))


KERAS_PLUGINS.append(_Gathering)


@contextlib.contextmanager
def keeping_latest(store: Store) -> Iterator[None]:
    """Around a trace that is thrown away: the losses of the latest real call stay readable."""
    with contextlib.ExitStack() as stack:
        for member in store.tree():
            with contextlib.suppress(TemplateError):
                stack.callback(
                    member.part(LatestLosses, member.name).replace,
                    member,
                    tuple(member.part(LatestLosses, member.name).terms()),
                )
        yield


def replace_latest(store: Store, terms: tuple[Any, ...]) -> None:
    """Puts the values that a compiled graph returned in place of its symbolic terms."""
    store.part(LatestLosses, store.name).replace(store, terms)
    if running.call and running.call.store is store:
        running.call.part(_Gathering).add(terms)


def regularization_terms(store: Store) -> list[tf.Tensor]:
    pairs = [(entry.settings.regularizer, entry) for _, entry in store.variables()]
    terms = [regularizer(entry.value) for regularizer, entry in pairs if regularizer]
    return [tf.convert_to_tensor(term) for term in terms if term is not None]
