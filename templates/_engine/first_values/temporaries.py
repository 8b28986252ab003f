"""Refuses variables that the program means to be fresh on each call, which a template would keep (rule 1)."""

from typing import Any

from ..._compat.keras import keras_layers
from ..._errors import TemplateError
from ..._state.entries import Check, VariableEntry
from ..call import Call
from ..place.requests import Request
from .initial_values import FirstValue, digest_of_value


class Asked(dict[VariableEntry, Any]):
    """For one call: the suspects that it has asked for, each with the initial value that it gave."""


class Suspect(Check):
    """A `tf.Variable(value)` in the user's code, which may turn out to be a temporary."""

    def __init__(self, request: Request, value: Any) -> None:
        self.is_named = bool(request.name)
        # Only code that asks under a condition, or through an outside object, can be keeping it for itself.
        self.may_be_kept = bool(request.outside) or any(step.site.guards for step in request.stack.steps)
        first = FirstValue(request.call, value, request.frame)
        self.first = first if first.is_from_tensors or first.may_be_from_arguments else None
        if first.is_from_tensors and not self.is_named and not self.may_be_kept:
            raise _refusal(request.call, request.what, request.call.where(request.frame), _FROM_ARGUMENTS)
        if self.first:
            first.note_value(request.call, value)

    def as_data(self) -> dict[str, Any]:
        """For a pickle. The keys are a part of its format."""
        first = self.first and self.first.as_data()
        return {"is_named": self.is_named, "may_be_kept": self.may_be_kept, "first_value": first}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Suspect":
        suspect = object.__new__(cls)
        suspect.is_named, suspect.may_be_kept = data["is_named"], data["may_be_kept"]
        suspect.first = data["first_value"] and FirstValue.from_data(data["first_value"])
        return suspect

    @property
    def needs_watching(self) -> bool:
        return bool(self.first) or not self.is_named

    def asked_again(self, request: Request, entry: VariableEntry, value: Any) -> None:
        call = request.call
        call.part(Asked)[entry] = value
        if self.first and not self.is_named and self._is_from_arguments(call, entry):
            self._refuse(call, entry, _FROM_ARGUMENTS)

    def _is_from_arguments(self, call: Call, entry: VariableEntry) -> bool:
        if self.first is None or entry.making_call is call:
            return bool(self.first and self.first.is_from_tensors)
        return self.first.is_changed_by_arguments(call, call.part(Asked)[entry])

    def written(self, call: Call, entry: VariableEntry, is_partial: bool) -> None:
        if self.is_named and self._is_from_arguments(call, entry):
            self._refuse(call, entry, "starts from the call's arguments and is then written")
        elif is_partial and not self.is_named:
            self._refuse(call, entry, "is written by slice or scatter, which would leave earlier calls' values in it")

    def _refuse(self, call: Call, entry: VariableEntry, problem: str) -> None:
        error = _refusal(call, repr(entry.path or "Variable"), entry.where, problem, self.is_named)
        if not (self.may_be_kept and entry.making_call is call):
            raise error
        call.refuse_unless_kept(entry.value, error)


_FROM_ARGUMENTS = "starts from the call's arguments, so later calls would still get the first call's value"


def _refusal(call: Call, what: str, where: str, problem: str, is_named: bool = False) -> TemplateError:
    named = "" if is_named else '    v = tf.Variable(value, name="v")\n'
    return call.refuse(
        f"{what} at {where} {problem}. For a fresh variable on each call, write\n"
        "    with scratch():\n        v = tf.Variable(value)\n"
        f"To keep one variable across calls, write one of\n    v = tf.Variable(lambda: value)\n{named}"
        "    v = once(lambda: tf.Variable(value))  # After one eager call, if the value is an input of a trace."
    )


class LearningRate(Check):
    """An optimizer that is made on each call keeps its first learning rate, since that is a variable."""

    def __init__(self, call: Call, value: Any) -> None:
        self._digest = digest_of_value(call, value)

    def asked_again(self, request: Request, entry: VariableEntry, value: Any) -> None:
        call = request.call
        if entry.making_call is not call and not callable(value) and digest_of_value(call, value) != self._digest:
            raise call.refuse(
                f"the optimizer at {call.where(request.frame)} is given another learning rate than in the first call, "
                "and would keep that one. Construct it with a fixed rate, then write optimizer.learning_rate = rate."
            )


def check_not_a_metric(request: Request) -> None:
    """A metric that a layer makes is that layer's state. One that the function makes is meant to start at zero."""
    call = request.call
    metric: Any = next((owner for owner in request.owners if keras_layers.kind_of(type(owner))), None)
    if keras_layers.is_metric(metric) and not call.is_outside(metric):
        name = type(metric).__name__
        error = call.refuse(
            f"the {name} metric at {call.where(request.frame)} is made on each call, and would average over all "
            f"calls. For a fresh one on each call, write\n    with scratch():\n        metric = {name}()\n"
            f"To keep one across calls, write\n    metric = once(lambda: {name}())"
        )
        if not any(step.site.guards for step in request.stack.steps) or request.key in call.store.by_place:
            raise error
        call.refuse_unless_kept(metric, error)
