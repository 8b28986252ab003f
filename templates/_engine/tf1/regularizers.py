"""The regularizers of variables that go by name: those given to `get_variable`, and those of TF1's layers.

As in a v1 graph, a variable has the regularizers of the request that made it, however often it is asked for.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from ..._compat.tf import tf_graphs
from ..._compat.tf1 import v1_stores
from ..._frames.heap_walk import Opaque, Reach
from ..._frames.owners import kind_of
from ..._state import stacks
from ..._state.entries import VariableEntry, spec_of
from ..._state.store import Store
from ..call import Call, Mode, Phase, running

Regularizer = Callable[[Any], Any]
_ITS_OWN, _ITS_LAYERS = "get_variable", "layer"  # A variable may have one from each.


class _Given(dict[str, Regularizer]):
    """One variable's regularizers, by who gave them."""

    # Those that each call gives anew: a scale that is a tensor belongs to one call, as a fed value does to one run.
    renewed: tuple[str, ...] = ()

    def put(self, giver: str, regularizer: Regularizer, entry: VariableEntry) -> None:
        self[giver] = regularizer
        both = list(self.values())

        def total(variable: Any) -> Any:
            return sum(term for each in both if (term := each(variable)) is not None)

        entry.regularizer = total if len(both) > 1 else regularizer


class _AllGiven(weakref.WeakKeyDictionary[VariableEntry, _Given]):
    """For one template: the regularizers of each variable that has any."""


class _Request(NamedTuple):
    """The first request for a variable."""

    name: str
    entry: VariableEntry
    is_new: bool  # False in a copy of a template, which has the variable already.


class FirstRequests(dict[int, _Request]):
    """For one call: the variables that it is the first to ask for, by id."""


class ComputedTerms(list[Any]):
    """For one call: the terms of weights that a custom getter computes, and which are therefore no variables."""


class _ComputedWeights(set[str]):
    """For one template: the names of those weights."""


def note_made(call: Call, name: str, entry: VariableEntry, regularizer: Regularizer | None) -> None:
    request = call.part(FirstRequests)[id(entry.value)] = _Request(name, entry, is_new=True)
    if regularizer:
        _add(call.store, request, _ITS_OWN, regularizer)


def note_asked(call: Call, name: str, entry: VariableEntry, regularizer: Regularizer | None) -> bool:
    """For a regularized variable. Says whether the next request must be heard too."""
    if entry not in call.store.part(_AllGiven):
        call.store.part(_AllGiven)[entry] = _Given()
        request = call.part(FirstRequests)[id(entry.value)] = _Request(name, entry, is_new=False)
        if regularizer:
            _add(call.store, request, _ITS_OWN, regularizer)
    return bool(regularizer and _renew(call.store, entry, _ITS_OWN, regularizer))


class ListeningStore(v1_stores.ListeningStore):
    """Gives the regularizers of TF1's layers to the running call."""

    __slots__ = ()

    @staticmethod
    def hear(weight: Any, regularizer: Regularizer, name: str) -> bool:
        call = running.call
        if call is None or call.mode is Mode.SCRATCH:
            return False
        store, variables, name = call.store, v1_stores.variables_in(weight), call.scope.prefix + name
        if call.is_first and not isinstance(variables[0], tf.Variable):
            store.part(_ComputedWeights).add(name)
        if name in store.part(_ComputedWeights):
            call.attach_keras_plugins()
            call.part(ComputedTerms).extend(term for term in [regularizer(weight)] if term is not None)
            return True
        if not (store.graph or tf_graphs.executing_eagerly()):
            v1_stores.drop_layers_terms(len(variables))
        for variable in variables:
            request = call.part(FirstRequests).get(id(variable))
            is_first = request and call.passes.get(request.name, 1) == 1
            if request and is_first and _ITS_LAYERS not in store.part(_AllGiven).get(request.entry, ()):
                _add(store, request, _ITS_LAYERS, regularizer)
            elif isinstance(variable, tf.Variable) and (entry := store.by_name.get(variable.name[:-2])):
                _renew(store, entry, _ITS_LAYERS, regularizer)
        return True


def listen_to_layers(call: Call, var_store: Any) -> None:
    if var_store is not None and (undo := ListeningStore.replace(var_store)):
        call.at_end(Phase.UNHOOK, undo)


def _add(store: Store, request: _Request, giver: str, regularizer: Regularizer) -> None:
    name, entry, is_new = request
    given = store.part(_AllGiven).setdefault(entry, _Given())
    if is_renewed := not store.graph and _holds_tensors(regularizer):
        given.renewed += (giver,)
    if store.graph and giver == _ITS_LAYERS:  # It has put its term in the collection itself.
        return given.put(giver, regularizer, entry)
    scope = tf.compat.v1.name_scope(f"{name}/Regularizer/") if store.graph else contextlib.nullcontext()
    # A copy's first call may have bound the variable to a tensor of its trace.
    with tf.name_scope("Regularizer") if is_renewed else tf.init_scope(), scope:
        if (example := regularizer(entry.value if is_new else tf.zeros(*spec_of(entry.value)))) is None:
            return
        given.put(giver, regularizer, entry)
        if not is_new:
            return
        term, example = functools.partial(_term, name, entry, given, giver), tf.convert_to_tensor(example)
    label = example.name if store.graph else f"{name}/Regularizer:0"
    store.published.add_loss(entry.value, v1_stores.LazyLoss(term, example, label))


def _term(name: str, entry: VariableEntry, given: _Given, giver: str) -> tf.Tensor:
    regularizer: Any = stacks.penalty(given[giver], entry.block_rank)
    with tf.compat.v1.name_scope(f"{name}/Regularizer/"):
        return tf.convert_to_tensor(regularizer(entry.value))


def _renew(store: Store, entry: VariableEntry, giver: str, regularizer: Regularizer) -> bool:
    given = store.part(_AllGiven).get(entry)
    if given and giver in given.renewed:
        given.put(giver, regularizer, entry)
        return True
    return False


def _holds_tensors(regularizer: Regularizer) -> bool:
    reach = Reach([regularizer], within=lambda _, item: not (kind_of(item) or issubclass(type(item), (type, Opaque))))
    return bool(reach.instances_of(tf.Tensor))
