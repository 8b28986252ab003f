"""A template's loss terms: its regularizers, and what its layers added in the latest call."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from . import _keras, _tf
from ._call import Call, running
from ._errors import refusal
from ._store import Store


def note_layer(layer: Any) -> None:
    call = running.call
    if call:
        _keras.forget_cached_scopes(layer)
        if call.is_frozen and (undo := _keras.suspend_training(layer)):
            call.at_end(undo, first=True)
        if call.layers is None:
            call.layers = {}
        if id(layer) not in call.layers:
            call.layers[id(layer)] = (layer, [loss for losses in _keras.added_losses(layer) for loss in losses])


def collect(call: Call) -> None:
    """Gathers what the call's layers added. A Keras layer that made the call will get them from us."""
    found = {id(loss): loss for loss in call.losses}
    for layer, earlier in (call.layers or {}).values():
        known = set(map(id, earlier))
        for losses in _keras.added_losses(layer):
            found.update(
                {
                    id(loss): loss
                    for loss in losses
                    if id(loss) not in known and not _keras.is_from_shape_inference(loss)
                }
            )
            if call.host is not None:
                losses[:] = [loss for loss in losses if id(loss) in known]
    call.layers, call.losses = None, tuple(found.values())
    call.store.latest_losses.terms = call.losses
    call.store.has_losses |= bool(found)
    if call.parent and not call.is_threads_first:
        call.parent.losses += call.losses


def replace_latest(store: Store, terms: tuple[Any, ...]) -> None:
    """Puts the values that a compiled graph returned in place of its symbolic terms."""
    store.latest_losses.terms = terms
    if running.call and running.call.store is store:
        running.call.losses = terms


def regularization_terms(store: Store) -> list[tf.Tensor]:
    call = running.call
    pairs = [(entry.settings.regularizer, entry.value) for _, entry in store.variables()]
    terms = [
        regularizer(call.substitute(variable) if call else variable) for regularizer, variable in pairs if regularizer
    ]
    return [tf.convert_to_tensor(term) for term in terms if term is not None]


def latest_terms(store: Store) -> list[tf.Tensor]:
    terms = list(getattr(store.latest_losses, "terms", ()))
    graphs = [] if _tf.executing_eagerly() else _tf.enclosing_graphs()
    for term in terms:
        if tf.is_tensor(term) and not isinstance(term, _tf.EagerTensor) and getattr(term, "graph", None) not in graphs:
            raise refusal(
                store.name,
                "its layers added losses in the graph of its latest call, which cannot be read from here. "
                "Read `losses` in the same function or loop body that calls the template, and return them.",
            )
    return terms
