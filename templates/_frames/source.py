"""Finds the call expression in the source that a bytecode instruction runs."""

from __future__ import annotations
import __future__

import ast
import collections
import functools
import gc
import re
import sys
import warnings
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any

from .._compat import bytecode
from .._compat.tf.tf_tracing import conversion_lock

_in_use: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Source:
    """A parsed file."""

    def __init__(self, text: str) -> None:
        self.continued_lines = [number for number, line in enumerate(text.split("\n"), 1) if line.endswith("\\")]
        self.parents: dict[ast.AST, ast.AST] = {}
        self.on_line: dict[int, list[ast.AST]] = collections.defaultdict(list)
        self._ending_at: dict[tuple[int | None, int | None], ast.AST] = {}
        self._calls_of: dict[str, list[ast.Call]] = collections.defaultdict(list)
        self._descriptions: dict[ast.AST, str] = {}
        self._tree, self._compiled = _tree_of(text), dict[int, list[CodeType]]()
        pending: list[tuple[ast.AST, str]] = [(self._tree, "")]
        while pending:
            node, function = pending.pop()
            if isinstance(node, (ast.stmt, ast.expr)):
                self.on_line[node.lineno].append(node)
            if isinstance(node, (ast.Call, *bytecode.COMPREHENSIONS)):
                self._ending_at.setdefault((node.end_lineno, node.end_col_offset), node)
            if isinstance(node, ast.Call):
                self._calls_of[function].append(node)
                if bytecode.is_inlined(node):
                    self._ending_at[node.func.end_lineno, node.func.end_col_offset] = node
            if isinstance(node, _DEFINITIONS):
                function = f"{function}.{node.name}"
            for child in reversed(list(ast.iter_child_nodes(node))):
                self.parents[child] = node
                pending.append((child, function))

    def is_source_of(self, code: CodeType) -> bool:
        """Whether compiling the text gives that code. It does not after an edit, or if the file is another."""
        flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        if flags not in self._compiled:
            self._compiled[flags] = _codes_of(self._tree, flags)
        start = (code.co_name, code.co_firstlineno)
        others = [other for other in self._compiled[flags] if (other.co_name, other.co_firstlineno) == start]
        prints = (bytecode.fingerprint(other, self._asserting_lines) for other in others)
        inner = (value for value in code.co_consts if isinstance(value, CodeType))
        return code in others or (
            bytecode.fingerprint(code, self._asserting_lines) in prints
            and all(each.co_firstlineno in self._asserting_lines or self.is_source_of(each) for each in inner)
        )

    @functools.cached_property
    def _asserting_lines(self) -> set[int]:
        """Pytest compiles other code for these."""
        nodes = (node for node in self.parents if isinstance(node, ast.Assert))
        return {line for node in nodes for line in range(node.lineno, (node.end_lineno or 0) + 1)}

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
                text = _plain_text(other)
                self._descriptions[other] = f"{function}: {text} #{seen[text]}"
                seen[text] += 1
        return self._descriptions[call]

    def statement_at(self, line: int) -> ast.stmt | None:
        around = (outer for node in self.on_line.get(line, ())[:1] for outer in self.ancestors(node))
        return next((node for node in around if isinstance(node, ast.stmt)), None)

    def describe_statement(self, statement: ast.stmt) -> str:
        """Like `describe`, by its first line, since the lines under that may change."""
        around = next((node for node in self.ancestors(statement) if isinstance(node, _DEFINITIONS)), statement)
        peers = [node for node in ast.walk(around) if type(node) is type(statement)]
        texts = [_plain_text(node, first_line=True) for node in peers[: peers.index(statement) + 1]]
        return f"{texts[-1]} #{texts.count(texts[-1]) - 1}"

    def locate(self, code: CodeType) -> dict[int, list[ast.AST]]:
        """The expression behind each call instruction of `code`, by offset.

        There are several only on Python 3.10, where equal lambdas on one line share their code.
        """
        if sys.version_info >= (3, 11):
            ends = [
                (op, (at.end_lineno, at.end_col_offset))
                for op in bytecode.instructions_of(code)
                if (at := op.positions)
            ]
            found = ((op, self._ending_at[end]) for op, end in ends if end in self._ending_at)
            return {op.offset: [node] for op, node in found if bytecode.runs_call(op, node)}
        else:
            candidates = self.on_line[code.co_firstlineno]
            if code.co_name not in bytecode.ANONYMOUS:
                candidates = [outer for node in candidates for outer in self.ancestors(node)]
            return bytecode.locate_without_columns(code, candidates)


def _plain_text(node: ast.AST, first_line: bool = False) -> str:
    """Python versions differ in the spaces, brackets and quotes that they print."""
    text = ast.unparse(node)
    return re.sub(r"""[\s()'"]""", "", text.partition("\n")[0] if first_line else text)


@functools.lru_cache(maxsize=64)
def parse(text: str) -> Source:
    """The one `Source` of this text, in every thread: a node means nothing in another tree."""
    with conversion_lock:
        return _in_use.get(text) or _in_use.setdefault(text, Source(text))


def _codes_of(tree: Any, flags: int) -> list[CodeType]:
    try:
        with conversion_lock, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            codes = [compile(tree, "", "exec", flags, dont_inherit=True)]
    except SyntaxError:
        return []
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return codes


def _tree_of(text: str) -> ast.AST:
    # Python 3.11 fails if a garbage collection lets another thread parse meanwhile. The lock keeps AutoGraph out.
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        with warnings.catch_warnings():  # Python warned when it compiled the file. Now a filter might make that fail.
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except SyntaxError:  # The file was edited after Python read it.
        return ast.parse("")
    finally:
        if was_enabled:
            gc.enable()
