"""Library functions that run the user's code once for many turns, outside any `tf.while_loop`."""

from types import FrameType

from .libraries import KERAS_PACKAGES


def is_rnn_loop(frame: FrameType) -> bool:
    """Whether this is the function that runs a cell once to learn its shapes, and then in a `tf.while_loop`."""
    is_rnn = frame.f_code.co_name == "rnn" and str(frame.f_globals.get("__name__")).startswith(KERAS_PACKAGES)
    return is_rnn and not frame.f_locals.get("unroll", True)


def is_vectorizing(frame: FrameType) -> bool:
    """`tf.vectorized_map` traces one turn into the current graph, and then makes other ops for all turns."""
    return frame.f_code.co_name == "_pfor_impl"
