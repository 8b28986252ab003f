"""Calls a concrete function eagerly, and tells the tapes, as TensorFlow does but with each decision made once."""

import functools
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop_util, context
from tensorflow.python.ops import handle_data_util

from .tf_graphs import EagerTensor, nothing_records
from .tf_runners import Runner

OPAQUE = frozenset(dtype.as_datatype_enum for dtype in (tf.resource, tf.variant))
_FIRST_ORDER = 1


def report_use(variables: list[tf.Variable]) -> None:
    """For `tf.custom_gradient` and `tf.recompute_grad`, which stop the tapes and then ask what has been used."""
    for variable in variables:
        pywrap_tfe.TFE_Py_VariableWatcherVariableAccessed(variable)


class DirectCall:
    """The short way to call a concrete function that has no deferred captures, outside any strategy."""

    def __init__(self, function: Any, uses_xla: bool) -> None:
        self._concrete, self._with_xla, self._eager = function, uses_xla, context.context()
        self._captures, self._variables = list(function.captured_inputs), list(function.graph.variables)
        self._inference = Runner(function._inference_function, uses_xla)
        self._taped: dict[int, _TapedCall] = {}  # For first-order gradients, and for all orders.

    def __call__(self, tensors: list[Any]) -> Any:
        """The flat outputs. None, with nothing run, if only TensorFlow's own way will do."""
        if self._eager._thread_local_data.op_callbacks:
            return None
        inputs = tensors + self._captures
        if nothing_records():
            return self._inference(inputs) or ()
        for variable in self._variables:
            if variable.trainable:
                pywrap_tfe.TFE_Py_TapeVariableAccessed(variable)
        if not (order := pywrap_tfe.TFE_Py_TapeSetPossibleGradientTypes(inputs)):
            return _run_unrecorded(self._inference, inputs)
        if pywrap_tfe.TFE_Py_PackJVPs(inputs)[0]:
            return None
        if order not in self._taped:
            self._taped[order] = _TapedCall(self._concrete, inputs, order, self._with_xla)
        return self._taped[order](inputs)


def _run_unrecorded(run: Runner, inputs: list[Any]) -> Any:
    try:
        pywrap_tfe.TFE_Py_TapeSetStopOnThread()
        return run(inputs) or []
    finally:
        pywrap_tfe.TFE_Py_TapeSetRestartOnThread()


class _TapedCall:
    """TensorFlow's own pair of graphs for a tape. The forward one also returns all that the backward one needs."""

    def __init__(self, function: Any, inputs: list[Any], order: int, uses_xla: bool) -> None:
        pair = function._select_forward_and_backward_functions(inputs, order, True)
        self._pair, self._forward = pair._functions, Runner(pair.forward()[0], uses_xla)
        self._backward_function = backward = self._pair._backward
        self._backward = Runner(backward._inference_function, uses_xla)

        outputs = self._pair._forward_graph.outputs[: len(self._forward.output_types)]
        self._handle_data = [
            (position, handle_data_util.get_resource_handle_data(output))
            for position, output in enumerate(outputs)
            if output.dtype.as_datatype_enum in OPAQUE
        ]
        positions = {id(output): position for position, output in enumerate(outputs)}
        # What the backward graph captures: the position of an output, or an eager tensor.
        self._sources = [positions.get(id(capture), capture) for capture in backward.captured_inputs]
        trainable = [position for position, output in enumerate(outputs) if backprop_util.IsTrainable(output)]
        self._with_gradient = trainable[: len(backward.inputs) - len(self._sources)]
        # A tape makes zeros for any output that was not used, but for one of these.
        self._is_plain = all(self._forward.output_types[position] not in OPAQUE for position in self._with_gradient)

    def __call__(self, inputs: list[Any]) -> Any:
        outputs = _run_unrecorded(self._forward, inputs)
        for position, data in self._handle_data:
            handle_data_util.set_handle_data(outputs[position], data)
        if not self._is_plain:
            self._pair.record(outputs, inputs, [])
        elif outputs:
            kept = [outputs[source] if type(source) is int else source for source in self._sources]
            recorded = [outputs[position] for position in self._with_gradient]
            gradients = functools.partial(self._gradients, kept)
            pywrap_tfe.TFE_Py_TapeSetRecordOperation("CompiledTemplate", recorded, inputs, gradients, None)
        return outputs

    def _gradients(self, kept: list[Any], *upstream: Any) -> Any:
        backward, thread = self._backward_function, context.context()._thread_local_data
        if not self._backward.output_types:
            return backward.structured_outputs
        dense = [each if type(each) is EagerTensor else tf.convert_to_tensor(each) for each in upstream]
        # A Jacobian traces this, and another tape may record it.
        if thread.op_callbacks or not (thread.is_eager and nothing_records()):
            return backward._call_flat(dense, kept)
        flat = iter(self._backward(dense + kept))
        return [
            None if like is None else _slices(like, flat) if isinstance(like, tf.IndexedSlices) else next(flat)
            for like in self._gradient_kinds
        ]

    @functools.cached_property
    def _gradient_kinds(self) -> list[Any]:
        return list(self._backward_function.structured_outputs)


def _slices(like: tf.IndexedSlices, flat: Any) -> tf.IndexedSlices:
    return tf.IndexedSlices(next(flat), next(flat), None if like.dense_shape is None else next(flat))
