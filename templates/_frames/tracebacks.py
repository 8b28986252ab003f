"""Shows the user's own lines in a traceback, in place of the code that AutoGraph generated from them.

AutoGraph does that by raising another exception, which may have another type. This changes only the traceback.
"""

import ast
import sys
import traceback
from types import FrameType, TracebackType

import tensorflow as tf

from .._compat.tf.tf_tracing import AUTOGRAPH_PACKAGE
from .._errors import PACKAGE
from .sites import describe


def readable(inner: TracebackType | None, caller: FrameType | None) -> TracebackType | None:
    """The traceback of an error in a traced call. It starts with the converted frames around `caller`."""
    outer = traceback.walk_stack(caller) if caller else ()
    entries = [(frame, frame.f_lasti, line) for frame, line in outer if _is_generated(frame)][::-1]
    while inner:
        entries.append((inner.tb_frame, inner.tb_lasti, inner.tb_lineno))
        inner = inner.tb_next
    result, shown = None, None
    for frame, offset, line in reversed(entries):
        if _is_generated(frame) and (origin := describe(frame.f_code, frame.f_globals).origin(frame, offset, line)):
            # AutoGraph makes several functions of one, and these may be on the same line.
            if origin != shown:
                result = TracebackType(result, stand_in := _frame_at(*origin, frame), stand_in.f_lasti, origin[1])
            shown = origin
        elif result is None or not _is_hidden(frame):
            result = TracebackType(result, frame, offset, line)
    return result


def _is_generated(frame: FrameType) -> bool:
    return describe(frame.f_code, frame.f_globals).generated is not None


def _is_hidden(frame: FrameType) -> bool:
    is_plumbing = str(frame.f_globals.get("__name__")).startswith((f"{PACKAGE}._", AUTOGRAPH_PACKAGE))
    return is_plumbing and tf.debugging.is_traceback_filtering_enabled()


def _frame_at(file: str, line: int, function: str, like: FrameType) -> FrameType:
    """Python has no constructor for frames, so this runs one line that returns its own. It has no columns to mark."""
    tree = ast.parse("own_frame()", mode="eval")
    for node in ast.walk(tree.body):
        vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
    code = compile(tree, file, "eval").replace(co_name=function)
    return eval(code, {"own_frame": sys._getframe, "__name__": like.f_globals.get("__name__")}, dict(like.f_locals))
