"""Runs a traced function eagerly as one op, without the Python that is most of a small `tf.function`'s cost."""

import re
import sys
import threading
import weakref
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core

from . import tf_ops

_execute, _execute_op = pywrap_tfe.TFE_Py_Execute, pywrap_tfe.TFE_Py_FastPathExecute
_HERE = "/job:localhost/replica:0/task:0"
_CPU = f"{_HERE}/device:CPU:0"
_CALL_OP = "StatefulPartitionedCall"
_FAILURES = (tf.errors.OpError, core._NotOkStatusException)
_TAGS = re.compile(r"(?s)\{\{function_node .*?\}\}|\[\[\{\{.*|\[Op:.*")  # Where in the graph a message is from.
# The stateful ops that take no resource and still remember nothing.
_FORGETFUL = {"Assert", "CheckNumerics", "PrintV2", "If", "While", "Case", _CALL_OP}

# A run that is shorter than this gains less from parallel ops than it loses by waking other threads.
_QUICK_SECONDS = 300e-6
_QUICK_RUNS = 3  # So many in a row make it worth preparing the function for the calling thread.


class _CallOpKernels:
    """TensorFlow keeps each kernel of the call op for good, and its graph with it, unless we remove it.

    It files them by their numbers of inputs and outputs, so one goes together with others, which are made again.
    """

    def __init__(self) -> None:
        self.in_use = threading.Lock()  # Nobody waits for it: the garbage collector may come in at any point.
        self.unwanted: list[str] = []

    def discard(self, inputs: int, outputs: int) -> None:
        self.unwanted.append(f"__wrapped__{_CALL_OP}_Tin_{inputs}_Tout_{outputs}_device_{_CPU}")
        self.remove_unwanted()

    def remove_unwanted(self) -> None:
        if self.in_use.acquire(False):
            try:
                while self.unwanted:
                    if context.context().has_function(name := self.unwanted.pop()):
                        context.context().remove_function(name)
            finally:
                self.in_use.release()


_kernels = _CallOpKernels()


class Runner:
    """Runs one function of the runtime on a flat list of tensors. No tape may be recording.

    `tf.function` hands the graph to a pool of threads. So does this, until runs turn out to be quick. Then it uses
    the call op, which runs the same graph in the calling thread.
    """

    def __init__(self, function: Any, uses_xla: bool) -> None:
        signature = function.definition.signature
        self._atomic, self._name, self._eager = function, signature.name, context.context()
        self.output_types: list[int] = [output.type for output in signature.output_arg]
        self._suits_call_op = False if uses_xla else None  # None until it matters.
        self._quick_runs = 0

    def __call__(self, inputs: list[Any]) -> Any:
        eager = self._eager
        thread = eager._thread_local_data
        options = thread.function_call_options or eager.function_call_options
        is_quick = self._quick_runs >= _QUICK_RUNS and not (options._executor_type or thread.device_name)
        start = perf_counter()
        if is_quick and self._may_use_call_op(inputs) and _kernels.in_use.acquire(False):
            try:
                outputs = _execute_op(
                    eager, _CALL_OP, None, inputs, "Tout", self.output_types, "f", self._name,
                    "config", "", "config_proto", options._config_proto_serialized, "executor_type", "",
                )  # fmt: skip
            except _FAILURES as failure:
                if any(tensor.device != _CPU for tensor in inputs):  # A DTensor, say. Nothing has run.
                    return self._run_in_pool(inputs)
                raise self._explained(_op_error(failure), inputs) from None
            finally:
                _kernels.in_use.release()
                if _kernels.unwanted:
                    _kernels.remove_unwanted()
        else:
            outputs = self._run_in_pool(inputs)
        self._quick_runs = self._quick_runs + 1 if perf_counter() - start < _QUICK_SECONDS else 0
        return outputs

    def _run_in_pool(self, inputs: list[Any]) -> Any:
        eager, count = self._eager, len(self.output_types)
        options = eager.function_call_options
        attributes = ("executor_type", options._executor_type or "", "config_proto", options._config_proto_serialized)
        try:
            return _execute(eager._context_handle, eager.device_name, self._name, inputs, attributes, count)
        except _FAILURES as failure:
            with _naming_the_line(self._atomic):
                raise _op_error(failure) from None

    def _may_use_call_op(self, inputs: list[Any]) -> bool:
        """The call op chooses no devices, and has kernels of its own. And a run must change nothing but variables."""
        if self._suits_call_op is None:
            graph, devices = self._atomic.graph, tf.config.list_logical_devices()
            self._suits_call_op = (
                all(device.name.removeprefix(_HERE).startswith("/device:CPU:") for device in devices)
                and all(tensor.device == _CPU for tensor in inputs)
                and all(tf_ops.variable_dtype(tensor) is not None for tensor in inputs if tensor.dtype == tf.resource)
                and all(_CPU.endswith(op.device) and op.type != "PrintV2" for op in _operations(graph))
                and not has_hidden_state(graph)
            )
            if self._suits_call_op:
                weakref.finalize(self, _kernels.discard, len(inputs), len(self.output_types)).atexit = False
        return self._suits_call_op

    def _explained(self, error: Any, inputs: list[Any]) -> Exception:
        """The call op does not say which op failed. The pool does, if it fails alike on copies of the variables."""
        try:
            self._run_in_pool([_copy(tensor) if tensor.dtype == tf.resource else tensor for tensor in inputs])
        except tf.errors.OpError as again:
            if type(again) is type(error) and _TAGS.sub("", error.message).strip() in again.message:
                return again
        self._suits_call_op = False
        return error


def _op_error(failure: Any) -> Exception:
    return failure if isinstance(failure, tf.errors.OpError) else core._status_to_exception(failure)


def _copy(handle: tf.Tensor) -> tf.Tensor:
    """The handle of a new variable with the same value. No variable creator hears of it."""
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf_ops.variable_dtype(handle))
    copy = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=context.anonymous_name())
    tf.raw_ops.AssignVariableOp(resource=copy, value=value)
    return copy


def _naming_the_line(function: Any) -> Any:
    """The context in which TensorFlow adds the failed op and its source line to an error."""
    module = sys.modules[type(function).__module__]
    return (getattr(module, "InterpolateRuntimeError", None) or module._InterpolateFunctionError)(function)


def _operations(graph: tf.Graph) -> Iterator[tf.Operation]:
    return (op for each in tf_ops._with_inner([graph]) for op in each.get_operations())


def has_hidden_state(graph: tf.Graph) -> bool:
    """Whether an op may keep state outside variables, as a seeded random op does. Each copy of it starts afresh."""
    return any(op._is_stateful and not _is_forgetful(op) for op in _operations(graph))


def _is_forgetful(op: tf.Operation) -> bool:
    if "seed2" in (attributes := op.node_def.attr):
        return not (attributes["seed"].i or attributes["seed2"].i)
    return op.type in _FORGETFUL or any(tensor.dtype == tf.resource for tensor in op.inputs)
