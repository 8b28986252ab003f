"""Leads from a call in the code that AutoGraph generated back to the call that the user wrote."""

import ast
import operator
from types import CodeType

from .._compat.tf import tf_tracing
from .source import Source


def before_conversion(
    call: ast.Call, generated: Source, written: Source, conversion: tf_tracing.Conversion
) -> ast.Call | None:
    """The call that AutoGraph rewrote into `call`: in the same statement, to the same name."""
    callee = _callee(call)
    statement = next(node for node in generated.ancestors(call) if isinstance(node, ast.stmt))
    original = original_of(statement, written, conversion)
    if callee is None or original is None:
        return None
    rank = _calls_to(callee, statement).index(call)
    candidates = _calls_to(callee, original)
    return candidates[min(rank, len(candidates) - 1)] if candidates else None


def is_users_call(call: ast.Call) -> bool:
    """Whether a generated call stands for one in the source. AutoGraph also adds some for a `super()` and the like."""
    return _operator(call) == "converted_call" and _callee(call) not in ("dict", "tuple")


def _shift(written: Source, conversion: tf_tracing.Conversion) -> tuple[int, int]:
    """Under `functools.wraps`, AutoGraph counts lines and columns from the wrapped function's start."""
    starting = (outer for node in written.on_line[conversion.code.co_firstlineno] for outer in written.ancestors(node))
    definition = next((node for node in starting if isinstance(node, ast.FunctionDef)), None)
    if definition is None or not conversion.origins:
        return 0, 0
    line, column = min(conversion.origins.values())
    return definition.lineno - line, definition.col_offset - column


def lambda_of(code: CodeType, source: Source) -> ast.AST | None:
    """AutoGraph converts a lambda only if its parameters tell it from its neighbours."""
    names = list(code.co_varnames[: code.co_argcount])
    lambdas = (node for node in source.on_line.get(code.co_firstlineno, ()) if isinstance(node, ast.Lambda))
    return next((node for node in lambdas if [arg.arg for arg in node.args.args] == names), None)


def original_of(statement: ast.AST, written: Source, conversion: tf_tracing.Conversion) -> ast.AST | None:
    code = conversion.code
    if code.co_name == "<lambda>":
        return lambda_of(code, written)
    if (origin := conversion.origins.get(vars(statement)["lineno"])) is None:
        return None
    line, column = map(operator.add, origin, _shift(written, conversion))
    # AutoGraph joins the lines that end in a backslash before it counts.
    for joined in written.continued_lines:
        line += code.co_firstlineno <= joined < line
    nodes = [node for node in written.on_line[line] if vars(node)["col_offset"] <= column] or written.on_line[line]
    return next(
        (outer for node in nodes[-1:] for outer in written.ancestors(node) if isinstance(outer, ast.stmt)), None
    )


def _calls_to(callee: str, node: ast.AST) -> list[ast.Call]:
    """The calls to one name in a statement, without those in the statements under it."""
    calls = [node] if isinstance(node, ast.Call) and _callee(node) == callee else []
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            calls += _calls_to(callee, child)
    return calls


def _callee(call: ast.Call) -> str | None:
    """The last name of what is called; None for AutoGraph's own operators."""
    function = call.func
    if _operator(call) == "converted_call":
        function = call.args[0]
    elif _operator(call):
        return None
    while isinstance(function, ast.Call) and _operator(function) == "ld":
        function = function.args[0]
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def _operator(call: ast.Call) -> str | None:
    function = call.func
    is_operator = isinstance(function, ast.Attribute) and getattr(function.value, "id", None) == "ag__"
    return vars(function)["attr"] if is_operator else None
