"""Reads one call in the source as digests of its parts, by which a checkpoint knows it after an edit."""

from __future__ import annotations

import ast
import base64
import collections
import functools
import hashlib
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..._frames.source import Source
from ..._frames.syntax import last_name, own_nodes


def digest(*parts: object) -> str:
    """Five characters for some text, or none for no text. Saved files depend on this function."""
    hashed = hashlib.blake2s(ascii(parts).encode(), digest_size=6).digest()
    return base64.urlsafe_b64encode(hashed).decode()[:5] if any(parts) else ""


class Step(NamedTuple):
    """One call on the way to a variable, as digests of its parts. An edit seldom changes them all."""

    function: str  # The name of the function that it is in.
    branch: str  # The tests and arms that it is under.
    target: str  # What its statement assigns to.
    context: str  # What its statement does with the result.
    callee: str
    text: str
    shape: str  # Its text without the names of Python's variables.
    twin: str  # How many calls before it in the function have the same statement, if any have.

    @property
    def statement(self) -> tuple[str, str, str]:
        return self.target, self.context, self.text


@functools.lru_cache(maxsize=256)
def steps_in(source: Source, body: ast.AST) -> dict[ast.AST, Step]:
    """Each call and `for` statement of a function, whether it has run or not."""
    steps: dict[ast.AST, Step] = {}
    seen: collections.Counter[tuple[str, str, str]] = collections.Counter()
    for node in own_nodes(body, (ast.FunctionDef,)):
        if isinstance(node, (ast.Call, ast.For)):
            step = read_step(source, node)
            steps[node] = step._replace(twin=str(seen[step.statement] or ""))
            seen[step.statement] += 1
    return steps


@functools.lru_cache(maxsize=16)
def functions_in(source: Source) -> dict[str, ast.AST]:
    """By what a step has for its function."""
    return {_function(source, node): node for node in source.parents if isinstance(node, ast.FunctionDef)}


def _function(source: Source, node: ast.AST) -> str:
    return digest(*(n.name for n in source.ancestors(node) if isinstance(n, (ast.FunctionDef, ast.ClassDef))))


def _text(node: ast.AST | None) -> str:
    """Python versions differ in the spaces, brackets and quotes that they print."""
    return re.sub(r"""[\s()'"]""", "", ast.unparse(node)) if node else ""


def read_step(source: Source, node: ast.AST) -> Step:
    branch: list[object] = []
    target: list[str] = []
    context: list[str] = []
    is_in_statement = not isinstance(node, ast.stmt)
    for inner, outer in itertools.pairwise(source.ancestors(node)):
        if isinstance(outer, ast.FunctionDef):
            break
        if isinstance(outer, (ast.If, ast.IfExp)) and inner is not outer.test:
            branch += [_text(outer.test), inner in outer.body if isinstance(outer, ast.If) else inner is outer.body]
        elif isinstance(outer, (ast.match_case, ast.ExceptHandler)):
            branch.append("case" + _text(outer.pattern if isinstance(outer, ast.match_case) else outer.type))
        elif is_in_statement:
            target += _targets(source, inner, outer)
            context += _uses(inner, outer)
        is_in_statement &= not isinstance(outer, ast.stmt)
    whole = node.iter if isinstance(node, ast.For) else node
    if isinstance(whole, ast.stmt):
        whole = ast.Constant(type(whole).__name__)
    callee = _text(whole.func) if isinstance(whole, ast.Call) else ""
    while isinstance(around := source.parents.get(whole), ast.Call) and around.func is whole:
        whole = around  # What `once(...)(x)` is called with tells it from others too.
    return Step(
        function=_function(source, node),
        branch=digest(*branch),
        target=digest(*target),
        context=digest(*context),
        callee=digest(callee),
        text=digest(_text(whole)),
        shape=digest(*_without_names(whole)),
        twin="",
    )


def _targets(source: Source, inner: ast.AST, outer: ast.AST) -> list[str]:
    """The names, keywords and keys that `outer` gives to the value of `inner`."""
    around = source.parents.get(outer)
    if isinstance(outer, ast.Tuple) and isinstance(around, ast.Assign) and (names := _unpacked(around)):
        return [_text(names[outer.elts.index(inner)])] if outer is around.value and inner in outer.elts else []
    if isinstance(outer, ast.Assign):
        return [] if _unpacked(outer) else [_text(target) for target in outer.targets]
    if isinstance(outer, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)):
        return [_text(outer.target)]
    if isinstance(outer, ast.Dict):
        return [_text(key) for key, value in zip(outer.keys, outer.values, strict=True) if value is inner]
    if isinstance(outer, ast.Call) and isinstance(around, ast.Expr) and inner is not outer.func:
        return [_text(outer.func), *(_text(other) for other in outer.args if isinstance(other, ast.Constant))]
    return [outer.arg or ""] if isinstance(outer, ast.keyword) else []


def _unpacked(statement: ast.Assign) -> list[ast.expr]:
    """`a` and `b` of `a, b = f(x), g(x)`."""
    names, values = getattr(statement.targets[0], "elts", []), statement.value
    return names if isinstance(values, ast.Tuple) and len(names) == len(values.elts) else []


def _uses(inner: ast.AST, outer: ast.AST) -> list[str]:
    """The function or operator that `outer` applies to `inner`, with the plain values that go in beside it."""
    if isinstance(outer, ast.Call):
        name = "call" if inner is outer.func else last_name(outer.func)
        others = outer.args
    elif isinstance(outer, ast.BinOp):
        name, others = type(outer.op).__name__, [outer.left, outer.right]
    else:
        return []
    return [name, *(_text(other) for other in others if isinstance(other, (ast.Name, ast.Constant)))]


def _without_names(node: ast.AST) -> Iterator[str]:
    for part in ast.walk(node):
        if isinstance(part, ast.Constant) and part.value != "":  # Some versions leave empty parts in an f-string.
            yield ascii(part.value)
        elif isinstance(part, (ast.Attribute, ast.keyword)):
            yield part.attr if isinstance(part, ast.Attribute) else part.arg or ""
