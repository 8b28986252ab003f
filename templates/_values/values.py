"""`with_values` and `apply`: calls a template with other values in place of its variables."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from .._compat.tf import tf_binding, tf_graphs, tf_recomputation, tf_variables
from .._compile import tracing
from .._engine.call import Call, Plugin
from .._engine.creating import creation
from .._engine.run import run
from .._errors import listing, refusal
from .._frames.owners import kind_of
from .._keras.losses import KeepsLosses
from .._state.entries import VariableEntry, spec_of
from .._state.store import Store
from . import recomputation
from .binding import Binding
from .cells import Cell, PureCell

Values = dict[str, Any]  # By path.


def checked(store: Store, method: str, mapping: Mapping[str, Any]) -> Values:
    """The mapping as tensors and `tf.Variable`s that fit the variables at their paths."""
    if not store.built:
        raise refusal(store.name, "it has no variables to replace yet. Call it or build(...) it first.")
    if type(mapping) is not dict and not isinstance(mapping, Mapping):
        raise refusal(store.name, f"{method} takes a dict from paths to values first, such as select() or {{}}.")
    named = store.named()
    if unknown := [path for path in mapping if path not in named]:
        raise refusal(store.name, f"{method} takes the paths of named_variables, not:\n{listing(unknown, near=named)}")
    return {path: _checked(store, method, path, named[path], value) for path, value in mapping.items()}


def _checked(store: Store, method: str, path: str, entry: VariableEntry, value: Any) -> Any:
    variable = entry.value
    is_eager = type(value) is tf_graphs.EagerTensor
    if is_eager and value.dtype is variable.dtype and tf_graphs.shape_tuple(value) == tf_binding.sizes(variable):
        return value
    if value is None:
        raise refusal(store.name, f"{method} got None for {path!r}. Leave a path out to use the variable itself.")
    wanted = spec_of(variable)
    if not isinstance(value := value.value if kind_of(value) == "variable" else value, (tf.Tensor, tf.Variable)):
        value = tf.convert_to_tensor(value, dtype_hint=wanted.dtype)
    if not wanted.fits(value):
        raise refusal(
            store.name,
            f"{path!r} is {wanted.text()} (from {entry.where}), but {method} got {spec_of(value).text()} for it. "
            "Pass a value like the variable.",
        )
    return value


class _PureBinding(Binding):
    """Also takes in the variables that its call makes."""


def _bind_new(call: Call, entry: VariableEntry) -> None:
    for binding in (plugin for plugin in call.plugins if type(plugin) is _PureBinding):
        binding.add(
            [PureCell(binding, entry.path, entry.value, entry.value, binding.outside(lambda: entry.value.shape))]
        )


creation.AFTER_CREATION.append(_bind_new)


def call_bound(store: Store, values: Values, is_pure: bool, function: Callable[[Binding], Any]) -> tuple[Any, Values]:
    """Calls `function` with the values in place. Gives its result, and if `is_pure` what it has written."""
    if tf_recomputation.may_be_running():
        recomputation.note_template(store, values.values())
    elif not tf_graphs.executing_eagerly():  # A tape would miss a capture that is first made under recomputation.
        values = {path: tf.convert_to_tensor(v) if isinstance(v, tf.Tensor) else v for path, v in values.items()}
    binding, cls = (_PureBinding(store.name), PureCell) if is_pure else (Binding(store.name), Cell)
    named = store.named()
    paths = named if is_pure or binding.is_vectorized else values
    cells = [cell for path in paths for cell in _cells(cls, binding, path, named[path].value, values.get(path))]
    _check_in_reach(store, cells)
    result, written = binding.run(cells, functools.partial(function, binding))
    named = store.named() if written else {}
    return result, {path: written[id(entry.value)] for path, entry in named.items() if id(entry.value) in written}


def _cells(cls: type[Cell], binding: Binding, path: str, variable: tf.Variable, value: Any) -> list[Cell]:
    value, shards = variable if value is None else value, tf_variables.shards_of(variable)
    if shards[0] is variable:
        return [cls(binding, path, variable, value)]
    parts = tf.split(value, [shard.shape[0] for shard in shards])
    return [Cell(binding, path, shard, part) for shard, part in zip(shards, parts, strict=True)]


def _check_in_reach(store: Store, cells: list[Cell]) -> None:
    children = [pair for member in store.tree() for pair in member.live_children()]
    unseen = {child for child, _ in children} - {child for child, entry in children if not entry.is_unseen}
    beyond = {id(entry.value) for child in unseen for _, entry in child.variables()}
    for cell in cells if beyond else ():
        if id(cell.variable) in beyond and (cell.is_replaced or not cell.variable.trainable):
            raise cell.refuse(
                "its template runs in another thread or in an inner tf.function. Call that template directly, and "
                "put tf.function around the whole."
            )


def call(template: Any, values: Values, is_pure: bool, args: Any, kwargs: Any, *plugins: Plugin) -> tuple[Any, Values]:
    """Calls a template with the values in place. A compiled one runs a graph that takes them as arguments."""
    if not plugins and template._can_run_graphs():
        variant = (is_pure, *values)
        inputs, named = template._fitted(args, kwargs) if template._specs else (args, kwargs)
        # A graph takes tensors the short way. State must stay a variable, so that the call can write it.
        given = [v if type(v) is tf_graphs.EagerTensor or not v.trainable else v.value() for v in values.values()]
        if outputs := template._run_variant(variant, _body_with_values, (*inputs, *given), named):
            return outputs
    args, kwargs = template._without_graphs(args, kwargs)
    return _call_function(template, values, is_pure, args, kwargs, *plugins)


def _call_function(template: Any, values: Values, is_pure: bool, args: Any, kwargs: Any, *plugins: Plugin) -> Any:
    def function(binding: Binding) -> Any:
        return run(template, template.func, args, kwargs, binding, *plugins)

    return call_bound(template._store, values, is_pure, function)


def _body_with_values(variant: Any, template: Any) -> tracing.Body:
    is_pure, *paths = variant

    def body(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        count = len(args) - len(paths)
        values = dict(zip(paths, args[count:], strict=True))
        outputs = _call_function(template, values, is_pure, args[:count], kwargs, KeepsLosses())
        return tracing.outputs_of(template._store, outputs)

    return body
