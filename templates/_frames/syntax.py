"""What the source says about one expression: what decides whether it runs, and what its value is computed from."""

import ast
import collections
import functools
from collections.abc import Callable, Iterable, Iterator

from .._compat.bytecode import COMPREHENSIONS
from .source import Source

FUNCTIONS = (ast.FunctionDef, ast.Lambda)
Function = ast.FunctionDef | ast.Lambda


def last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def texts_in(*nodes: ast.AST) -> set[str]:
    """The names and dotted names in some code."""
    parts = (part for node in nodes for part in ast.walk(node))
    return {ast.unparse(part) for part in parts if isinstance(part, (ast.Name, ast.Attribute))}


def function_around(source: Source, node: ast.AST) -> Function | None:
    return next((outer for outer in source.ancestors(node) if isinstance(outer, FUNCTIONS) and outer is not node), None)


def own_nodes(node: ast.AST, without: tuple[type, ...] = FUNCTIONS) -> Iterator[ast.AST]:
    """All under a node, without going into the functions that it defines."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, without):
            yield from own_nodes(child, without)


def parameters_of(function: Function) -> list[str]:
    every = function.args
    return [arg.arg for arg in (*every.posonlyargs, *every.args, every.vararg, *every.kwonlyargs, every.kwarg) if arg]


@functools.lru_cache(maxsize=256)
def bindings_in(function: ast.AST) -> dict[str, list[ast.AST]]:
    """For each name, the expressions that a function assigns to it or stores in it."""
    found: dict[str, list[ast.AST]] = collections.defaultdict(list)
    for node in own_nodes(function):
        if isinstance(node, ast.FunctionDef):
            found[node.name].append(node)
        for target, value in stores_of(node):
            for name in _roots(target):
                found[name].append(value)
    return dict(found)


def stores_of(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """The targets and values of an assignment, a loop, or a call such as `items.append(value)`."""
    if isinstance(node, ast.Assign):
        yield from ((target, node.value) for target in node.targets)
    elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
        yield node.target, node.value
    elif isinstance(node, (ast.For, ast.comprehension)):
        zipped = node.iter.args if isinstance(node.iter, ast.Call) and last_name(node.iter.func) == "zip" else []
        targets = getattr(node.target, "elts", [])
        yield from zip(targets, zipped, strict=True) if len(targets) == len(zipped) > 0 else [(node.target, node.iter)]
    elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call) and call.args:
        if last_name(call.func) == "setattr":
            yield ast.Subscript(call.args[0], call.args[1]), call.args[-1]
        elif isinstance(call.func, ast.Attribute):
            yield from ((ast.Subscript(call.func.value, ast.Constant(0)), value) for value in call.args)


def _roots(target: ast.AST) -> Iterator[str]:
    if isinstance(target, ast.Name):
        yield target.id
    elif isinstance(target, (ast.Attribute, ast.Subscript, ast.Starred)):
        yield from _roots(target.value)
    for part in getattr(target, "elts", ()):
        yield from _roots(part)


def guards_of(source: Source, node: ast.AST, outer: ast.AST | None) -> list[ast.AST]:
    """The tests that decide whether `node` runs in one turn of the loop `outer`, or in one call of that function.

    Leaving a loop for good is not skipping a turn of it, so `break` never counts, and `return` only for a function.
    """
    guards: list[ast.AST] = []
    jumps = (ast.Continue, ast.Return) if isinstance(outer, FUNCTIONS) else ast.Continue
    while node is not outer and node in source.parents:
        inner, node = node, source.parents[node]
        if isinstance(node, (ast.If, ast.IfExp, ast.While)) and inner is not node.test and node is not outer:
            guards.append(node.test)
        elif isinstance(node, ast.BoolOp):
            guards += node.values[: [*map(id, node.values)].index(id(inner))]
        elif isinstance(node, ast.Try) and node.handlers:
            guards += node.body
        elif isinstance(node, ast.Match):
            guards.append(node.subject)
        elif isinstance(node, COMPREHENSIONS) and not isinstance(inner, ast.comprehension):
            guards += [test for loop in node.generators for test in loop.ifs]
        for block in (getattr(node, "body", None), getattr(node, "orelse", None)):
            if isinstance(block, list) and inner in block:
                earlier = block[: block.index(inner)]
                guards += [vars(other).get("test") or other for other in earlier if _may_jump(other, jumps)]
    return guards


def _may_jump(statement: ast.AST, jumps: type | tuple[type, ...]) -> bool:
    if isinstance(statement, FUNCTIONS):
        return False
    if isinstance(statement, (ast.For, ast.While)):  # A `continue` in it is its own.
        return isinstance(jumps, tuple) and any(isinstance(part, ast.Return) for part in own_nodes(statement))
    return isinstance(statement, jumps) or any(_may_jump(part, jumps) for part in ast.iter_child_nodes(statement))


def _value_nodes(node: ast.AST, parts_of: Callable[[ast.AST], Iterable[ast.AST]]) -> Iterator[ast.AST]:
    yield node
    for part in parts_of(node):
        yield from _value_nodes(part, parts_of)


def computed_from(
    source: Source,
    start: Iterable[ast.AST],
    is_followed: Callable[[str], bool] = bool,
    parts_of: Callable[[ast.AST], Iterable[ast.AST]] = ast.iter_child_nodes,
) -> tuple[list[ast.AST], set[tuple[Function, str]]]:
    """The code that goes into the values of some expressions, and the parameters that it starts from."""
    nodes = [part for node in start for part in _value_nodes(node, parts_of)]
    parameters, seen = set(), set(nodes)
    for name in nodes:
        function = function_around(source, name) if isinstance(name, ast.Name) and is_followed(name.id) else None
        while function and isinstance(name, ast.Name):
            values = bindings_in(function).get(name.id, [])
            for value in values:
                is_earlier = vars(value).get("end_lineno", 0) < name.lineno or _share_a_statement(source, name, value)
                if is_earlier and value not in seen:
                    nodes += (more := list(_value_nodes(value, parts_of)))
                    seen.update(more, [value])
            if is_parameter := name.id in parameters_of(function):
                parameters.add((function, name.id))
            function = None if is_parameter else function_around(source, function)
    return nodes, parameters


def _share_a_statement(source: Source, name: ast.Name, value: ast.AST) -> bool:
    """For `[f(x) for x in xs]` and `x = 1; f(x)`, where the value is on the same line or a later one."""
    is_before = (vars(value)["end_lineno"], vars(value)["end_col_offset"]) < (name.lineno, name.col_offset)
    return is_before or any(isinstance(outer, ast.comprehension) for outer in list(source.ancestors(value))[1:3])


def arguments_for(call: ast.Call, function: Function, parameter: str) -> list[ast.AST]:
    """What a call passes for one parameter. If that is not plain to see, all that it passes."""
    everything: list[ast.AST] = [call.func, *call.args, *(keyword.value for keyword in call.keywords)]
    is_plain = all(keyword.arg for keyword in call.keywords) and not any(isinstance(a, ast.Starred) for a in call.args)
    names = [arg.arg for arg in (*function.args.posonlyargs, *function.args.args) if arg.arg != "self"]
    if not (is_plain and last_name(call.func) == getattr(function, "name", None) and parameter in names):
        return everything
    given = dict(zip(names, call.args, strict=False)) | {str(keyword.arg): keyword.value for keyword in call.keywords}
    return [given[parameter]] if parameter in given else []


@functools.lru_cache(maxsize=256)
def names_set_in(statement: ast.AST) -> set[str]:
    targets = (target for node in (statement, *own_nodes(statement)) for target, _ in stores_of(node))
    return {name for target in targets for name in _roots(target)}


def ways_to_pass_on(source: Source, call: ast.Call) -> list[ast.Call]:
    """The calls by which a decorator's wrapper runs its function as this one does, if a run takes only one of them."""
    function = function_around(source, call)
    rest = function and function.args.vararg
    if not (function and rest and any(last_name(getattr(part, "value", part)) == rest.arg for part in call.args)):
        return [call]
    ways = [node for node in own_nodes(function) if isinstance(node, ast.Call) and ast.dump(node) == ast.dump(call)]
    return ways if all(isinstance(source.parents[way], ast.Return) for way in ways[:-1]) else [call]
