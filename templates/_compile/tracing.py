"""Makes `tf.function`s of a template."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from .._compat.tf.tf_boxes import Boxed
from .._compat.tf.tf_shapes import SizeWatch
from .._compat.tf.tf_tracing import PassesThrough, unconverted
from .._engine.run import run
from .._keras.losses import KeepsLosses, LatestLosses
from .._state.store import HasStore
from . import nests

# Calls a template with arguments and keyword arguments, in a trace.
Body = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class NeedsSizes(PassesThrough):
    """No graph can be traced for unknown sizes, or it might be wrong for some. The message says why."""


def body_of(template: HasStore) -> Body:
    """What goes into a graph. Its outputs are the result, and then the losses that layers added."""

    def body(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = run(template, template._func, args, kwargs, KeepsLosses())
        return result, *template._store.part(LatestLosses).terms()

    return body


def for_any_size(body: Body) -> Body:
    """The same for inputs of unknown sizes. It raises `NeedsSizes` unless one graph can serve them all."""

    def watched(*arguments: Any) -> Any:
        arguments = nests.map_leaves(lambda _, leaf: leaf.value if type(leaf) is Boxed else leaf, arguments)
        watch, parts = SizeWatch(), tf.nest.flatten(nests.leaves(arguments), expand_composites=True)
        try:
            with watch.watching([part for part in parts if isinstance(part, tf.Tensor)]):
                outputs = body(*arguments)
        except Exception as error:  # If the unknown sizes are not its cause, the trace for fixed ones raises it too.
            raise NeedsSizes(f"tracing with them raised {type(error).__name__}") from None
        if reader := watch.reader():
            raise NeedsSizes(f"{reader} reads one of them from a static shape, where it is None")
        return outputs

    return watched


def function_of(body: Body, uses_xla: bool) -> Any:
    """A `tf.function` that takes the template's own arguments."""

    @unconverted
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return body(args, kwargs)

    return tf.function(compiled, jit_compile=uses_xla or None)


def concrete_function_of(body: Body, arguments: Any, specs: Sequence[tf.TensorSpec], uses_xla: bool = False) -> Any:
    """A graph for plain arguments like these, which takes their tensors as a flat list."""
    # The graph must not keep this call's tensors alive.
    frame = nests.with_inputs(arguments, specs)
    function = function_of(lambda inputs, _: body(*nests.with_inputs(frame, inputs)), uses_xla)
    return function.get_concrete_function(*specs)
