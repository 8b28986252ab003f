"""Makes the calls of one program, and compares each with the reference."""

import itertools
import sys

import tensorflow as tf
from reference import Reference, Refusal
from support import imported, keras
from toolkit import PRIME, Failure, number, table, unconverted
from writer import source_of

from templates import TemplateError

_file_numbers = itertools.count()


class WrongAnswer(Exception):
    """Another value or path, a missing refusal, or an error that is not a `TemplateError`."""


class NeedlessRefusal(Exception):
    """A `TemplateError` that the rules do not allow."""


def _twice(call, x, t):
    return tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, call(x, t)), (0, x))[1]


MODES = {
    "eager": lambda call, x, t: call(x, t),
    "with_values": lambda call, x, t: call(x, t),
    "loop": _twice,
    "traced_loop": lambda call, x, t: tf.function(_twice)(call, x, t),
    "dataset": lambda call, x, t: next(iter(tf.data.Dataset.from_tensors((x, t)).map(call))),
}


class Trial:
    def __init__(self, program, folder, counts):
        self._program, self._folder, self._counts = program, folder, counts
        self._layer_names = layer_names = ("dense_7", _upcoming_layer_name())
        self.source = source_of(program, layer_names)
        self._reference = Reference(program, layer_names)
        self.steps = []

    def run(self, steps):
        """Stops at a refusal, since the rules do not say what a refused call leaves behind."""
        self._import(self.source)
        for step in steps:
            if step.before and self._reference.model.built:
                self._round_trip(step.before)
            if not self._compare(step):
                break

    def _import(self, source):
        self._module = imported(self._folder / f"program{next(_file_numbers)}.py", source)
        sys.modules[self._module.__name__] = self._module

    def _compare(self, step):
        """Whether the trial can go on."""
        self.steps.append(step)
        reference = self._reference
        named = reference.model.named_variables() if "with_values" in step.mode else {}
        values = {path: number(("other", path)) for path, variable in named.items() if variable.replaceable}
        actual, error = None, None
        try:
            actual = self._call(step, values)
        except TemplateError as refusal:
            error = refusal
        step = step._replace(p=step.p._replace(order=self._order))
        try:
            expected = reference.call(step, {named[path]: value for path, value in values.items()})
        except Refusal as reason:
            if error is None:
                raise WrongAnswer(f"got {actual}, but should refuse {reason}") from None
            return self._count_refusal(reason)
        if error is not None:
            if reference.excuse is None:
                raise NeedlessRefusal(error)
            return self._count_refusal(f"{reference.excuse} (allowed)")
        self._counts["compared calls"] += 1
        if step.mode != "build" and actual != expected:
            raise WrongAnswer(f"got {actual}, expected {expected}")
        if self._module.model.built == step.p.fail:
            raise WrongAnswer(f"built is {self._module.model.built}")
        if reference.knows_paths and not step.p.fail:
            self._compare_variables()
            self._train()
        return reference.knows_paths

    def _count_refusal(self, reason):
        self._counts.update(["rightful refusals", f"refused: {reason}"])
        return False

    def _call(self, step, values):
        """None for `build`, and for a call that fails as it was asked to."""
        model, x, t = self._module.model, tf.constant([[step.x]]), tf.constant(step.t)
        objects = vars(self._module)
        p = step.p._replace(layer=objects.get("layers", {}).get(step.p.key), template=objects.get("passed"))
        self._order = p.order

        @unconverted
        def in_order_of(features):
            """`tf.function` may reorder keywords. The reference is told in what order the template gets them."""
            self._order = tuple(features)
            return p._replace(order=self._order)

        def call(x, t, **features):
            features = features or table(p)
            function = model.with_values(tensors) if "with_values" in step.mode else model
            return function(x, in_order_of(features), t, **features)

        tensors = {path: tf.constant([[value]]) for path, value in values.items()}
        try:
            if step.mode == "build":
                model.build(x, p, t, **table(p))
                return None
            if step.mode in ("function", "traced_with_values"):
                return float(tf.function(call)(x, t, **table(p))[0, 0])
            return float(MODES[step.mode](call, x, t)[0, 0])
        except Failure:
            return None

    def _compare_variables(self):
        actual = {path: variable.numpy().item() for path, variable in self._module.model.named_variables.items()}
        expected = {path: variable.value for path, variable in self._reference.model.named_variables().items()}
        if actual != expected:
            raise WrongAnswer(f"the variables are {actual}, expected {expected}")

    def _train(self):
        """Moves each variable in a way of its own, so that neither a twin nor a fresh copy can pass for it."""
        actual = self._module.model.named_variables
        for path, variable in self._reference.model.named_variables().items():
            variable.value = (variable.value + number(path)) % PRIME + 1
            actual[path].assign([[variable.value]])

    def _round_trip(self, kind):
        self._counts["checkpoint round trips"] += 1
        checkpoint = tf.train.Checkpoint(model=self._module.model)
        path = checkpoint.write(str(self._folder / "state"))
        done = [step for step in self.steps if not step.p.fail]
        # A graph that was traced before the restore runs without asking for the saved values.
        if kind == "reimport" and len(done) == 1 and "traced_child" not in self._program.forms:
            # The same program further down a new file, restored before its first call.
            self._import("# moved\n\n" + self.source)
            status = tf.train.Checkpoint(model=self._module.model).read(path)
            self._compare(done[0])
        else:
            for variable in self._module.model.variables:
                variable.assign([[0.0]])
            status = checkpoint.read(path)
            self._compare_variables()
        status.assert_consumed()


def _upcoming_layer_name():
    """A name that Keras's own counter is about to reach."""
    _, _, count = keras.layers.Dense(1).name.partition("_")
    return f"dense_{int(count or 0) + 3}"
