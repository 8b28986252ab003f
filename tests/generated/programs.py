"""Draws random programs, and the calls to make of them.

A program is a tree of nodes. `writer.py` shows what each form is in Python, and `reference.py` what it means.
"""

import dataclasses
import itertools
import typing

from toolkit import STRINGS, Flags

TEMPORARIES = ("copied", "sliced", "scattered", "rewritten", "measured")
METHODS = ("_call", "build", "__init__")

# Forms, with how often each is drawn.
WEIGHTS = {"callable": 6, "constant": 2, "random": 1, "shaped": 1, "named": 3, "own_name": 4, "keras": 3, "sonnet": 1}
WEIGHTS |= {"own_layer_name": 1, "like_a_counter": 2, "once": 2}
STATE = {"state": 4, "counter": 4}
OTHER_LEAVES = {"by_name": 2, "named_once": 1, "captured": 1, "passed_layer": 1, "passed_template": 1, "stored": 2}
OTHER_LEAVES |= {"traced_child": 1, "cached": 3, "temporary": 2, "scratch": 2, "number": 2, "kept_number": 1}
OTHER_LEAVES |= {"module": 2}
CALLS = {"helper": 10, "child": 10, "anew": 10}
JOINS = {"sequence": 4, "sum": 1, "long_sum": 1, "lambda": 1, "decorated": 2, "method": 3}
BRANCHES = {"if": 2, "if_else": 1, "cond": 2, "partials": 3, "loop": 14, "generator": 2}
CONVERTED_BRANCHES = {"tensor_if": 2, "tensor_if_else": 1}
GRAPHS = {"while_loop": 1, "loop_test": 0.5, "map_fn": 0.5, "scan": 0.5, "inline_function": 1}
MODES = {"eager": 12, "function": 5, "loop": 1, "traced_loop": 0.5, "dataset": 0.5}
WITH_VALUES = {"with_values": 0.5, "traced_with_values": 1.5}

# What these make outlives a failed first call.
LASTING = {"child", "captured", "passed_layer", "passed_template", "stored", "traced_child", "lasting_function"}


@dataclasses.dataclass(eq=False)
class Node:
    form: str
    label: int  # Goes into the tags of variables. Twins have one label, so that their source text is equal.
    detail: object = None
    parts: tuple = ()

    def twin(self):
        return dataclasses.replace(self, parts=tuple(part.twin() for part in self.parts))

    def walk(self):
        yield self
        for part in self.parts:
            yield from part.walk()


class Loop(typing.NamedTuple):
    style: str  # A statement, or a kind of comprehension.
    source: str  # What it goes over.
    guard: str  # How turns are left out.
    converted: bool  # Whether a tensor guard can be an `if`.


@dataclasses.dataclass
class Program:
    body: Node
    functions: list  # Called as helpers, or as the bodies of child templates.
    allow_new: bool
    recursive: bool
    keeps_input: bool  # Starts with `tf.Variable(lambda: x)`.
    data_size: int

    @property
    def forms(self):
        return {node.form for root in (self.body, *self.functions) for node in root.walk()}


class Step(typing.NamedTuple):
    mode: str
    x: float
    p: Flags
    t: tuple  # Three bools that are passed as a tensor.
    before: str = ""  # "restore" or "reimport".


class Context(typing.NamedTuple):
    """Where a node is, which limits the forms that have one clear meaning there."""

    functions: int = 0  # How many it may call.
    converted: bool = True  # AutoGraph reaches it, so `if` may test a tensor.
    steady: bool = False  # No Python flag decides whether it runs. TF1 numbers scopes by what did run.
    single: bool = False  # A call passes it at most once.
    straight: bool = False  # In a loop that goes by position, where any branch might be a skipped turn.


class Drawer:
    def __init__(self, random):
        self._random = random
        self._labels = itertools.count()

    def program(self):
        functions = []
        for _ in range(self._pick({0: 6, 1: 3, 2: 1})):
            functions.append(self._node(self._pick({0: 2, 1: 1}), Context(len(functions))))
        body = self._node(self._pick({1: 3, 2: 4, 3: 1}), Context(len(functions), steady=True, single=True))
        return Program(
            body,
            functions,
            allow_new=self._chance(0.3),
            recursive=self._chance(0.08),
            keeps_input=self._chance(0.05),
            data_size=self._random.choice([0, 300, 500, 700, 900, 5000]),
        )

    def steps(self, program):
        # A first call that makes everything lets the later ones skip and reorder without being refused.
        p, t = self._flags(), self._bools()
        if self._chance(0.6):
            p, t = p._replace(on=(True,) * 3, stop=3), (True,) * 3
        steps = [Step(self._pick(MODES | {"build": 5}), self._input(), p, t)]
        for _ in range(self._random.randint(2, 3)):
            mode, before = self._pick(MODES | WITH_VALUES), self._pick({"": 10, "restore": 1, "reimport": 1})
            flags = self._flags() if self._chance(0.6) else p
            steps.append(Step(mode, self._input(), flags, self._bools() if self._chance(0.6) else t, before))
        if self._chance(0.15) and _may_fail(program.forms):
            # The rules do not say whether a retry that goes another way lists what has lasted.
            failed = steps[0] if program.forms & LASTING else Step("eager", 5.0, self._flags(), self._bools())
            steps.insert(0, failed._replace(p=failed.p._replace(fail=True)))
        return steps

    def _node(self, depth, context):
        if depth == 0:
            return self._leaf(self._leaves(context), context)
        forms = dict(JOINS)
        if not context.straight:
            forms |= BRANCHES | GRAPHS | (CONVERTED_BRANCHES if context.converted else {})
            forms |= {"lasting_function": 1} if context.single else {}
        form = self._pick(forms)
        detail, parts = self._inside(form, depth - 1, context)
        return Node(form, next(self._labels), detail, tuple(parts))

    def _inside(self, form, depth, context):
        """The detail and the parts of a node."""
        choice, repeated = self._random.choice, context._replace(single=False)
        match form:
            case "sequence" | "sum" | "long_sum":
                return None, self._pair(depth, context)
            case "if" | "if_else":
                return choice(range(3)), self._pair(depth, context._replace(steady=False))
            case "cond" | "tensor_if" | "tensor_if_else":
                return choice(range(3)), self._pair(depth, context)
            case "partials":
                return choice(["cond", "case", "switch_case"]), [self._node(depth, repeated._replace(converted=False))]
            case "method":
                name = choice(METHODS)
                inner = context._replace(converted=context.converted and name != "__init__")
                return name, [self._node(depth, inner)]
            case "generator":
                return choice(range(3)), [self._node(depth, repeated._replace(converted=False, steady=False))]
            case "loop":
                loop = self._loop(context)
                steady = context.steady and loop.source in ("range", "strings") and loop.guard in ("none", "tensor")
                return loop, [self._node(depth, repeated._replace(steady=steady, straight=loop.source == "floats"))]
            case "loop_test":
                return None, [self._leaf(WEIGHTS, context)]
            case "lasting_function":
                return None, [self._leaf({"own_name": 2, "own_layer_name": 1, "passed_template": 1}, context)]
            case "lambda" | "decorated":
                return None, [self._node(depth, context)]
        return None, [self._node(depth, repeated)]

    def _pair(self, depth, context):
        if self._chance(0.25):
            first = self._node(depth, context._replace(single=False))
            return first, first.twin()
        return self._random.sample([self._node(depth, context), self._node(0, context)], 2)

    def _loop(self, context):
        style = self._pick({"for": 4, "list": 1, "dict": 1, "generator": 1})
        source = self._pick(
            {"range": 3, "shorter": 1, "strings": 2, "enumerate": 1, "items": 2, "kwargs": 2, "floats": 1}
        )
        guard = self._pick({"none": 3, "skip": 4, "tensor": 2, "break": 2 * (style == "for")})
        return Loop(style, source, guard, context.converted)

    def _leaves(self, context):
        if context.straight:
            return WEIGHTS | STATE
        forms = WEIGHTS | STATE | OTHER_LEAVES | ({"default_name": 6} if context.steady else {})
        return forms | (CALLS if context.functions and context.converted else {})

    def _leaf(self, forms, context):
        form = self._pick(forms)
        details = dict.fromkeys(CALLS, range(context.functions)) | {
            "temporary": TEMPORARIES,
            "scratch": TEMPORARIES,
            "module": list(itertools.product(METHODS, [False, True])),
            "cached": list(itertools.product(["dict", "lru_cache"], ["variable", "layer", "template"])),
        }
        return Node(form, next(self._labels), self._random.choice(details.get(form, [0, 1])))

    def _flags(self):
        order, choice = tuple(self._random.sample(STRINGS, 3)), self._random.choice
        return Flags(self._bools(), order, choice([1, 2, 3]), choice("aab"), choice([2.0, 2.0, 7.0]))

    def _bools(self):
        return tuple(self._chance(0.55) for _ in range(3))

    def _input(self):
        return float(self._random.randint(2, 99))

    def _chance(self, probability):
        return self._random.random() < probability

    def _pick(self, weights):
        return self._random.choices(list(weights), list(weights.values()))[0]


def _may_fail(forms):
    """False where the rules leave open which error comes first, or what paths a retry has."""
    lists_outside_layer_in_inner_template = "anew" in forms and forms & {"captured", "passed_layer"}
    return not (forms & {"temporary", "cached"} or lists_outside_layer_in_inner_template)
