"""Random programs: each is a template's source file, and a model of it that has no template.

A program is a tree. `Writer` prints it as Python; `Reference` runs the tree itself on Python numbers,
naming each variable as the rules say, by the nodes that lead to it. All values are small whole numbers,
so the two must agree exactly.
"""

import dataclasses
import itertools
import textwrap

from hypothesis import strategies as st

# Each multiplies `x` by a scalar variable, which `draw()` initializes.
KINDS = {
    "callable": "x * tf.Variable(draw)",
    "named": "x * tf.Variable(draw, name='w')",
    "state": "x * tf.Variable(draw, trainable=False)",
    "keras": "dense()(x)",
    "sonnet": "linear()(x)",
    "once": "once(dense)(x)",
    "by_name": "x * shared('{name}')",
    "captured": "captured[{index}](x)",
}
HEADER = """
import sonnet as snt
import tensorflow as tf
from templates import get_variable, make_template, once, template

def draw(*_, **__):
    return tf.floor(tf.random.uniform([1, 1], 2, 100))

def dense():
    return tf.keras.layers.Dense(1, use_bias=False, kernel_initializer=draw)

def linear():
    return snt.Linear(1, with_bias=False, w_init=draw)

def shared(name):
    with tf.compat.v1.variable_scope("shared", reuse=tf.compat.v1.AUTO_REUSE):
        return get_variable(name, [1, 1], initializer=lambda shape, dtype: draw())

def mix(x):
    return x % 101 + 1

captured = [dense(), linear()]
"""
PARAMETERS = "x, p, t"


@dataclasses.dataclass(eq=False)
class Node:
    form: str
    parts: tuple = ()
    detail: object = None


def _nodes(depth, functions, skippable):
    """`skippable` forms are left out under a Python loop, where rule 3 cannot say which turn was skipped."""
    leaves = st.builds(Node, st.sampled_from(list(KINDS)), st.just(()), st.integers(0, 1))
    if functions:
        usable = [index for index, function in enumerate(functions) if skippable or not _can_skip(function, functions)]
        if usable:
            calls = st.sampled_from(["helper", "child", "anew"])
            leaves |= st.builds(Node, calls, st.just(()), st.sampled_from(usable))
    if depth == 0:
        return leaves
    inner = st.deferred(lambda: _nodes(depth - 1, functions, skippable))
    steady = st.deferred(lambda: _nodes(depth - 1, functions, False))
    branches = ["if", "if_else"] + ["tensor_if", "tensor_if_else", "cond"] * skippable
    return st.one_of(
        leaves,
        st.builds(Node, st.sampled_from(["sequence", "sum", "long_sum"]), st.tuples(inner, inner)),
        st.builds(Node, st.sampled_from(branches), st.tuples(inner, inner), st.integers(0, 1)),
        st.builds(Node, st.sampled_from(branches), inner.map(lambda node: (node, _twin(node))), st.integers(0, 1)),
        st.builds(Node, st.sampled_from(["for", "comprehension", "generator"]), st.tuples(steady)),
        st.builds(Node, st.sampled_from(["lambda", "while_loop", "loop_test", "map_fn", "scan"]), st.tuples(inner)),
    )


def _twin(node):
    return Node(node.form, tuple(map(_twin, node.parts)), node.detail)


def _can_skip(node, functions):
    if node.form in ("helper", "child", "anew"):
        return _can_skip(functions[node.detail], functions)
    return node.form.startswith(("tensor_if", "cond")) or any(_can_skip(part, functions) for part in node.parts)


@st.composite
def programs(draw):
    """Functions that may call those before them. The last is the template, which may call itself."""
    functions = []
    for depth in [1] * draw(st.integers(0, 2)) + [draw(st.integers(1, 3))]:
        functions.append(draw(_nodes(depth, list(functions), True)))
    return functions, draw(st.booleans())


class Writer:
    def __init__(self):
        self._names = (f"part{number}" for number in itertools.count())

    def file(self, functions, recursive):
        text = HEADER
        for index, node in enumerate(functions):
            text += f"\ndef function{index}({PARAMETERS}):\n{_indent(self.statements(node))}    return x\n"
            text += f"\nchild{index} = template('child')(function{index})\n"
        again = f"    if again:\n        x = model({PARAMETERS}, False)\n" * recursive
        body = _indent(self.statements(functions[-1]))
        return f"{text}\n@template\ndef model({PARAMETERS}, again=True):\n{again}{body}    return x\n"

    def statements(self, node):
        if node.form == "sequence":
            return "".join(map(self.statements, node.parts))
        if node.form in ("if", "tensor_if"):
            test = f"{'p' if node.form == 'if' else 't'}[{node.detail}]"
            return "if {}:\n{}else:\n{}".format(test, *(_indent(self.statements(part)) for part in node.parts))
        if node.form == "for":
            return f"for _ in range(2):\n{_indent(self.statements(node.parts[0]))}"
        before = []
        expression = self.expression(node, before)
        return "".join(before) + f"x = {expression}\n"

    def expression(self, node, before, in_conditional=False):
        if node.form in KINDS:
            return f"mix({KINDS[node.form].format(name='ab'[node.detail], index=node.detail)})"
        # AutoGraph in TensorFlow 2.10 does not convert one conditional expression inside another.
        if node.form in ("sequence", "if", "tensor_if", "for") or (in_conditional and node.form == "tensor_if_else"):
            name = next(self._names)
            before.append(f"def {name}(x):\n{_indent(self.statements(node))}    return x\n")
            return f"{name}(x)"
        forms = {
            "helper": "function{i}(x, p, t)",
            "child": "child{i}(x, p, t)",
            "anew": "make_template('anew', function{i})(x, p, t)",
            "sum": "({0} + 2 * {1})",
            "long_sum": "tf.add(\n    {0},\n    2\n    * {1},\n)",
            "if_else": "({0} if p[{i}] else {1})",
            "tensor_if_else": "({0} if t[{i}] else {1})",
            "cond": "tf.cond(t[{i}], lambda: {0}, lambda: {1})",
            "comprehension": "tf.add_n([(k + 1) * {0} for k in range(2)])",
            "generator": "sum((k + 1) * {0} for k in range(2))",
            "lambda": "(lambda x: {0})(x)",
            "while_loop": "tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, {0}), (0, x))[1]",
            "loop_test": "tf.while_loop(lambda i, x: i <= {0}[0, 0] % 2, lambda i, x: (i + 1, x + 1), (0.0, x))[1]",
            "map_fn": "tf.reduce_sum(tf.map_fn(lambda x: {0}, tf.stack([x, 2 * x])), 0)",
            "scan": "tf.scan(lambda x, _: {0}, tf.range(2), x)[-1]",
        }
        in_conditional |= node.form.endswith("if_else")
        parts = [self.expression(part, before, in_conditional) for part in node.parts]
        return forms[node.form].format(*parts, i=node.detail)


def _indent(text):
    return textwrap.indent(text, "    ")


class Reference:
    """Holds one number for each variable. `ask` gives it when a variable is first met."""

    def __init__(self, functions, recursive, ask):
        self._functions, self._recursive, self._ask = functions, recursive, ask
        self.values = {}

    def __call__(self, x, p, t, tracing):
        """A trace meets both sides of a tensor branch."""
        self._flags, self._tracing = {"p": p, "t": t}, tracing
        for _ in range(1 + self._recursive):
            x = self._run(self._functions[-1], x, ("model",), ())
        return x

    def _run(self, node, x, owner, place):
        place = (*place, node)

        def part(index, x, turn=0):
            return self._run(node.parts[index], x, owner, (*place, turn))

        match node.form:
            case form if form in KINDS:
                special = {"captured": (form, node.detail), "by_name": (owner, node.detail)}
                key = special.get(form, (owner, place))
                if key not in self.values:
                    self.values[key] = self._ask(key)
                return x * self.values[key] % 101 + 1
            case "helper":
                return self._run(self._functions[node.detail], x, owner, place)
            case "child" | "anew":
                inner = ("child", node.detail) if node.form == "child" else (owner, place)
                return self._run(self._functions[node.detail], x, inner, ())
            case "sequence":
                return part(1, part(0, x))
            case "sum" | "long_sum":
                return part(0, x) + 2 * part(1, x)
            case "if" | "if_else":
                return part(1 - self._flags["p"][node.detail], x)
            case "tensor_if" | "tensor_if_else" | "cond":
                taken = 1 - self._flags["t"][node.detail]
                return [part(index, x) if self._tracing or index == taken else None for index in (0, 1)][taken]
            case "for":
                return part(0, part(0, x), 1)
            case "comprehension" | "generator":
                return part(0, x) + 2 * part(0, x, 1)
            case "lambda":
                return part(0, x)
            case "while_loop" | "scan":
                return part(0, part(0, x))
            case "loop_test":
                return next((x + turn for turn in (0, 1, 2) if turn > part(0, x + turn) % 2), x)
            case "map_fn":
                return part(0, x) + part(0, 2 * x)
