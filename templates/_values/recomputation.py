"""Under `tf.recompute_grad`, the backward pass sees the values that the forward pass saw, and writes none."""

import functools
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import tensorflow as tf

from .._compat.keras import keras_layers
from .._compat.tf import tf_ops, tf_recomputation, tf_variables
from .._engine.call import LAYER_HOOKS, Call, running
from .._engine.creating import creation, lifting
from .._errors import TemplateError, refusal
from .._state.store import Store
from .binding import Binding
from .cells import BEFORE_RECOMPUTED_USE, PureCell, meaning_of

_DRAWS = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial")


def is_stateful_draw(op_type: str) -> bool:
    return op_type.startswith(_DRAWS)


def draw_refusal(name: str) -> TemplateError:
    return refusal(
        name,
        "it draws random numbers that its recomputation cannot draw again, so the gradients would be wrong. In the "
        "template, write tf.keras.layers.Dropout(rate) or draw from a tf.random.Generator that it makes. "
        "With Keras 2, first call tf.keras.backend.experimental.enable_tf_random_generator().",
    )


class _Replay(tf_recomputation.ForwardPass):
    """What one forward pass has found in the variables."""

    def __init__(self, name: str, frame: FrameType) -> None:
        super().__init__(frame)
        self._template = name
        self._found: dict[int, tuple[tf.Variable, Any, tf.TensorShape]] = {}  # Each variable, its value and its shape.

    def note(self, variable: tf.Variable) -> None:
        if id(variable) in self._found:
            return
        value = meaning_of(variable)
        self._found[id(variable)] = (variable, value, variable.shape)
        if not isinstance(value, tf.Variable):
            self.add_if_differentiable(value)
        elif not value.trainable:
            with tf_recomputation.inside(self.graph):
                self._found[id(variable)] = (variable, tf.convert_to_tensor(variable), variable.shape)

    def add_if_differentiable(self, tensor: tf.Tensor) -> None:
        graph, outer = tensor.graph if lifting.is_symbolic(tensor) else None, self.graph
        while outer is not None and outer is not graph:
            outer = getattr(outer, "outer_graph", None)
        if outer is graph and (tensor.dtype.is_floating or tensor.dtype.is_complex):
            self.add_input(tensor)

    def run_again(self, function: Callable[[], Any]) -> Any:
        binding = Binding(self._template)
        cells = [PureCell(binding, found[0].name, *found) for found in self._found.values()]
        draws = _Draws(binding)
        try:
            tf_ops.start_watching(draws.see)
            result, _ = binding.run(cells, functools.partial(super().run_again, function))
        finally:
            tf_ops.stop_watching(draws.see)
        if draws.go_into(result):
            raise draw_refusal(self._template)
        return result


class _Draws:
    """Follows the random numbers that a backward pass draws anew. Those for an initial value do no harm."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._drawn: dict[int, Any] = {}  # The tensors that come from them, by id.
        self._is_out_of_sight = False  # Whether a loop or a branch has drawn some.

    def see(self, op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        op_type = op_type if type(op_type) is str else op_type.decode()
        is_new = is_stateful_draw(op_type)
        if op_type == "RngReadAndSkip":  # A generator that the template has is in a cell.
            is_new = not any(cell.is_temporary for cell in self._binding.cells.values())
        self._is_out_of_sight |= is_new and graph not in (None, self._binding.graph)
        if graph is not None:  # An earlier callback may have dropped the outputs.
            outputs = graph.get_operation_by_name(op_name).outputs if is_new else ()
        if is_new or any(id(tensor) in self._drawn for tensor in tf_ops.value_inputs(op_type, inputs)):
            self._drawn.update({id(output): output for output in outputs or ()})

    def go_into(self, result: Any) -> bool:
        behind = lifting.tensors_behind(result) if self._drawn else ()
        return self._is_out_of_sight or any(id(tensor) in self._drawn for tensor in behind)


def note(variables: Iterable[tf.Variable], name: str = "", given: Iterable[Any] = ()) -> None:
    """Comes before these variables are used. `given` has the values that are about to be bound to some of them."""
    name = name or (running.call.store.name if running.call else "")
    if replays := tf_recomputation.forward_passes(functools.partial(_Replay, name)):
        for variable in (shard for whole in variables for shard in tf_variables.shards_of(whole)):
            for replay in replays:
                replay.note(variable)
        for tensor in (value for value in given if isinstance(value, tf.Tensor)):
            for replay in replays:
                replay.add_if_differentiable(tensor)


def note_template(store: Store, given: Iterable[Any] = ()) -> None:
    note((entry.value for _, entry in store.variables()), store.name, given)


def _note_layer(call: Call, layer: Any) -> None:
    if tf_recomputation.may_be_running():
        note(variable for variable in keras_layers.variables_of(layer) if isinstance(variable, tf.Variable))


BEFORE_RECOMPUTED_USE.append(note)
LAYER_HOOKS.append(_note_layer)
creation.AFTER_CREATION.append(lambda call, entry: note([entry.value]))
