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
from collections.abc import Hashable, Iterator
from types import CodeType, FrameType
from typing import Any

from .._compat.bytecode import has_own_locals, instructions_of, is_call, lacks_columns, line_of_instruction
from .._compat.libraries import KERAS_PACKAGES, is_library
from .._compat.roles import role_of
from .._compat.tf import tf_tracing
from .._errors import PACKAGE, TemplateError
from .autograph import before_conversion, is_users_call, lambda_of, original_of
from .loops import Loop, loops_and_guards
from .source import Source, parse
from .syntax import function_around, guards_of, ways_to_pass_on
from .written_loops import loops_around

_LIBRARIES = ("tensorflow", *KERAS_PACKAGES)
_OURS = f"{PACKAGE}._"
# Sonnet has a decorator that makes one call eagerly and another in a graph.
_PASSING_ON = (_OURS, "sonnet.src.utils")
_ARM = re.compile(r"\b(?:if_(true|false)|(true|false)_fn)\b")


class SiteText(str):
    """A site's name or location, which leads back to the site. In a pickle it is plain text."""

    site: Site

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: Any) -> SiteText:
        return self


class Site:
    """A call in the user's code. Its `name` is empty if it is no call, or if the other mode has no such call."""

    is_blind = False  # Whether it cannot be matched with its site in the other mode, for want of source positions.
    has_own_locals = True  # Whether its frame's names can be read directly.
    statement = ""  # In place of a name: the text of a statement that runs code without a call, as `for` does.

    def __init__(self, name: str, location: str, source: Source, node: ast.AST | None = None) -> None:
        self.name, self.location, self.source = self._text(name), self._text(location), source
        self.node = node  # The call, or else its statement. None if there is no source.
        self.function = function_around(source, node) if node else None
        self.definition = node and next((n for n in source.ancestors(node) if isinstance(n, ast.FunctionDef)), None)
        self.loops: tuple[Loop, ...] = tuple(loops_around(source, node)) if node else ()
        self.guards = guards_of(source, node, self.function) if node else []  # The tests that decide whether it runs.
        if isinstance(node, ast.stmt):
            self.statement = self._text(source.describe_statement(node))

    def _text(self, text: str) -> str:
        found = SiteText(text)
        found.site = self
        return found if text else ""

    @property
    def line(self) -> int:
        """The line of its call instruction, which is the same with and without source."""
        is_call = isinstance(self.node, ast.Call)
        return line_of_instruction(self.node) if is_call else int(self.location.rpartition(":")[2])


class Code:
    """What is known of one code object."""

    def __init__(self, code: CodeType, namespace: dict[str, Any]) -> None:
        module = str(namespace.get("__name__"))
        self.generated = tf_tracing.conversion_of(code)
        self.is_library = module.partition(".")[0] in _LIBRARIES or module.startswith(_PASSING_ON)
        self.role = role_of(module, code.co_name)
        self.is_method = code.co_varnames[: code.co_argcount][:1] == ("self",) and not module.startswith(_OURS)
        self.is_notable = bool(not self.is_library or self.role or self.is_method)
        self.sites: dict[Hashable, Site] = {}
        self._is_users = not is_library(module)
        self._remembered = _remembered.get(code.co_filename)
        self._namespace = {"__name__": module, "__loader__": namespace.get("__loader__")}  # For a file in an archive.
        self._code = weakref.ref(code, functools.partial(known.pop, id(code)))

    @functools.cached_property
    def lines(self) -> list[str]:
        """The text of its file as it was compiled. Empty if that is not to be had."""
        code = self._code()
        assert code is not None
        cached = linecache.getlines(code.co_filename, self._namespace)
        if self.generated or not self._is_users:
            return cached
        linecache.checkcache(code.co_filename)
        texts = filter(None, (self._remembered, cached, linecache.getlines(code.co_filename, self._namespace)))
        return next((lines for lines in texts if parse("".join(lines)).is_source_of(code)), [])

    @functools.cached_property
    def _index(self) -> tuple[Source, list[dis.Instruction], dict[int, list[ast.AST]]]:
        code = self._code()
        assert code is not None
        source = parse("".join(self.lines))
        return source, instructions_of(code), source.locate(code)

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
        # One conversion may serve equal functions in several files.
        key = (frame.f_lasti, frame.f_globals.get("__file__")) if self.generated else frame.f_lasti
        if key in self.sites:
            return self.sites[key]
        op, nodes = self._running(frame)
        if len(nodes) > 1:
            return self._site_of(self._one_of(nodes, frame), frame)
        site = self._site_of(nodes[0] if nodes else None, frame)
        if is_call(op) and not nodes and not self.generated:
            code = frame.f_code
            digest = zlib.crc32(repr((code.co_code, code.co_names, getattr(op, "positions", None))).encode())
            site = Site(f"{code.co_name}@{code.co_firstlineno}: {digest:x}+{op.offset}", site.location, site.source)
        if not (self.lines or self.generated):
            site.loops, site.guards = loops_and_guards(frame.f_code, op.offset)
        site.has_own_locals = has_own_locals(frame.f_code)
        if not self._is_users:
            site.guards = []  # A library's layer takes the same branches whenever it is given the same arguments.
        site.is_blind |= bool(self._index[0].on_line) and lacks_columns(op)
        self.sites[key] = site
        return site

    def origin(self, frame: FrameType, offset: int, line: int) -> tuple[str, int, str] | None:
        """The user's file, line and function behind a line of generated code that an exception has passed."""
        source, instructions, nodes = self._index
        op = instructions[bisect.bisect(instructions, offset, key=lambda op: op.offset) - 1]
        calls = [node for node in nodes.get(op.offset, []) if vars(node)["lineno"] == line]
        site = self._site_of(calls[0] if calls else None, frame, line) if source.on_line else None
        if site is None or site.node is None:
            return None
        return site.location.rpartition(":")[0], vars(site.node)["lineno"], getattr(site.function, "name", "<lambda>")

    def _site_of(self, node: ast.AST | None, frame: FrameType, line: int | None = None) -> Site:
        source, file = self._index[0], frame.f_code.co_filename
        statement, is_lost = source.statement_at(line or frame.f_lineno), False
        if self.generated:
            written = parse("".join(describe(self.generated.code, frame.f_globals).lines))
            was_call = isinstance(node, ast.Call) and is_users_call(node)
            node = before_conversion(node, source, written, self.generated) if isinstance(node, ast.Call) else None
            origin = original_of(statement, written, self.generated) if statement else None
            statement = written.statement_at(vars(origin)["lineno"]) if origin else None
            source, file, own = _own_copy(self.generated.code, written, frame.f_globals)
            node, statement, is_lost = own.get(node, node), own.get(statement, statement), was_call and node is None
        if isinstance(node, ast.Call):
            return Site(source.describe(ways_to_pass_on(source, node)[0]), f"{file}:{node.lineno}", source, node)
        statement = statement and source.statement_at(statement.lineno)
        site = Site("", f"{file}:{statement.lineno}" if statement else _location(frame), source, statement)
        site.is_blind = is_lost
        return site


# By id, since hashing a code object hashes all of its contents.
known: dict[int, Code] = {}
# Each file that defines a template, as it was then.
_remembered: dict[str, list[str]] = {}


def describe(code: CodeType, namespace: dict[str, Any]) -> Code:
    return known.get(id(code)) or known.setdefault(id(code), Code(code, namespace))


def _own_copy(
    converted: CodeType, written: Source, namespace: dict[str, Any]
) -> tuple[Source, str, dict[ast.AST | None, Any]]:
    """The running function's source and file, if AutoGraph converted an equal one from another. With its nodes."""
    file = namespace.get("__file__")
    if isinstance(file, str) and file != converted.co_filename:
        source = parse("".join(_remembered.get(file) or linecache.getlines(file, namespace)))
        theirs, ours = (_nodes_of(converted, each) for each in (written, source))
        if ours and [*map(type, theirs)] == [*map(type, ours)]:
            return source, file, dict(zip(theirs, ours, strict=True))
    return written, converted.co_filename, {}


def _nodes_of(code: CodeType, source: Source) -> list[ast.AST]:
    around = (outer for node in source.on_line.get(code.co_firstlineno, ()) for outer in source.ancestors(node))
    definition = next((node for node in around if getattr(node, "name", None) == code.co_name), None)
    definition = lambda_of(code, source) if code.co_name == "<lambda>" else definition
    return list(ast.walk(definition)) if definition else []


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
def converting(function: Any, is_outermost: bool) -> Iterator[bool]:
    """Keeps AutoGraph to the code that was imported, since it reads the files again. Says whether it can convert."""
    code = getattr(function, "__code__", None)
    with contextlib.ExitStack() as stack:
        if isinstance(code, CodeType) and not (described := describe(code, function.__globals__)).is_library:
            if not described.lines:
                yield False
                return
            linecache.checkcache(file := code.co_filename)
            if linecache.getlines(file) != described.lines:
                # AutoGraph refreshes the cached text of any file that a module says is its own.
                stack.callback(function.__globals__.update, __file__=function.__globals__.get("__file__"))
                stack.callback(linecache.cache.pop, file, None)
                function.__globals__["__file__"] = f"{file} (as imported)"
                linecache.cache[file] = (0, None, described.lines, file)
        before = set(map(id, tf_tracing.converted_codes())) if is_outermost else None
        yield True
        for new in tf_tracing.converted_codes() if before is not None else ():
            if id(new) not in (before or ()) and not parse("".join(linecache.getlines(new.co_filename))).is_source_of(
                new
            ):
                tf_tracing.forget_conversion(new)
                raise TemplateError(
                    f"{new.co_filename} has been edited since it was imported, so a trace would run other code than an "
                    f"eager call of {new.co_name}. Reload that module, or start Python again."
                )


def _location(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
