"""Finds the call expression in the source that a bytecode instruction runs."""

from __future__ import annotations

import ast
import collections
import dis
import functools
import gc
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from ._tf import conversion_lock

_in_use: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ANONYMOUS = {
    "<lambda>": ast.Lambda,
    "<listcomp>": ast.ListComp,
    "<setcomp>": ast.SetComp,
    "<dictcomp>": ast.DictComp,
    "<genexpr>": ast.GeneratorExp,
}


class Source:
    """A parsed file."""

    def __init__(self, text: str) -> None:
        self.parents: dict[ast.AST, ast.AST] = {}
        self.on_line: dict[int, list[ast.AST]] = collections.defaultdict(list)
        self._ending_at: dict[tuple[int | None, int | None], ast.AST] = {}
        self._calls_of: dict[str, list[ast.Call]] = collections.defaultdict(list)
        self._descriptions: dict[ast.AST, str] = {}
        pending: list[tuple[ast.AST, str]] = [(_tree_of(text), "")]
        while pending:
            node, function = pending.pop()
            if isinstance(node, (ast.stmt, ast.expr)):
                self.on_line[node.lineno].append(node)
            if isinstance(node, (ast.Call, *_COMPREHENSIONS)):
                self._ending_at.setdefault((node.end_lineno, node.end_col_offset), node)
            if isinstance(node, ast.Call):
                self._calls_of[function].append(node)
            if isinstance(node, _DEFINITIONS):
                function = f"{function}.{node.name}"
            for child in reversed(list(ast.iter_child_nodes(node))):
                self.parents[child] = node
                pending.append((child, function))

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """The node and all that enclose it, innermost first."""
        yield node
        while node in self.parents:
            node = self.parents[node]
            yield node

    def nearest_under(self, outer: ast.AST, nodes: list[ast.AST]) -> list[ast.AST]:
        chains = {node: list(self.ancestors(node)) for node in nodes}
        depths = {node: chain.index(outer) for node, chain in chains.items() if outer in chain}
        return [node for node, depth in depths.items() if depth == min(depths.values())]

    def describe(self, call: ast.Call) -> str:
        """Text that tells a call from all others in the file, and survives moving it."""
        if call not in self._descriptions:
            names = [node.name for node in self.ancestors(call) if isinstance(node, _DEFINITIONS)]
            function = "".join(f".{name}" for name in reversed(names))
            seen: collections.Counter[str] = collections.Counter()
            for other in self._calls_of[function]:
                # Python versions differ in the spaces, brackets and quotes that they print.
                text = re.sub(r"""[\s()'"]""", "", ast.unparse(other))
                self._descriptions[other] = f"{function}: {text} #{seen[text]}"
                seen[text] += 1
        return self._descriptions[call]

    def locate(self, code: CodeType) -> dict[int, list[ast.AST]]:
        """The expression behind each call instruction of `code`, by offset.

        There are several only on Python 3.10, where equal lambdas on one line share their code.
        """
        calls = [op for op in dis.get_instructions(code) if is_call(op)]
        if sys.version_info >= (3, 11):
            ends = {op.offset: (at.end_lineno, at.end_col_offset) for op in calls if (at := op.positions)}
            return {offset: [self._ending_at[end]] for offset, end in ends.items() if end in self._ending_at}
        else:
            return self._locate_without_columns(code, calls)

    def _locate_without_columns(self, code: CodeType, calls: list[dis.Instruction]) -> dict[int, list[ast.AST]]:
        """Pairs the calls on each line with its call instructions, in order of evaluation."""
        lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
        found: dict[int, list[ast.AST]] = collections.defaultdict(list)
        for definition in self._definitions_of(code):
            written = collections.defaultdict(list)
            for node in _evaluated_inside(definition):
                written[_line_of_instruction(node)].append(node)
            passed: collections.Counter[int | None] = collections.Counter()
            for op in calls:
                line = lines[op.offset]
                if line in written:
                    # The compiler repeats `while` tests and `finally` blocks.
                    found[op.offset].append(written[line][passed[line] % len(written[line])])
                    passed[line] += 1
        return dict(found)

    def _definitions_of(self, code: CodeType) -> Sequence[ast.AST]:
        starting = self.on_line[code.co_firstlineno]
        if code.co_name in _ANONYMOUS:
            nodes = [node for node in starting if isinstance(node, _ANONYMOUS[code.co_name])]
            alike = [node for node in nodes if _operands(_compiled(node, code.co_name)) == _operands(code)]
            return alike or nodes[:1]
        around = (outer for node in starting for outer in self.ancestors(node))
        return [node for node in around if isinstance(node, _DEFINITIONS) and node.name == code.co_name][:1]


@functools.lru_cache(maxsize=64)
def parse(text: str) -> Source:
    """The one `Source` of this text, in every thread: a node means nothing in another tree."""
    with conversion_lock:
        return _in_use.get(text) or _in_use.setdefault(text, Source(text))


def _tree_of(text: str) -> ast.AST:
    # Python 3.11 fails if a garbage collection lets another thread parse meanwhile. The lock keeps AutoGraph out.
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        return ast.parse(text)
    except SyntaxError:  # The file was edited after Python read it.
        return ast.parse("")
    finally:
        if was_enabled:
            gc.enable()


def is_call(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith(("CALL", "PRECALL")) and "INTRINSIC" not in instruction.opname


def _line_of_instruction(node: ast.expr) -> int | None:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return node.lineno
    is_method_call = not node.keywords and not any(isinstance(argument, ast.Starred) for argument in node.args)
    return node.func.end_lineno if is_method_call else node.lineno


def _evaluated_inside(definition: ast.AST) -> Iterator[ast.expr]:
    parts: list[Any]
    if isinstance(definition, _COMPREHENSIONS):
        parts = [part for loop in definition.generators for part in (loop.iter, *loop.ifs)][1:]
        parts += [definition.key, definition.value] if isinstance(definition, ast.DictComp) else [definition.elt]
    else:
        body = vars(definition)["body"]
        parts = body if isinstance(body, list) else [body]
    for part in parts:
        yield from _evaluated(part)


def _evaluated(node: ast.AST) -> Iterator[ast.expr]:
    """The calls that the enclosing code runs for `node`, in order. A comprehension is a call."""
    parts: list[ast.AST | None]
    if isinstance(node, _COMPREHENSIONS):
        parts = [node.generators[0].iter]
    elif isinstance(node, (ast.Lambda, ast.FunctionDef)):
        parts = [*getattr(node, "decorator_list", ()), node.args]
    elif isinstance(node, ast.Dict):
        parts = [part for pair in zip(node.keys, node.values, strict=True) for part in pair]
    elif isinstance(node, ast.Assign):
        parts = [node.value, *node.targets]
    else:
        parts = list(ast.iter_child_nodes(node))
    for part in filter(None, parts):
        yield from _evaluated(part)
    if isinstance(node, (ast.Call, *_COMPREHENSIONS)):
        yield node


def _compiled(node: Any, name: str) -> CodeType:
    constants = compile(ast.Expression(node), "", "eval").co_consts
    return next(value for value in constants if isinstance(value, CodeType) and value.co_name == name)


def _operands(code: CodeType) -> list[object]:
    """What code reads and computes, whether its names are globals or come from a closure."""
    operands: list[object] = [code.co_varnames[: code.co_argcount]]
    for op in dis.get_instructions(code):
        if isinstance(op.argval, CodeType):
            operands.append(_operands(op.argval))
        elif op.opname == "LOAD_CLOSURE" or str(op.argval).endswith(tuple(_ANONYMOUS)):
            continue
        elif op.opname.startswith(("LOAD", "BINARY", "UNARY", "COMPARE")):
            operands.append(op.argrepr or op.opname)
    return operands
