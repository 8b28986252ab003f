"""`stacked(..., recompute=True)`: the backward pass runs each block's graph again, in place of keeping its tensors."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .._compat.tf import tf_graphs, tf_ops, tf_recomputation
from .._compile import tracing
from .._errors import refusal
from .binding import Binding
from .cells import Cell
from .recomputation import draw_refusal, is_stateful_draw

_STATELESS = {
    "RandomUniform": tf.raw_ops.StatelessRandomUniform,
    "RandomStandardNormal": tf.raw_ops.StatelessRandomNormal,
    "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormal,
}


class Recomputed:
    """Stands for a function of nests of tensors. It is traced once, so that all that it captures gets a gradient."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function = name, function
        self._traced: Any = None
        self._shared: list[tf.Variable] = []  # Those that it captures. A loop's gradient can take only their values.

    def __call__(self, *args: Any) -> Any:
        seed = tf.random.uniform([2], maxval=tf.int32.max, dtype=tf.int32)
        nest = (seed, [tf.convert_to_tensor(variable) for variable in self._shared], args)
        inputs = tf.nest.flatten(nest, expand_composites=True)
        if self._traced is None or len(inputs) != len(self._traced.structured_input_signature[0]):
            specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
            self._traced = tracing.concrete_function_of(functools.partial(self._body, nest), (tuple(specs), {}), specs)
            temporaries = self._traced.graph.get_collection("scratch_variables")
            self._check(self._traced.graph, [variable.handle for variable in temporaries])
            shared = [each for each in self._traced.graph.variables if all(each is not own for own in temporaries)]
            if shared and not self._shared:
                self._shared = shared
                return self(*args)
        return tf_recomputation.call_recomputing(self._traced, inputs)

    def _body(self, like: Any, inputs: tuple[Any, ...], _: Any) -> Any:
        seed, values, args = tf.nest.pack_sequence_as(like, inputs, expand_composites=True)
        binding = Binding(self._name)
        cells = [Cell(binding, each.name, each, value) for each, value in zip(self._shared, values, strict=True)]
        outputs, _ = binding.run(cells, lambda: self._function(*args))
        for number, op in enumerate(op for op in tf_graphs.default_graph().get_operations() if op.type in _STATELESS):
            (drawn,) = op.outputs
            tf_recomputation.reroute(
                drawn, _STATELESS[op.type](shape=op.inputs[0], seed=seed - number, dtype=drawn.dtype)
            )
        return outputs

    def _check(self, graph: tf.Graph, temporaries: list[tf.Tensor]) -> None:
        """Refuses a graph that would not do the same when it runs again."""
        ops = (op for each in (graph, *tf_ops.graphs_called_since(graph, 0)) for op in each.get_operations())
        if any(is_stateful_draw(op.type) and op.outputs[0].consumers() for op in ops):
            raise draw_refusal(self._name)
        if any(all(handle is not own for own in temporaries) for handle in tf_recomputation.written_captures(graph)):
            raise refusal(
                self._name,
                "its block writes a variable that it captures, as a shared dropout or batch normalization does, and "
                "recompute=True would write it again. Make that layer in the block, or leave out recompute.",
            )
