"""Matches instructions with calls in the source. Python 3.10 has no columns, so there it goes by their order."""

import ast
import collections
import dis
import functools
import inspect
import itertools
import re
import sys
from collections.abc import Container, Hashable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_COPIES_LOCALS = sys.version_info < (3, 13)
ANONYMOUS = {
    "<lambda>": ast.Lambda,
    "<listcomp>": ast.ListComp,
    "<setcomp>": ast.SetComp,
    "<dictcomp>": ast.DictComp,
    "<genexpr>": ast.GeneratorExp,
}


def is_call(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith(("CALL", "PRECALL")) and "INTRINSIC" not in instruction.opname


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    """Python 3.14 enters a `with` block by a call. That must not be a site, since places hold across versions."""
    found = list(dis.get_instructions(code))
    for index, before in enumerate(found[:-1], 1):
        if (before.opname, before.argrepr) == ("LOAD_SPECIAL", "__enter__"):
            found[index] = found[index]._replace(opname="BEFORE_WITH")
    return found


def is_inlined(node: ast.AST) -> bool:
    """Python 3.14 runs `tuple(generator)` and its kin as a loop, which has the position of the name."""
    is_builtin = getattr(getattr(node, "func", None), "id", "") in ("tuple", "list", "set", "frozenset", "all", "any")
    return sys.version_info >= (3, 14) and is_builtin and [*map(type, vars(node)["args"])] == [ast.GeneratorExp]


def runs_call(instruction: dis.Instruction, node: ast.AST) -> bool:
    return is_call(instruction) or (instruction.opname == "FOR_ITER" and is_inlined(node))


def lacks_columns(instruction: dis.Instruction) -> bool:
    """As under `python -X no_debug_ranges`."""
    positions = getattr(instruction, "positions", None)
    return is_call(instruction) and positions is not None and positions.end_col_offset is None


def locate_without_columns(code: CodeType, candidates: list[ast.AST]) -> dict[int, list[ast.AST]]:
    """Pairs the calls on each line with its call instructions. `code` was compiled from one of `candidates`."""
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    instructions = list(dis.get_instructions(code))
    found: dict[int, list[ast.AST]] = collections.defaultdict(list)
    for definition in _definitions_of(code, candidates):
        written = collections.defaultdict(list)
        for node in _evaluated_inside(definition):
            written[line_of_instruction(node)].append(node)
        for line, nodes in written.items():
            calls = [index for index, op in enumerate(instructions) if is_call(op) and lines[op.offset] == line]
            for index, call in _pairs(instructions, calls, nodes):
                found[instructions[index].offset].append(call)
    return dict(found)


def _pairs(instructions: list[dis.Instruction], calls: list[int], nodes: list[Any]) -> Iterator[tuple[int, ast.AST]]:
    # The compiler copies a short way to a `return` into each arm of the branches before it.
    while len(calls) > len(nodes) > 1 and (ending := _ending(instructions, calls[-1])):
        copies = [index for index in calls if _ending(instructions, index) == ending][len(nodes) - len(calls) - 1 :]
        if len(copies) < 2:
            break
        yield from ((index, nodes[-1]) for index in copies)
        calls, nodes = [index for index in calls if index not in copies], nodes[:-1]
    # It also repeats `while` tests and `finally` blocks.
    yield from zip(calls, itertools.cycle(nodes))


def _ending(instructions: list[dis.Instruction], start: int) -> list[tuple[str, Any]] | None:
    """The instructions from here to a `return`, if they are few enough to have been copied."""
    short = [(op.opname, op.arg) for op in instructions[start : start + 4]]
    return short[: short.index(("RETURN_VALUE", None)) + 1] if ("RETURN_VALUE", None) in short else None


def _definitions_of(code: CodeType, candidates: list[ast.AST]) -> Iterable[ast.AST]:
    if code.co_name not in ANONYMOUS:
        return [node for node in candidates if getattr(node, "name", None) == code.co_name][:1]
    nodes = [node for node in candidates if isinstance(node, ANONYMOUS[code.co_name])]
    return [node for node in nodes if _operands(_compiled(node, code.co_name)) == _operands(code)] or nodes[:1]


def line_of_instruction(node: Any) -> int:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return node.lineno
    is_method_call = not node.keywords and not any(isinstance(argument, ast.Starred) for argument in node.args)
    return (node.func.end_lineno or 0) if is_method_call else node.lineno


def _evaluated_inside(definition: ast.AST) -> Iterator[ast.expr]:
    parts: list[Any]
    if isinstance(definition, COMPREHENSIONS):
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
    if isinstance(node, COMPREHENSIONS):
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
    if isinstance(node, (ast.Call, *COMPREHENSIONS)):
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
        elif op.opname == "LOAD_CLOSURE" or str(op.argval).endswith(tuple(ANONYMOUS)):
            continue
        elif op.opname.startswith(("LOAD", "BINARY", "UNARY", "COMPARE")):
            operands.append(op.argrepr or op.opname)
    return operands


def local(frame: FrameType, name: str, default: Any = None) -> Any:
    """A name's value in a frame.

    Before Python 3.13 reading makes a copy of them all, which would keep alive what the function then deletes.
    """
    snapshot = frame.f_locals
    value = snapshot.get(name, default)
    # Not if the user has the copy too, nor under a debugger or a profiler, for which Python writes it back.
    is_ours = _COPIES_LOCALS and sys.getrefcount(snapshot) == 3 and not (sys.gettrace() or sys.getprofile())
    if is_ours and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        snapshot.clear()
    return value


def has_own_locals(code: CodeType) -> bool:
    """False if the function keeps that copy, as in `settings = locals()`. Reading its names would then change it."""
    if _COPIES_LOCALS and "locals" in code.co_names:
        return not _stores_locals(code)
    # Python 3.12 mixes up the name of a comprehension with the same one of a closure.
    return sys.version_info[:2] != (3, 12) or set(code.co_freevars).isdisjoint(code.co_varnames)


@functools.lru_cache(maxsize=256)
def _stores_locals(code: CodeType) -> bool:
    passed = ((), None, "fscope")  # AutoGraph writes `converted_call(locals, (), None, fscope)`.
    ops = [op for op in dis.get_instructions(code) if not is_call(op) and op.argval not in passed]
    return any(a.argval == "locals" and b.opname.startswith("STORE") for a, b in itertools.pairwise(ops))


def first_argument(frame: FrameType) -> Any:
    """The `self` of a method, whatever its name."""
    return local(frame, frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def fingerprint(code: CodeType, skipped_lines: Container[int]) -> list[Hashable]:
    """What code reads, computes and calls on each line. It is the same whatever was compiled along with it."""
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    found: dict[tuple[int, Hashable], None] = {}
    for op in dis.get_instructions(code):
        is_operation = op.opname.startswith(("BINARY", "UNARY", "INPLACE", "COMPARE", "IS_OP", "CONTAINS", "KW_NAMES"))
        if is_call(op):
            parts: Any = [getattr(getattr(op, "positions", None), "end_col_offset", None)]
        elif is_operation or "JUMP" in op.opname:
            parts = [(op.opname, op.argrepr)] if is_operation else re.findall("_IF_.*", op.opname)
        elif op.opname.startswith(("LOAD", "STORE", "RETURN_CONST")) and not isinstance(op.argval, CodeType):
            parts = [
                repr(part) for part in (op.argval if type(op.argval) is tuple else [op.argval]) if part is not None
            ]
        else:
            continue
        if (line := lines.get(op.offset)) and line not in skipped_lines:
            found.update(dict.fromkeys((line, part) for part in parts))
    return [*sorted(found, key=lambda pair: pair[0])]
