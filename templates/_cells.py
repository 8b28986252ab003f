"""`wrap_cell`: a template that still looks like an RNN cell."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import tensorflow as tf

from ._compat.keras import keras_hosts, keras_layers, keras_rnns, keras_state
from ._compat.tf import tf_tracing
from ._compat.tf.tf_tracing import unconverted
from ._copies.cloning import fresh_twin
from ._engine.call import Call, Mode, Plugin, running
from ._engine.ownership.adoption import adopt
from ._engine.run import WATCHER, run
from ._errors import refusal
from ._keras import dropout_masks, host_layers  # noqa: F401 (the first plugs in on import)
from ._keras.keras_inputs import call_as_layer, has_keras_input
from ._state.entries import VariableEntry
from ._template import Template, check_arguments


@unconverted
def wrap_cell(cell: Any, name: str | None = None, *, state_size: Any = None, output_size: Any = None) -> Cell:
    """A template around a Keras, TF1 or Sonnet cell, or a function `(inputs, state) -> (output, state)`.

    A function needs `state_size` if something asks it for its sizes or its initial state, and `output_size` if that is
    not the size of its first state. `name` is the template's, and by default the cell's.

    >>> cell = wrap_cell(tf.keras.layers.GRUCell(4))
    >>> output, state = cell(tf.ones([2, 3]), cell.get_initial_state(batch_size=2))
    >>> output.shape, cell.state_size, len(cell.trainable_variables)
    (TensorShape([2, 4]), 4, 3)
    """
    if name is None:
        name = cell.__name__.strip("<>") if hasattr(cell, "__name__") else keras_state.label(cell)[0]
    check_arguments(name, cell)
    wrapped = Cell(name, cell)
    wrapped.__dict__["_sizes"] = (state_size, output_size)
    adopt(wrapped._store, cell)
    return wrapped


class Cell(Template[..., Any], hidden=["_sizes", "_output"]):
    """What `wrap_cell` returns. It has the sizes and initial state of a cell, and passes on other attributes."""

    _COPIED = ("_sizes",)
    _func: Any
    _sizes: tuple[Any, Any] = (None, None)
    _is_output_size_guessed = False  # Whether someone has been told that the output is like the first state.
    _output: Any = None  # The shape of the latest output, without the batch.

    def __call__(self, /, inputs: Any, states: Any, *args: Any, **kwargs: Any) -> Any:
        if has_keras_input((inputs, states)):
            return call_as_layer(self, (inputs, states, *args), kwargs)
        if not self._store.built:
            adopt(self._store, self._func)
        has_dropout = getattr(self._func, "dropout", 0) or getattr(self._func, "recurrent_dropout", 0)
        layer = keras_state.watch_layers(WATCHER)
        if has_dropout and getattr(layer, "cell", None) is self:
            raise refusal(
                self.name,
                "keras.layers.RNN renews dropout masks only in cells of its own. Give it the Keras cell itself.",
            )
        if keras_layers.kind_of(type(self._func)):
            return self._step((inputs, states, *args), kwargs)
        kwargs, size = {**keras_state.training_argument(self._func), **kwargs}, self._sizes[0]
        is_mixed = _runs_cells(layer) and layer.compute_dtype != layer.dtype
        plugins = [self._store.part(_Autocast)] if is_mixed else []
        if size is not None and not tf.nest.is_nested(size) and tf.nest.is_nested(states):
            # `keras.layers.RNN` passes a list even of one state.
            output, state = self._step((inputs, *states, *args), kwargs, *plugins)
            return output, type(states)([state]) if type(states) in (list, tuple) else [state]
        return self._step((inputs, states, *args), kwargs, *plugins)

    def _step(self, args: tuple[Any, ...], kwargs: dict[str, Any], *plugins: Plugin) -> Any:
        result = run(self, self._func, args, kwargs, *plugins)
        if self._own_output_size() is None and isinstance(result, (tuple, list)) and isinstance(result[0], tf.Tensor):
            self.__dict__["_output"] = result[0].shape[1:]
            if self._is_output_size_guessed:
                self._guess_output_size()
        return result

    def build_as_cell(self, build: keras_rnns.Build) -> None:
        """Makes the variables as a Keras layer around the cell is built, which has not traced a call by then."""
        host_layers.lend(build.layer, self)
        if self.built or build.is_called_next or (running.call and running.call.mode is not Mode.KEEP):
            return
        dtype = tf.as_dtype(build.input_dtype or "float32")
        inputs = tf.TensorSpec(build.step_shape, build.layer.compute_dtype if dtype.is_floating else dtype)
        options = {"training": False} if "training" in inspect.signature(self._func).parameters else {}

        def step(args: tuple[Any, ...], _: Any) -> None:
            state = self.get_initial_state(batch_size=build.step_shape[0] or tf.shape(args[0])[0])
            self(args[0], list(state) if tf.nest.is_nested(state) else [state], **options)

        # If the dtype was a guess, a failure says nothing, and the first real call builds the cell.
        with contextlib.nullcontext() if build.input_dtype else contextlib.suppress(Exception):
            tf_tracing.trace_once(step, (inputs,), {})

    call = __call__

    def __getattr__(self, attribute: str) -> Any:
        if attribute in ("state_size", "output_size"):
            raise AttributeError(f"The cell {self.name!r} has no {attribute}. Pass {attribute}=... to wrap_cell.")
        # Keras would take the cell's own hooks for saving to be the template's.
        if attribute.startswith("_") or attribute.endswith(("_config", "_assets")):
            raise AttributeError(attribute)
        return getattr(self._func, attribute)

    @property
    def compute_dtype(self) -> Any:
        layer = keras_state.watch_layers(WATCHER)
        around = layer if _runs_cells(layer) else tf.keras.mixed_precision.global_policy()
        return getattr(self._func, "compute_dtype", None) or around.compute_dtype or tf.keras.backend.floatx()

    @property
    def state_size(self) -> Any:
        if self._sizes[0] is not None:
            return self._sizes[0]
        if hasattr(self._func, "state_size") or not hasattr(self._func, "initial_state"):
            return self._func.state_size
        with tf.init_scope():
            state = self._func.initial_state(1)
        return tf.nest.map_structure(lambda part: part.shape[1] if part.shape.rank == 2 else part.shape[1:], state)

    @property
    def output_size(self) -> Any:
        return self._own_output_size() or self._guess_output_size()

    def _own_output_size(self) -> Any:
        return getattr(self._func, "output_size", None) if self._sizes[1] is None else self._sizes[1]

    def _guess_output_size(self) -> Any:
        """As in Keras, the output is like the first state unless the cell says otherwise."""
        size = tf.nest.flatten(self.state_size)[0]
        self.__dict__["_is_output_size_guessed"] = True
        if self._output is not None and not self._output.is_compatible_with(tf.TensorShape(size)):
            actual = self._output[0] if self._output.rank == 1 else f"tf.TensorShape({self._output.as_list()})"
            raise refusal(
                self.name,
                f"without output_size it is taken to be that of the first state, {size}, but the cell's output has "
                f"the size {actual}. Pass output_size={actual} to wrap_cell.",
            )
        return size

    def get_initial_state(self, inputs: Any = None, batch_size: Any = None, dtype: Any = None) -> Any:
        """The cell's own initial state, by whichever method it has; zeros if it has none."""
        if batch_size is None and inputs is not None:
            batch_size = tf.shape(tf.nest.flatten(inputs)[0])[0]
        if dtype is None and inputs is None:
            dtype = self.compute_dtype if _runs_cells(keras_state.watch_layers(WATCHER)) else tf.float32
        dtype = tf.as_dtype(dtype or tf.nest.flatten(inputs)[0].dtype)
        if own := getattr(self._func, "get_initial_state", None) or getattr(self._func, "zero_state", None):
            takes_dtype = "dtype" in inspect.signature(own).parameters
            return own(batch_size=batch_size, **({"dtype": dtype} if takes_dtype else {}))
        if hasattr(self._func, "initial_state"):
            return self._func.initial_state(batch_size)

        def zeros(size: Any) -> tf.Tensor:
            return tf.zeros([batch_size, *tf.TensorShape(size)], dtype)

        return tf.nest.map_structure(zeros, self.state_size)

    def zero_state(self, batch_size: Any, dtype: Any = None) -> Any:
        return self.get_initial_state(None, batch_size, dtype)

    def initial_state(self, batch_size: Any, dtype: Any = None) -> Any:
        return self.get_initial_state(None, batch_size, dtype)

    def clone(self, *, share: bool | None = None) -> Any:
        """As for any template. A template that it wraps is cloned with it, and a cell object can only be shared."""
        if isinstance(self._func, Template):
            return fresh_twin(self, self._func.clone(share=share))
        if not (inspect.isroutine(self._func) or share):
            raise refusal(
                self.name,
                "a clone would share the cell's own weights. Wrap a new cell instead, or a function that makes the "
                "cell with once(lambda: ...). To share them, write clone(share=True).",
            )
        return super().clone(share=share)


def _runs_cells(layer: Any) -> bool:
    return hasattr(layer, "cell") or hasattr(layer, "cells")


class _Autocast(Plugin):
    """Under a recurrent layer with mixed precision, a function's own variables read as a Keras cell's weights do."""

    is_inherited = needs_python = True

    def __init__(self) -> None:
        self._weights: dict[VariableEntry, Any] = {}

    def hand_out(self, call: Call, entry: VariableEntry, value: Any) -> Any:
        is_own = value is entry.value and not entry.folders and keras_state.watch_layers(WATCHER) is call.layer
        if not (is_own and _runs_cells(call.layer) and value.dtype == call.layer.dtype and keras_hosts.can_wrap(value)):
            return value
        if entry not in self._weights:
            self._weights[entry] = keras_hosts.autocast(call.layer, value, entry.path)
        return self._weights[entry]
