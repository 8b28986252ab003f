"""Runs a program's tree on Python numbers, as the rules say, without TensorFlow or a template.

A variable is known by the nodes and turns that lead to it, and starts from the number that its tag gives.
Nothing is read from the template under test. The order of creation decides only the numbers in paths.
"""

import typing

from programs import Node
from records import Record, Variable
from toolkit import FLOATS, PRIME, STRINGS, name, number, slot


class Refusal(Exception):
    """The rules require a `TemplateError`."""


class Kind(typing.NamedTuple):
    base: str  # The part of the path that is numbered.
    pattern: str = "{}"
    named: bool = False
    trainable: bool = True
    replaceable: bool = True


KERNEL = "{}/kernel"
KINDS = {
    **dict.fromkeys(["callable", "constant", "random", "shaped"], Kind("Variable")),
    **dict.fromkeys(["state", "counter"], Kind("Variable", trainable=False, replaceable=False)),
    **dict.fromkeys(["stored", "once"], Kind("dense", KERNEL)),
    "named": Kind("w", named=True),
    "keras": Kind("dense", KERNEL),
    "sonnet": Kind("linear", "{}/w"),
    "default_name": Kind("block", "{}/w"),
}
CACHED = {"variable": Kind("Variable"), "layer": Kind("dense", KERNEL), "template": Kind("cached", "{}/Variable")}


class Where(typing.NamedTuple):
    record: Record
    place: tuple = ()  # The nodes and turns since the template's function began.
    at: tuple = ()  # As in the program.
    tracing: bool = False  # A trace meets every arm of a tensor branch.
    live: bool = True  # Whether assignments happen.
    in_function: bool = False  # Under an inner `tf.function`.

    def turn(self, turn):
        return self._replace(place=(*self.place, turn), at=(*self.at, turn))


def mix(x):
    return x % PRIME + 1


class Reference:
    def __init__(self, program, layer_names):
        self._program, self._layer_names = program, layer_names
        self.model = Record(program.allow_new)
        self._children, self._outside_layers, self._caches, self._loops_with_gaps = {}, {}, {}, set()
        # Why the latest call may be refused, though it has a right answer too.
        self.excuse = None
        self.knows_paths = True

    def call(self, step, replaced):
        """The result of a step, with `replaced` giving other values for some variables. May raise `Refusal`."""
        self._p, self._t, self._replaced, self.excuse = step.p, step.t, replaced, None
        tracing = step.mode not in ("eager", "loop", "with_values")
        where = Where(self.model, tracing=tracing, live=step.mode != "build" and not (tracing and step.p.fail))
        if self._program.keeps_input and not self.model.built and step.mode in ("traced_loop", "dataset"):
            self.excuse = "an initial value that needs an eager call"
        x = step.x
        for _ in range(2 if step.mode.endswith("loop") else 1):
            x = self._model(x, where, self._program.recursive)
            if step.p.fail:
                return self._roll_back()
            self.model.built = True
        return x

    def _model(self, x, where, again):
        if self._program.keeps_input:
            x = self._times(x, self._variable(where, Kind("Variable"), x, key="input"), where)
        if again:
            x = self._model(x, where, False)
        return self._run(self._program.body, x, where)

    def _roll_back(self):
        """Children and outside layers stay built, and the layers stay listed."""
        kept = {path: member for path, member in self.model.members.items() if member in self._outside_layers.values()}
        self.model = Record(self._program.allow_new, members=kept)

    def _run(self, node, x, where):
        where = where._replace(place=(*where.place, node))
        if not node.parts:
            return self._leaf(node, x, where)

        def part(index, x=x, where=where):
            return self._run(node.parts[index], x, where)

        match node.form:
            case "sequence":
                return part(1, part(0))
            case "sum" | "long_sum":
                return mix(part(0) + 2 * part(1))
            case "lambda" | "decorated" | "method":
                return part(0)
            case "inline_function" | "lasting_function":
                return part(0, x, where._replace(tracing=True, in_function=True))
            case "if" | "if_else":
                return part(0 if self._p.on[node.detail] else 1)
            case "tensor_if" | "tensor_if_else" | "cond":
                return self._branch([(arm, where) for arm in node.parts], 0 if self._t[node.detail] else 1, x)
            case "partials":
                first, second, _ = self._t
                taken = {"cond": 1 - first, "case": [first, second, True].index(True), "switch_case": first + second}
                arms = [(node.parts[0], where.turn(arm)) for arm in range(2 if node.detail == "cond" else 3)]
                return self._branch(arms, taken[node.detail], x)
            case "generator":
                return part(0, part(0, x, where.turn(0)) if self._p.on[node.detail] else x, where.turn(1))
            case "loop":
                return self._loop(node, x, where)
            case "while_loop" | "scan":
                return part(0, part(0))
            case "loop_test":
                return next(x + turn for turn in (0, 1, 2) if turn > part(0, x + turn) % 2)
            case "map_fn":
                return mix(part(0) + part(0, 2 * x))

    def _branch(self, arms, taken, x):
        """`x` is unchanged if none of the arms is taken."""
        results = {
            index: self._run(node, x, where._replace(live=where.live and index == taken))
            for index, (node, where) in enumerate(arms)
            if index == taken or where.tracing
        }
        return results.get(taken, x)

    def _loop(self, node, x, where):
        loop, p, total = node.detail, self._p, x
        turns = {"shorter": range(p.stop), "strings": STRINGS, "items": p.order, "kwargs": p.order, "floats": FLOATS}
        if loop.source == "floats" and (loop.guard == "tensor" or (loop.guard == "skip" and not all(p.on))):
            self._loops_with_gaps.add(node)
        if node in self._loops_with_gaps:
            self.excuse = "a loop by position that may have skipped a turn"
        for turn in turns.get(loop.source, range(3)):
            if loop.guard == "break" and slot(turn) == p.stop:
                break
            if loop.guard == "skip" and not p.on[slot(turn)]:
                continue
            is_taken = loop.guard != "tensor" or self._t[slot(turn)]
            result = self._branch([(node.parts[0], where.turn(turn))], 0 if is_taken else None, x)
            if loop.style == "for":
                x = result
            else:
                total += (slot(turn) + 1) * result
        return x if loop.style == "for" else mix(total)

    def _leaf(self, node, x, where):
        tag = (*where.at, node.label)
        match node.form:
            case "helper":
                return self._run(self._program.functions[node.detail], x, where._replace(at=tag))
            case "child":
                child = self._child(f"child{node.detail}", where)
                return self._call_child(child, node, x, where._replace(at=("child", node.detail)))
            case "anew":
                if where.place not in where.record.known:
                    where.record.known[where.place] = Record(maker=where.record)
                    where.record.add("{}", "anew", where.record.known[where.place])
                return self._call_child(where.record.known[where.place], node, x, where._replace(at=tag))
            case "temporary":
                raise Refusal("a temporary")
            case "scratch":
                return mix(2 * x)
        variable = self._variable_of(node, tag, where)
        counts = node.form == "counter" or (node.form == "module" and node.detail[1])
        if counts and where.live:
            variable.value += 1
        return self._times(x, variable, where)

    def _times(self, x, variable, where):
        variable.replaceable &= not where.in_function
        return mix(x * self._replaced.get(variable, variable.value))

    def _child(self, name, where):
        child = self._children.setdefault(name, Record())
        where.record.members.setdefault(name, child)
        return child

    def _call_child(self, child, node, x, where):
        x = self._run(self._program.functions[node.detail], x, where._replace(record=child, place=()))
        child.built = True
        return x

    def _variable_of(self, node, tag, where):
        match node.form:
            case "own_name" | "own_layer_name":
                kind = Kind(name(tag), "{}" if node.form == "own_name" else KERNEL, named=True)
                return self._variable(where, kind, number(tag))
            case "like_a_counter":
                return self._variable(where, Kind(self._layer_names[node.detail], KERNEL, named=True), number(tag))
            case "named_once":
                key = f"head{node.detail}"
                return self._variable(where, Kind(key, KERNEL, named=True), number(key), key)
            case "by_name":
                key = f"s{node.detail}"
                return self._variable(where, Kind(key, "shared/{}", named=True), number(key), key)
            case "kept_number":
                kind = Kind(name(tag), named=True) if node.detail else Kind("Variable")
                return self._variable(where, kind, self._p.number)
            case "number":
                variable = self._variable(where, Kind("Variable", replaceable=False), self._p.number)
                if variable.initial != self._p.number:
                    raise Refusal("another initial value")
                return variable
            case "captured" | "passed_layer":
                key = f"captured{node.detail}" if node.form == "captured" else f"passed_{self._p.key}"
                return self._outside_layer(key, where.record)
            case "passed_template" | "traced_child":
                key = "passed" if node.form == "passed_template" else "early"
                inside = where._replace(record=self._child(key, where), place=())
                return self._variable(inside, Kind("Variable", replaceable=key == "passed"), number(key))
            case "module":
                method, counts = node.detail
                if counts and method != "_call":
                    self.excuse = "an assignment that may be a module's own initialization"
                kind = Kind("net", "{}/Variable", trainable=not counts, replaceable=not counts)
                return self._variable(where, kind, number(tag))
            case "cached":
                return self._cached(node, where)
        return self._variable(where, KINDS[node.form], number(tag))

    def _variable(self, where, kind, initial, key=None):
        record, key = where.record, key or where.place
        if key not in record.known:
            place = tuple(part for part in where.place if isinstance(part, Node))
            if kind.trainable:
                self._check_new(record, kind, place)
            record.known[key] = Variable(initial, initial, kind.replaceable)
            record.add(kind.pattern, kind.base, record.known[key])
            record.names.setdefault(kind.base, []).append(place)
        return record.known[key]

    def _check_new(self, record, kind, place):
        is_inner = False
        while not record.built and record.maker:
            record, is_inner = record.maker, True
        if not record.built:
            return
        if not (record.allow_new and (kind.named or kind.base == "block")):
            raise Refusal("a new weight")
        if is_inner or not kind.named:
            self.excuse = "a new name in a numbered folder"
        elif kind.base in record.names:
            if place not in record.names[kind.base]:
                raise Refusal("one name at two places")
            self.excuse = "one name in two turns"

    def _outside_layer(self, key, record):
        if key not in self._outside_layers:
            self._outside_layers[key] = Variable(number(key), number(key), replaceable=False)
            if not record.built:
                record.add(KERNEL, key, self._outside_layers[key])
        return self._outside_layers[key]

    def _cached(self, node, where):
        cache, key = self._caches.setdefault(node.label, {}), self._p.key
        initial = number((node.label, key))
        if not cache:
            cache[key] = self._variable(where, CACHED[node.detail[1]], initial)
        elif key not in cache:
            self.excuse, self.knows_paths = "a second key of a cache", False
            cache[key] = Variable(initial, initial, replaceable=False)
        return cache[key]
