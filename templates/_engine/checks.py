"""The refusals that requests by name and by place have in common (rules 4 and 5)."""

from types import FrameType

from .._compat.roles import Role
from .._errors import TemplateError, refusal
from .._frames import idioms
from .._frames.names import value_of
from .._frames.owners import has_folder
from .._frames.stack import Stack
from .._numbering import split_number
from .._state.entries import Spec, VariableEntry, spec_of
from .call import Call


def loop_refusal(call: Call, what: str, frame: FrameType) -> TemplateError:
    return call.refuse(
        f"{what} at {call.where(frame)} is made in a `for` or `while` loop over tensors. Eagerly that would be "
        "one for each turn, and in a graph one for all. For one each, loop over Python's range(...). For one "
        "in all, make it before the loop (a layer with once), use tf.while_loop, or call a template in the loop."
    )


def backend_refusal(template_name: str, backend: str) -> TemplateError:
    return refusal(
        template_name,
        f"Keras runs on {backend}, and templates work only with TensorFlow's variables. "
        "Set KERAS_BACKEND=tensorflow before Keras is imported.",
    )


def check_marks(
    call: Call, stack: Stack, what: str, frame: FrameType, is_reused: bool = False, is_built_by_layer: bool = False
) -> None:
    if not is_reused and any(mark.role is Role.CONVERTED_LOOP for mark in stack.marks):
        raise loop_refusal(call, what, frame)
    if repeater := repeated_by(stack, is_built_by_layer):
        raise call.refuse(
            f"{what} at {call.where(frame)} is made under {repeater}, which runs the function again "
            "after the template has returned. Make that function a template too."
        )


def repeated_by(stack: Stack, is_built_by_layer: bool = False) -> str | None:
    """What will run this code again for its gradient, when no call is running."""
    if any(mark.role is Role.RECOMPUTATION for mark in stack.marks):
        return "tf.recompute_grad"
    for mark in stack.marks:
        inside = [step for step in stack.steps[: mark.depth] if step.site.name]
        if mark.role is Role.CUSTOM_GRADIENT and inside and idioms.is_repeated_by_gradient(inside[-1].site):
            # A layer that the gradient calls again has its weights by then.
            callee = value_of(vars(inside[-1].site.node)["func"], inside[-1].frame)
            if not (is_built_by_layer and has_folder(callee)):
                return "tf.custom_gradient"
    return None


def check_new(call: Call, what: str, where: str, is_named: bool, clash: str | None = None) -> None:
    """For something trainable that the call is about to record. `clash` is its path, if another has that."""
    store = call.store
    if call.is_first and store.is_inner and call.parent:
        # If the template's own name is numbered, so is this path.
        path = store.scope.name.removeprefix(call.parent.store.scope.prefix)
        base, number = split_number(path)
        is_numbered = number and not path.endswith(store.name) and base in call.parent.store.paths
        check_new(call.parent, what, where, is_named, base if is_numbered else None)
    if call.is_first or (store.allow_new and is_named and not clash):
        return
    if clash:
        members = store.members.copy().items()
        first = next((entry.where for path, entry in members if f"{path}/".startswith(f"{clash}/")), "another line")
        raise call.refuse(
            f"{what} at {where} is new, but {first} has made {clash!r} already: that is one name at two places, or in "
            f"two turns of a loop. To share it, write once(lambda: ..., {clash.rpartition('/')[2]!r}) at each. "
            "For two, give each a name or a scope(...) of its own, and make both in the first call or pass "
            "allow_new=True."
        )
    if store.allow_new:
        raise call.refuse(
            f"{what} at {where} is new after the first call and has no name, so its checkpoint key would depend "
            "on the order of calls. Pass name=... to it."
        )
    unbuilt = [entry for child, entry in store.live_children() if not child.built]
    earlier = [(path, entry) for path, entry in store.members.copy().items() if entry not in unbuilt]
    recorded = [f"\n  {path} at {entry.where}" for path, entry in earlier[:10]]
    raise call.refuse(
        f"{what} at {where} is new: the first call did not make it. That call recorded:"
        f"{''.join(recorded) or ' nothing'}\n"
        "Make it in the first call (build(...) traces both sides of a tf.cond), "
        "or name it and pass allow_new=True to the template. If it is one of those, reached through other calls or in "
        "another turn of a loop, write once(lambda: ..., name) for it."
    )


def check_fits(call: Call, entry: VariableEntry, wanted: Spec, frame: FrameType) -> None:
    if not wanted.fits(entry.value):
        raise call.refuse(
            f"{entry.path or entry.value.name!r} was recorded as {spec_of(entry.value).text()} at {entry.where}, but "
            f"{call.where(frame)} asks for {wanted.text(entry.value)}. Pass inputs like those of the first call, "
            "or use clone() for a template with variables of its own."
        )
