"""Names the call that a frame is making, alike for plain and AutoGraph-converted code."""

from __future__ import annotations

import ast
import bisect
import contextlib
import dis
import functools
import linecache
import re
import weakref
import zlib
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .._compat import tf_tracing
from .._compat.bytecode import is_call
from .._compat.roles import KERAS_PACKAGES, role_of
from .._errors import PACKAGE, TemplateError
from .conversions import before_conversion
from .source import Source, parse

_LIBRARIES = ("tensorflow", *KERAS_PACKAGES)
_OURS = f"{PACKAGE}._"
# Sonnet has a decorator that makes one call eagerly and another in a graph.
_PASSING_ON = (_OURS, "sonnet.src.utils")
_ARM = re.compile(r"\b(?:if_(true|false)|(true|false)_fn)\b")


class Site(NamedTuple):
    """A call in the user's code. Its `name` is empty if the other mode has no such call."""

    name: str
    location: str
    in_tensor_loop: bool = False


class Code:
    """What is known of one code object."""

    def __init__(self, code: CodeType, namespace: dict[str, Any]) -> None:
        module = str(namespace.get("__name__"))
        self.generated = tf_tracing.conversion_of(code)
        self.is_library = module.partition(".")[0] in _LIBRARIES or module.startswith(_PASSING_ON)
        self.role = role_of(module, code.co_name)
        self.is_method = code.co_varnames[: code.co_argcount][:1] == ("self",) and not module.startswith(_OURS)
        self.is_notable = bool(not self.is_library or self.role or self.is_method)
        self.sites: dict[int, Site] = {}
        file = code.co_filename
        self.lines = [] if self.is_library else _remembered.get(file) or linecache.getlines(file, namespace)
        self._code = weakref.ref(code, functools.partial(known.pop, id(code)))

    @functools.cached_property
    def _index(self) -> tuple[Source, list[dis.Instruction], dict[int, list[ast.AST]]]:
        code = self._code()
        assert code is not None
        source = parse("".join(linecache.getlines(code.co_filename) if self.is_library else self.lines))
        return source, list(dis.get_instructions(code)), source.locate(code)

    def _running(self, frame: FrameType) -> tuple[dis.Instruction, list[ast.AST]]:
        _, instructions, nodes = self._index
        op = instructions[bisect.bisect(instructions, frame.f_lasti, key=lambda op: op.offset) - 1]
        return op, nodes.get(op.offset, [])

    def _one_of(self, twins: list[ast.AST], frame: FrameType) -> ast.AST:
        """Python 3.10 gives equal lambdas on one line the same code. Tell them apart by their callers."""
        source, arm, caller = self._index[0], None, frame.f_back
        while len(twins) > 1 and caller:
            code = describe(caller.f_code, caller.f_globals)
            nodes = code._running(caller)[1] if code.is_library or code._index[0] is source else []
            if code.is_library:
                arms = {"".join(found) for node in nodes for found in _ARM.findall(ast.unparse(node))}
                arm = arms.pop() if arm is None and len(arms) == 1 else arm
            elif nodes and (nearest := source.nearest_under(code._one_of(nodes, caller), twins)):
                twins = [nearest[arm == "false"]] if arm and len(nearest) == 2 else nearest
                break
            caller = caller.f_back
        if len(twins) > 1:
            raise TemplateError(
                f"Python 3.10 cannot tell apart the equal lambdas at {_location(frame)}, and they make variables. "
                "Put each in a statement of its own."
            )
        return twins[0]

    def site(self, frame: FrameType) -> Site:
        op, nodes = self._running(frame)
        if len(nodes) > 1:
            return self._site_of(self._one_of(nodes, frame), frame)
        site = self._site_of(nodes[0], frame) if nodes else Site("", _location(frame))
        if is_call(op) and not nodes and not self.generated:
            code = frame.f_code
            digest = zlib.crc32(repr((code.co_code, code.co_names, getattr(op, "positions", None))).encode())
            site = site._replace(name=f"{code.co_name}@{code.co_firstlineno}: {digest:x}+{op.offset}")
        self.sites[frame.f_lasti] = site
        return site

    def _site_of(self, node: ast.AST, frame: FrameType) -> Site:
        source, file = self._index[0], frame.f_code.co_filename
        if self.generated and isinstance(node, ast.Call):
            original = self.generated.code
            written = parse("".join(describe(original, frame.f_globals).lines))
            node = before_conversion(node, source, written, self.generated) or ast.Pass()
            source, file = written, original.co_filename
        if not isinstance(node, ast.Call):
            return Site("", _location(frame))
        return Site(source.describe(node), f"{file}:{node.lineno}", _in_tensor_loop(node, source))


# By id, since hashing a code object hashes all of its contents.
known: dict[int, Code] = {}
# Each file that defines a template, as it was then.
_remembered: dict[str, list[str]] = {}


def describe(code: CodeType, namespace: dict[str, Any]) -> Code:
    return known.get(id(code)) or known.setdefault(id(code), Code(code, namespace))


def remember_source(function: Any, in_a_call: bool) -> None:
    """Reads a function's file while it still matches the code."""
    code = getattr(function, "__code__", None)
    if isinstance(code, CodeType) and id(code) not in known:
        # A function made during a call is as old as the code around it, however the file reads now.
        if not (in_a_call and code.co_filename in _remembered):
            linecache.checkcache(code.co_filename)
            _remembered[code.co_filename] = linecache.getlines(code.co_filename, function.__globals__)
        describe(code, function.__globals__)


@contextlib.contextmanager
def remembered_source(function: Any) -> Iterator[None]:
    """Shows AutoGraph the function's file as it was, if it has been edited or deleted since."""
    code = getattr(function, "__code__", None)
    if isinstance(code, CodeType) and (lines := describe(code, function.__globals__).lines):
        file = code.co_filename
        linecache.checkcache(file)
        if linecache.getlines(file) != lines:
            linecache.cache[file] = (0, None, lines, file)
            try:
                yield
            finally:
                linecache.cache.pop(file, None)
            return
    yield


def _location(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _in_tensor_loop(call: ast.Call, source: Source) -> bool:
    inner: ast.AST = call
    for node in source.ancestors(call):
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            break
        if isinstance(node, ast.For) and inner in node.body and ast.unparse(node.iter).startswith("tf.range("):
            return True
        inner = node
    return False
