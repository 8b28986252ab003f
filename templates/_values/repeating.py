"""One call of a template from `stacked` or `ensemble`: runs its block once for each slice of the variables."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from .._compat.tf import tf_graphs, tf_recomputation, tf_tracing
from .._compile import tracing
from .._engine.call import Call
from .._engine.run import run
from .._inspect.recorder import recorders_of
from .._keras.losses import KeepsLosses, LatestLosses
from .._state.store import HasStore, Store
from .cells import PureCell
from .recomputed_blocks import Recomputed
from .slices import Block, stacks_of

Slices = dict[int, tf.Tensor]  # By the id of their variable.


class Step(NamedTuple):
    """What one block gives."""

    carry: Any  # What it passes on, with its masks. For a member of an ensemble, nothing.
    result: Any  # A member's result, with its masks.
    written: Slices
    losses: list[tf.Tensor]


class _Owner(HasStore):
    """Stands for a template that its parent made, and that is gone."""

    def __init__(self, store: Store) -> None:
        self._store, self._func = store, None


class Repetition:
    """Runs the blocks side by side, or one after another if there is a `carry` to pass on."""

    def __init__(self, call: Call, count: int, carry: Any, block: Callable[[Any, Any], Any], function: Any) -> None:
        """`block(index, carry)` gives the arguments and keyword arguments for `function`."""
        self._call, self._store, self._count, self._arguments, self._function = call, call.store, count, block, function
        self._is_ensemble, self._carry = carry is None, carry or ()
        self._needs_a_loop = False  # Whether `tf.vectorized_map` could get the block wrong.

    def run(self, recompute: bool) -> Any:
        if other := {entry.value.shape[0] for entry in stacks_of(self._store)} - {self._count}:
            raise self._call.refuse(
                f"it has {min(other)} blocks, and this call asks for {self._count}. Keep n the same."
            )
        recorders = recorders_of(self._call)
        is_unrolled = bool(recorders) or tf_graphs.executing_eagerly()
        example = self._rehearse() if not (is_unrolled and self._store.built) else None
        stacks = {id(entry.value): tf.convert_to_tensor(entry.value) for entry in stacks_of(self._store)}
        step = Recomputed(self._store.name, self._step) if recompute and not recorders else self._step
        if is_unrolled:
            for recorder in recorders:
                recorder.note_repeats(self._call, self._count)
            whole = self._unrolled(step, stacks, {recorder.shows_one_block for recorder in recorders} == {True})
        elif self._is_ensemble and not self._needs_a_loop:
            whole = tf.vectorized_map(
                lambda each: step(each[0], (), each[1]), (tf.range(self._count), stacks), warn=False
            )
        else:
            whole = self._looped(step, stacks, example)
        self._write_back(whole.written, stacks)
        result, masks = whole.result if self._is_ensemble else whole.carry
        return tracing.result_of(self._store, (result, masks, [tf.reduce_sum(loss) for loss in whole.losses]))

    def _step(self, index: tf.Tensor, carry: Any, slices: Slices) -> Step:
        store, block = self._store, Block(self._store, self._count, index)
        cells = [
            PureCell(block, entry.path, entry.value, slices[id(entry.value)], entry.value.shape[1:])
            for entry in stacks_of(store)
            if id(entry.value) in slices
        ]
        args, kwargs = self._arguments(index, carry and tracing.with_masks(*carry))
        owner = store.template() or _Owner(store)
        result, written = block.run(cells, lambda: run(owner, self._function, args, kwargs, block, KeepsLosses()))
        masks, losses = tracing.masks_of(result), store.part(LatestLosses, store.name).terms()
        passed, losses = (as_tensors(self._call, result, "return"), masks), list(map(tf.convert_to_tensor, losses))
        if self._is_ensemble:
            return Step((), passed, written, losses)
        return Step(self._like_the_first(passed), (), written, losses)

    def _like_the_first(self, carry: Any) -> Any:
        before, after = _specs(self._carry), _specs(carry)
        try:
            fits = all(tf.nest.flatten(tf.nest.map_structure(lambda a, b: a.is_compatible_with(b), before, after)))
        except (TypeError, ValueError):
            fits = False
        if not fits and before[1] and not after[1]:
            raise self._call.refuse(
                "its first argument has a Keras mask that the block does not pass on, as `x + ...` does not, so only "
                "the first block would get it. Call the stack with tf.identity(x), which has none, and give the "
                "block's layers their mask from an argument of its own."
            )
        if not fits:
            got, gave = (f"{first}{' with a Keras mask' * bool(masks)}" for first, masks in (before, after))
            raise self._call.refuse(
                f"its block gets {got} and returns {gave}, but each block must pass on what the first one gets. "
                "Project, cast or mask before the stack."
            )
        return tf.nest.map_structure(_with_shape, carry, before)

    def _rehearse(self) -> Step:
        """Traces one block and throws that away. It makes the variables, and shows what a block gives."""
        found = []

        def rehearse(args: tuple[Any, ...], _: Any) -> None:
            found.append(_specs(self._step(*args)))
            graph = tf_graphs.default_graph()
            has_state = any(op.type.endswith(("While", "VarHandleOp")) for op in graph.get_operations())
            # XLA cannot differentiate the loops by which some ops are vectorized.
            self._needs_a_loop = has_state or tf_graphs.in_xla(graph) or bool(tf_recomputation.written_captures(graph))

        slices = {}
        for entry in stacks_of(self._store):
            slices[id(entry.value)] = tf.TensorSpec(entry.value.shape[1:], entry.value.dtype)
        tf_tracing.trace_once(rehearse, (tf.TensorSpec([], tf.int32), _specs(self._carry), slices), {})
        return found[0]

    def _unrolled(self, step: Callable[..., Step], stacks: Slices, is_shown_once: bool) -> Step:
        slices, carry, steps = {key: tf.unstack(stack) for key, stack in stacks.items()}, self._carry, []
        for index in range(1 if is_shown_once else self._count):
            for entry in stacks_of(self._store):  # A block may have made more state.
                if id(entry.value) not in slices:
                    slices[id(entry.value)] = tf.unstack(entry.value)
            steps.append(step(tf.constant(index), carry, {key: each[index] for key, each in slices.items()}))
            carry = steps[-1].carry
        steps *= self._count // len(steps)
        keys = {key for each in steps for key in each.written}
        written = {
            key: tf.stack(
                [each.written[key] if key in each.written else slices[key][i] for i, each in enumerate(steps)]
            )
            for key in keys
        }
        result = tf.nest.map_structure(lambda *each: tf.stack(each), *(each.result for each in steps))
        return Step(carry, result, written, [loss for each in steps for loss in each.losses])

    def _looped(self, step: Callable[..., Step], stacks: Slices, example: Any) -> Step:
        def new_array(spec: Any) -> tf.TensorArray:
            return tf.TensorArray(spec.dtype, self._count, element_shape=spec.shape)

        # The gradient of a `tf.gather` in a loop would be as large as the stack in each turn.
        slices = {
            key: new_array(tf.TensorSpec(each.shape[1:], each.dtype)).unstack(each) for key, each in stacks.items()
        }

        def body(index: tf.Tensor, carry: Any, arrays: Any) -> Any:
            carry, *others = step(index, carry, {key: array.read(index) for key, array in slices.items()})
            return index + 1, carry, tf.nest.map_structure(lambda array, t: array.write(index, t), arrays, others)

        start = (tf.constant(0), self._carry, tf.nest.map_structure(new_array, list(example[1:])))
        # With parallel turns, the backward pass would recompute many blocks ahead.
        _, carry, arrays = tf.while_loop(
            lambda index, *_: index < self._count, body, start, parallel_iterations=1, maximum_iterations=self._count
        )
        return Step(carry, *tf.nest.map_structure(lambda array: array.stack(), arrays))

    def _write_back(self, written: Slices, stacks: Slices) -> None:
        for variable in (entry.value for entry in stacks_of(self._store) if id(entry.value) in written):
            new = written[id(variable)]
            if variable.aggregation is tf.VariableAggregation.SUM and id(variable) in stacks:
                type(variable).assign_add(variable, new - stacks[id(variable)])  # Replicas add up their changes.
            else:
                type(variable).assign(variable, new)


def as_tensors(call: Call, nest: Any, verb: str) -> Any:
    try:
        return tf.nest.map_structure(lambda x: x if isinstance(x, tf.RaggedTensor) else tf.convert_to_tensor(x), nest)
    except (TypeError, ValueError):
        raise call.refuse(
            f"its block must {verb} a tensor, or a nest of tensors; got {nest!r}. Pass all else as further arguments."
        ) from None


def _specs(nest: Any) -> Any:
    return tf.nest.map_structure(tf.type_spec_from_value, nest)


def _with_shape(tensor: Any, spec: Any) -> Any:
    """A loop needs to know that the shape stays."""
    is_vaguer = isinstance(spec, tf.TensorSpec) and not tensor.shape.is_subtype_of(spec.shape)
    return tf.ensure_shape(tensor, spec.shape) if is_vaguer else tensor
