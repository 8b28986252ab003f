"""The refusals that requests by name and by place have in common (rules 4 and 5)."""

from types import FrameType

from .._compat.roles import Role
from .._errors import TemplateError
from .._stack.frames import Mark
from .._state.entries import Spec, VariableEntry, spec_of
from .call import Call


def loop_refusal(call: Call, what: str, frame: FrameType) -> TemplateError:
    return call.refuse(
        f"{what} at {call.where(frame)} is made in a `for` or `while` loop over tensors. Eagerly that would be "
        "one for each turn, and in a graph one for all. For one each, loop over Python's range(...). For one "
        "in all, make it before the loop, use tf.while_loop, or call another template in the loop."
    )


def check_marks(call: Call, marks: list[Mark], what: str, frame: FrameType, is_reused: bool = False) -> None:
    for mark in marks:
        if mark.role is Role.CONVERTED_LOOP and not is_reused:
            raise loop_refusal(call, what, frame)
        if mark.role is Role.RECOMPUTATION:
            raise call.refuse(
                f"{what} at {call.where(frame)} is made under tf.recompute_grad, which runs the function again "
                "after the template has returned. Make that function a template too."
            )


def check_new(call: Call, what: str, where: str, is_named: bool) -> None:
    """For something trainable that the call is about to record."""
    store = call.store
    if call.is_first and store.is_inner and call.parent:
        check_new(call.parent, what, where, is_named)
    if call.is_first or (store.allow_new and is_named):
        return
    if store.allow_new:
        raise call.refuse(
            f"{what} at {where} is new after the first call and has no name, so its checkpoint key would depend "
            "on the order of calls. Pass name=... to it."
        )
    recorded = [f"\n  {path} at {entry.where}" for path, entry in list(store.members.copy().items())[:10]]
    raise call.refuse(
        f"{what} at {where} is new: the first call did not make it. That call recorded:"
        f"{''.join(recorded) or ' nothing'}\n"
        "Make it in the first call (build(...) traces both sides of a tf.cond), "
        "or name it and pass allow_new=True to the template."
    )


def check_fits(call: Call, entry: VariableEntry, wanted: Spec, frame: FrameType) -> None:
    if not wanted.fits(entry.value):
        raise call.refuse(
            f"{entry.path or entry.value.name!r} was recorded as {spec_of(entry.value).text()} at {entry.where}, but "
            f"{call.where(frame)} asks for {wanted.text(entry.value)}. Pass inputs like those of the first call, "
            "or use clone() for a template with variables of its own."
        )
