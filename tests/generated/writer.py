"""Prints a program as a Python module.

`x` is the value so far, `p` has the Python flags and `t` the tensor flags. `at` is the start of a tag, to which
loops add their turns and each variable its label. A variable's initial value is computed from its tag.
"""

import itertools
import textwrap

HEADER = """\
import functools
import numpy as np
import tensorflow as tf
from templates import make_template, once, template
from toolkit import *

"""
LEAVES = {
    "callable": "x * tf.Variable(start({tag}))",
    "constant": "x * tf.Variable([[number({tag})]])",
    "random": "x * tf.Variable(number({tag}) + tf.floor(tf.random.uniform([1, 1])))",
    "shaped": "x * tf.Variable(number({tag}) * tf.ones_like(x))",
    "named": "x * tf.Variable(start({tag}), name='w')",
    "own_name": "x * tf.Variable(start({tag}), name=name({tag}))",
    "state": "x * tf.Variable(start({tag}), trainable=False)",
    "counter": "x * tf.Variable(start({tag}), trainable=False).assign_add([[1.0]])",
    "keras": "dense({tag})(x)",
    "own_layer_name": "dense({tag}, name({tag}))(x)",
    "like_a_counter": "dense({tag}, LAYER_NAMES[{detail}])(x)",
    "sonnet": "linear({tag})(x)",
    "stored": "holder.keep(dense({tag}))(x)",
    "once": "once(lambda: dense({tag}))(x)",
    "named_once": "once(lambda: dense('head{detail}'), 'head{detail}')(x)",
    "by_name": "x * shared('s{detail}')",
    "default_name": "x * block({tag})",
    "captured": "captured{detail}(x)",
    "passed_layer": "p.layer(x)",
    "passed_template": "p.template(x)",
    "traced_child": "early(x)",
    "temporary": "x + {detail}(x)",
    "scratch": "x + afresh({detail}, x)",
}
# The detail chooses between two spellings.
SPELLINGS = {
    "number": ["x * tf.Variable([[p.number]])", "x * tf.Variable(np.full([1, 1], p.number, 'float32'))"],
    "kept_number": ["x * tf.Variable(lambda: [[p.number]])", "x * tf.Variable([[p.number]], name=name({tag}))"],
}
# What a form needs at the top of the module.
GLOBALS = {
    "like_a_counter": "LAYER_NAMES = {layer_names}\n",
    "stored": "holder = Holder({data_size})\n",
    "captured": "captured0, captured1 = dense('captured0', 'captured0'), dense('captured1', 'captured1')\n",
    "passed_layer": "layers = {{key: dense('passed_' + key, 'passed_' + key) for key in 'ab'}}\n",
    "passed_template": "passed = make_template('passed', scale, tag='passed')\n",
    "traced_child": "early = tf.function(make_template('early', scale, tag='early'))\nearly(tf.ones([1, 1]))\n",
}
# What a cache makes for a key, and how that is used.
CACHED = {
    "variable": ("tf.Variable(start(({label}, key)))", "x * {}"),
    "layer": ("dense(({label}, key))", "{}(x)"),
    "template": ("make_template('cached', scale, tag=({label}, key))", "{}(x)"),
}
EXPRESSIONS = {
    "helper": "function{i}(x, p, t, {tag})",
    "child": "child{i}(x, p, t, ('child', {i}))",
    "anew": "make_template('anew', function{i})(x, p, t, {tag})",
    "sum": "mix({0} + 2 * {1})",
    "long_sum": "mix(tf.add(\n    {0},\n    2\n    * {1},\n))",
    "if_else": "({0} if p.on[{i}] else {1})",
    "tensor_if_else": "({0} if t[{i}] else {1})",
    "cond": "tf.cond(t[{i}], lambda: {0}, lambda: {1})",
    "lambda": "(lambda x: {0})(x)",
    "while_loop": "tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, {0}), (0, x))[1]",
    "loop_test": "tf.while_loop(lambda i, x: i <= {0}[0, 0] % 2, lambda i, x: (i + 1, x + 1), (0.0, x))[1]",
    "map_fn": "mix(tf.reduce_sum(tf.map_fn(lambda x: {0}, tf.stack([x, 2 * x])), 0))",
    "scan": "tf.scan(lambda x, _: {0}, tf.range(2), x)[-1]",
}
PARTIALS = {
    "cond": "tf.cond(t[0], {0}, {1})",
    "case": "tf.case([(t[0], {0}), (t[1], {1})], default={2})",
    "switch_case": "tf.switch_case(arm(t), [{k} for k in range(3)])",
}
SOURCES = {
    "range": "{k} in range(3)",
    "shorter": "{k} in range(p.stop)",
    "strings": "{k} in STRINGS",
    "enumerate": "{k}, _ in enumerate(FLOATS)",
    "items": "{k}, _ in table(p).items()",
    "kwargs": "{k}, _ in features.items()",
    "floats": "{k} in FLOATS",
}
COMPREHENSIONS = {
    "list": "[{term} {clauses}]",
    "dict": "{{{k}: {term} {clauses}}}.values()",
    "generator": "({term} {clauses})",
}
PARAMETERS = "x, p, t, at"


def source_of(program, layer_names):
    return Writer().module(program, layer_names)


class Writer:
    """`turns` are always the names of the loop variables around a node, within its function."""

    def __init__(self):
        self._names = (f"part{number}" for number in itertools.count())
        self._definitions = {}
        self._has_features = False

    def module(self, program, layer_names):
        for form, text in GLOBALS.items():
            if form in program.forms:
                self._definitions[form] = text.format(layer_names=layer_names, data_size=program.data_size)
        for index, node in enumerate(program.functions):
            self._define(node, f"def {{name}}({PARAMETERS}):\n{{body}}    return x\n", f"function{index}")
            self._definitions[f"child{index}"] = f"child{index} = template('child{index}')(function{index})\n"
        self._has_features = True
        body = "".join(
            [
                "x = mix(x * tf.Variable(lambda: x))\n" * program.keeps_input,
                "if again:\n    x = model(x, p._replace(fail=False), t, at, False, **features)\n" * program.recursive,
                self._statements(program.body, ()),
                "if p.fail:\n    raise Failure\nreturn x\n",
            ]
        )
        model = f"@template(allow_new={program.allow_new})\ndef model(x, p, t, at=(), again=True, **features):\n"
        return HEADER + "\n".join([*self._definitions.values(), model + _indent(body)])

    def _define(self, node, layout=f"def {{name}}({PARAMETERS}):\n{{body}}    return x\n", name=None, depth=1):
        """Writes a node as a function or class at the top of the module, and returns its name."""
        name, had_features = name or next(self._names), self._has_features
        self._has_features = "**features" in layout
        self._definitions[name] = layout.format(name=name, body=_indent(self._statements(node, ()), depth))
        self._has_features = had_features
        return name

    def _is_statement(self, node):
        return node.form in ("sequence", "if", "tensor_if", "generator") or (
            node.form == "loop" and node.detail.style == "for"
        )

    def _statements(self, node, turns):
        if not self._is_statement(node) or self._lacks_features(node):
            return f"x = {self._expression(node, turns)}\n"
        if node.form == "loop":
            return self._for_statement(node, turns)
        if node.form == "generator":
            name = self._define(node.parts[0], f"def {{name}}({PARAMETERS}):\n{{body}}    yield x\n")
            first, second = (f"for y in {name}(x, p, t, {_tag(turns, use)}):\n    x = y\n" for use in (0, 1))
            return f"if p.on[{node.detail}]:\n{_indent(first)}{second}"
        first, second = (self._statements(part, turns) for part in node.parts)
        if node.form == "sequence":
            return first + second
        return f"if {'p.on' if node.form == 'if' else 't'}[{node.detail}]:\n{_indent(first)}else:\n{_indent(second)}"

    def _lacks_features(self, node):
        return node.form == "loop" and node.detail.source == "kwargs" and not self._has_features

    def _expression(self, node, turns, in_conditional=False):
        form, tag, arguments = node.form, _tag(turns, node.label), f"x, p, t, {_tag(turns)}"
        if form in LEAVES or form in SPELLINGS:
            text = LEAVES.get(form) or SPELLINGS[form][node.detail]
            return f"mix({text.format(tag=tag, detail=node.detail)})"
        if self._lacks_features(node):
            name = self._define(node, f"def {{name}}({PARAMETERS}, **features):\n{{body}}    return x\n")
            return f"{name}({arguments}, **table(p))"
        # AutoGraph in TensorFlow 2.10 does not convert one conditional expression inside another.
        if self._is_statement(node) or (in_conditional and form == "tensor_if_else"):
            return f"{self._define(node)}({arguments})"
        match form:
            case "cached":
                return self._cached(node)
            case "module":
                method, counts = node.detail
                value = "Net({}).value" if method == "__init__" else f"Net().{method}({{}})"
                return f"mix(x * {value.format(f'{tag}, {counts}')})"
            case "loop":
                return self._comprehension(node, turns, in_conditional)
            case "method":
                return self._method(node, arguments)
            case "partials":
                name = self._define(node.parts[0])
                *arms, any_arm = (f"functools.partial({name}, x, p, t, {_tag(turns, k)})" for k in (0, 1, 2, "k"))
                return PARTIALS[node.detail].format(*arms, k=any_arm)
            case "inline_function":
                return f"tf.function({self._define(node.parts[0])})({arguments})"
            case "decorated" | "lasting_function":
                decorator = "logged" if form == "decorated" else "tf.function"
                name = self._define(node.parts[0], f"@{decorator}\ndef {{name}}({PARAMETERS}):\n{{body}}    return x\n")
                return f"{name}({arguments})"
        parts = [self._expression(part, turns, in_conditional or form.endswith("if_else")) for part in node.parts]
        return EXPRESSIONS[form].format(*parts, i=node.detail, tag=tag)

    def _for_statement(self, node, turns):
        k, loop = f"k{node.label}", node.detail
        if loop.guard == "tensor" and not loop.converted:
            body = f"x = {self._under_cond(node, turns)}\n"
        else:
            body = self._statements(node.parts[0], (*turns, k))
            body = {
                "none": body,
                "skip": f"if not p.on[slot({k})]:\n    continue\n{body}",
                "break": f"if slot({k}) == p.stop:\n    break\n{body}",
                "tensor": f"if t[slot({k})]:\n{_indent(body)}",
            }[loop.guard]
        return f"for {SOURCES[loop.source].format(k=k)}:\n{_indent(body)}"

    def _comprehension(self, node, turns, in_conditional):
        k, loop = f"k{node.label}", node.detail
        if loop.guard == "tensor":
            term = self._under_cond(node, turns, in_conditional)
        else:
            term = self._expression(node.parts[0], (*turns, k), in_conditional)
        clauses = f"for {SOURCES[loop.source].format(k=k)}" + f" if p.on[slot({k})]" * (loop.guard == "skip")
        terms = COMPREHENSIONS[loop.style].format(k=k, term=f"(slot({k}) + 1) * {term}", clauses=clauses)
        return f"mix(sum({terms}, x))"

    def _under_cond(self, node, turns, in_conditional=False):
        k = f"k{node.label}"
        term = self._expression(node.parts[0], (*turns, k), in_conditional)
        return f"tf.cond(t[slot({k})], lambda: {term}, lambda: x)"

    def _method(self, node, arguments):
        method = node.detail
        end = "self.x = x" if method == "__init__" else "return x"
        layout = f"class {{name}}:\n    def {method}(self, {PARAMETERS}):\n{{body}}        {end}\n"
        name = self._define(node.parts[0], layout, depth=2)
        return f"{name}({arguments}).x" if method == "__init__" else f"{name}().{method}({arguments})"

    def _cached(self, node):
        (container, kind), name = node.detail, f"cache{node.label}"
        make, use = CACHED[kind]
        function = f"def make{node.label}(key):\n    return {make.format(label=node.label)}\n"
        if container == "dict":
            self._definitions[name] = f"{function}{name} = {{}}\n"
            return f"mix({use.format(f'cached({name}, p.key, make{node.label})')})"
        self._definitions[name] = f"@functools.lru_cache\n{function}"
        return f"mix({use.format(f'make{node.label}(p.key)')})"


def _tag(turns, *more):
    return f"(*at, {', '.join(map(str, (*turns, *more)))})" if turns or more else "at"


def _indent(text, depth=1):
    return textwrap.indent(text, "    " * depth)
