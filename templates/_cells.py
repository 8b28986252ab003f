"""`wrap_cell`: a template that still looks like an RNN cell."""

from __future__ import annotations

import inspect
from typing import Any

import tensorflow as tf

from ._compat import keras_layers, keras_state
from ._compat.tf_tracing import unconverted
from ._engine.run import WATCHER, run
from ._errors import refusal
from ._features.adoption import adopt
from ._features.cloning import fresh_twin
from ._template import Template, check_arguments


@unconverted
def wrap_cell(cell: Any, name: str | None = None, *, state_size: Any = None, output_size: Any = None) -> Cell:
    """A template around a Keras, TF1 or Sonnet cell, or a function `(inputs, state) -> (output, state)`.

    A function needs `state_size` if something asks it for its sizes or its initial state.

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


class Cell(Template[..., Any], hidden=["_sizes"]):
    """What `wrap_cell` returns. It has the sizes and initial state of a cell, and passes on other attributes."""

    _COPIED = ("_sizes",)
    _func: Any
    _sizes: tuple[Any, Any] = (None, None)

    def __call__(self, /, inputs: Any, states: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._store.built:
            adopt(self._store, self._func)
        has_dropout = getattr(self._func, "dropout", 0) or getattr(self._func, "recurrent_dropout", 0)
        if has_dropout and getattr(keras_state.watch_layers(WATCHER), "cell", None) is self:
            raise refusal(
                self.name,
                "keras.layers.RNN renews dropout masks only in cells of its own. Give it the Keras cell itself.",
            )
        if not keras_layers.kind_of(type(self._func)):
            kwargs = {**keras_state.training_argument(self._func), **kwargs}
            size = self._sizes[0]
            if size is not None and not tf.nest.is_nested(size) and tf.nest.is_nested(states):
                # `keras.layers.RNN` passes a list even of one state.
                output, state = run(self, self._func, (inputs, *states, *args), kwargs)
                return output, type(states)([state]) if type(states) in (list, tuple) else [state]
        return run(self, self._func, (inputs, states, *args), kwargs)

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
        return getattr(self._func, "compute_dtype", tf.keras.backend.floatx())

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
        sizes = (self._sizes[1], getattr(self._func, "output_size", None))
        # As in Keras, the output is like the first state unless the cell says otherwise.
        return next((size for size in sizes if size is not None), None) or tf.nest.flatten(self.state_size)[0]

    def get_initial_state(self, inputs: Any = None, batch_size: Any = None, dtype: Any = None) -> Any:
        """The cell's own initial state, by whichever method it has; zeros if it has none."""
        if batch_size is None and inputs is not None:
            batch_size = tf.shape(tf.nest.flatten(inputs)[0])[0]
        dtype = dtype or (tf.float32 if inputs is None else tf.nest.flatten(inputs)[0].dtype)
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
