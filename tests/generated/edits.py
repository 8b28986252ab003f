"""Saves a program, edits its source or takes other branches, and restores it.

A variable's initial value comes from its tag, and nothing is trained here. So a restore that gives each variable
its own value changes nothing.
"""

import copy
import dataclasses
import re

import tensorflow as tf
from programs import Node
from trial import NeedlessRefusal, Trial, WrongAnswer
from writer import source_of

from templates import TemplateError
from templates._saving.origins import origin_check

HARMLESS = {
    "renamed helpers": (r"\b(part|function)(\d+)\b", r"\1_renamed\2"),
    "a renamed variable": (r"\bx\b", "hidden"),
    "changed arguments": (r"\b(start|number)\(", r"\1(tag="),
    "inserted lines": (r"(?m)^( *)(def .*:)$", r"\1\2\n\1    # A comment.\n\1    len('unrelated')"),
}


class EditTrial(Trial):
    """Makes one call of a program, and one of each edited version."""

    def __init__(self, program, folder, counts):
        # With its body twice, a program has two of each kind of variable, which can be taken for each other.
        again = program.body.twin()
        for node in again.walk():
            node.label += 1000
        body = Node("sequence", -1, parts=(program.body, again))
        super().__init__(dataclasses.replace(program, body=body), folder, counts)

    def run(self, steps):
        step, *_, other = (step._replace(mode="eager") for step in steps if not step.p.fail)
        self.steps.append(step)
        if not self._build(self.source, step):
            return
        self._saved = tf.train.Checkpoint(model=self._module.model).write(str(self._folder / "state"))
        self._described = origin_check.describe(self._module.model._store)
        for name, (pattern, replacement) in HARMLESS.items():
            self._restore(name, re.sub(pattern, replacement, self.source), step, is_harmless=True)
        self._restore("swapped statements", source_of(_swapped(self._program), self._layer_names), step)
        self._restore("another order", self.source, step._replace(p=step.p._replace(order=step.p.order[::-1])))
        self.steps.append(other := other._replace(x=step.x, p=other.p._replace(number=step.p.number, key=step.p.key)))
        self._restore("other branches", self.source, other)

    def _build(self, source, step):
        self._import(source)
        try:
            self._call(step, {})
        except TemplateError:  # The other trial judges this.
            return False
        return True

    def _restore(self, edit, source, step, is_harmless=False):
        if not self._build(source, step):
            return
        model = self._module.model
        # A chosen name is the user's word for what a variable is. A counter has counted other calls.
        automatic = self._described.keys() & origin_check.describe(model._store).keys()
        variables = {path: v for path, v in model.named_variables.items() if path in automatic and v.trainable}
        expected = {path: variable.numpy().item() for path, variable in variables.items()}
        try:
            status = tf.train.Checkpoint(model=model).read(self._saved).expect_partial()
        except TemplateError as error:
            if is_harmless:
                raise NeedlessRefusal(f"after {edit}: {error}") from None
            self._count_refusal(edit)
            return
        self._counts["compared calls"] += 1
        if (actual := {path: variable.numpy().item() for path, variable in variables.items()}) != expected:
            raise WrongAnswer(f"after {edit} the variables are {actual}, expected {expected}")
        if is_harmless:
            status.assert_consumed()


def _swapped(program):
    program = copy.deepcopy(program)
    for root in (program.body, *program.functions):
        for node in list(root.walk()):
            if node.form in ("sequence", "sum", "long_sum"):
                node.parts = node.parts[::-1]
    return program
