"""A block's variables are stacks. While one block runs, each stands for its own slice."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from .._compat.tf import tf_graphs, tf_recomputation, tf_variables
from .._engine.call import Call, Mode
from .._engine.creating import creation, lifting
from .._engine.first_values.initial_values import FirstValue
from .._frames.heap_walk import Reach
from .._frames.owners import has_folder, kind_of, owners_in
from .._frames.stack import follow
from .._state.entries import VariableEntry
from .._state.paths import is_seed
from .._state.store import HasStore, InnerEntry, Store
from .binding import Binding
from .cells import PureCell


def _own_stores(store: Store) -> Iterator[Store]:
    """The block's, and those of the children that it makes. What it captures is shared."""
    yield store
    for entry in list(store.by_place.values()):
        if isinstance(entry, InnerEntry) and entry.value.is_inner:
            yield from _own_stores(entry.value)


def stacks_of(store: Store) -> list[VariableEntry]:
    entries = (entry for member in _own_stores(store) for entry in list(member.members.values()))
    return [entry for entry in entries if isinstance(entry, VariableEntry) and entry.block_rank is not None]


class Block(Binding):
    """One run of a block."""

    def __init__(self, store: Store, count: int, index: tf.Tensor) -> None:
        super().__init__(store.name)
        self.store, self.count, self.index = store, count, index

    def keeping(self, call: Call, value: Any) -> None:
        has_weights = (
            isinstance(item, (tf.Variable, HasStore)) or has_folder(item) for item in Reach([value]).everything()
        )
        if call.store in _own_stores(self.store) and any(has_weights):
            raise self.refuse(
                f"its block keeps a {type(value).__name__} with once, which cannot be stacked. For one in each block, "
                "make it without once. For one that all share, call once outside the block and pass the result in."
            )


class _NewSlice(PureCell):
    """For a variable that the running block has made. It is read from its stack until it is written."""

    binding: Block
    is_replaced = True

    @property
    def _is_outside_the_trace(self) -> bool:
        return self.binding.graph is not None and tf_graphs.executing_eagerly()

    def read(self) -> tf.Tensor:
        self._check_use(True)
        return self.current()

    def current(self) -> tf.Tensor:
        if self.value is not self.variable:
            return super().current()
        if self._is_outside_the_trace:
            return self.binding.outside(tf.gather, self.variable, 0)
        with tf_recomputation.inside(self.binding.graph):
            return self.binding.outside(tf.gather, self.variable, self.binding.index)

    def write(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_outside_the_trace:
            raise self.binding.refuse(
                f"its block assigns a starting value to {self.path!r}, which cannot be stacked. Pass it as the "
                "variable's initializer, or give the template its values with load(...)."
            )
        return super().write(method, args, kwargs)


def _blocks_of(call: Call) -> list[Block]:
    """Those that own what this call makes, outermost first."""
    return [plugin for plugin in call.plugins if isinstance(plugin, Block) and call.store in _own_stores(plugin.store)]


def _make_a_stack(call: Call, entry: VariableEntry, options: dict[str, Any]) -> tf.TensorShape | None:
    """Changes the options of a block's variable into those of its stack, and gives the stack's shape."""
    if call.mode is Mode.KEEP or entry.keeper or not (blocks := _blocks_of(call)):
        return None
    owners = owners_in(follow(sys._getframe(), call.frame).methods, call.instance)
    if any(kind_of(owner) and call.is_outside(owner) for owner in owners):
        return None  # A captured layer is building.
    is_random_state = is_seed(entry.path) or any(kind_of(owner) == "generator" for owner in owners)
    initial, dtype, counts = options["initial_value"], options.get("dtype"), [block.count for block in blocks]
    example = _example(initial, dtype)
    if not (callable(initial) or lifting.is_symbolic(example) or is_random_state):
        _check_not_drawn(call, entry, initial)
    asked = example.shape if options.get("shape") is None else tf.TensorShape(options["shape"])
    if entry.part_of or not asked.is_fully_defined():
        raise call.refuse(
            f"{entry.path!r} at {entry.where} is partitioned or has no fixed shape, and cannot be stacked. "
            "Make it outside the block and pass it in, or write a Python loop with a scope for each block."
        )
    shape, entry.block_rank = tf.TensorShape(counts).concatenate(asked), asked.rank

    def stack() -> tf.Tensor:
        values = _drawn(call, entry, initial, example, blocks)
        if is_random_state:
            values = [lifting.salted(value, number) for number, value in enumerate(values)]
        return tf.reshape(tf.stack(values), shape)

    options.update(initial_value=stack, dtype=example.dtype, shape=shape)
    return shape


def _example(initial: Any, dtype: Any) -> tf.Tensor:
    """One block's initial value: if possible as ops, which can be run again with other seeds."""
    if callable(initial):
        with contextlib.suppress(Exception), tf_graphs.FuncGraph("initializer").as_default():
            return tf.convert_to_tensor(initial(), dtype)
    elif any(map(lifting.is_symbolic, tf.nest.flatten(initial))) or tf.is_tensor(initial):
        return tf.convert_to_tensor(initial, dtype)
    with tf.init_scope():
        return tf.convert_to_tensor(initial() if callable(initial) else initial, dtype)


def _check_not_drawn(call: Call, entry: VariableEntry, value: Any) -> None:
    is_uniform = np.size(value) > 1 and np.unique(value).size == 1
    if not is_uniform and FirstValue(call, value, sys._getframe()).is_random:
        raise call.refuse(
            f"the initial value of {entry.path!r} at {entry.where} has been drawn once, so all blocks would start "
            "alike. Pass a function that draws it, as in tf.Variable(lambda: np.random.randn(3))."
        )


def _drawn(call: Call, entry: VariableEntry, initial: Any, example: tf.Tensor, blocks: list[Block]) -> list[tf.Tensor]:
    """An initial value for each block."""
    numbers = itertools.product(*(range(block.count) for block in blocks))
    indices = [block.index for block in blocks]
    try:
        values = lifting.lift_for_each(example, [list(zip(indices, each, strict=True)) for each in numbers])
    except lifting.DependsOnInputs:
        raise call.refuse(
            f"the initial value of {entry.path!r} at {entry.where} is computed from what the block before passes on, "
            "and cannot be stacked. Write a Python loop with a scope for each block, and load(...) its values."
        ) from None
    if callable(initial) and values[0] is values[-1]:  # It may draw in a way that no op shows, as with NumPy.
        with contextlib.suppress(Exception):
            return [tf.identity(tf.convert_to_tensor(initial(), example.dtype)) for _ in values]
    return values


def _bind_new(call: Call, entry: VariableEntry) -> None:
    for block in _blocks_of(call) if entry.block_rank is not None else ():
        if tf_variables.shards_of(entry.value)[0] is not entry.value:
            raise call.refuse(f"the strategy shards {entry.path!r}, which cannot be stacked. Write a Python loop.")
        shape = block.outside(lambda: entry.value.shape)[1:]
        block.add([_NewSlice(block, entry.path, entry.value, entry.value, shape)])


creation.BEFORE_CREATION.append(_make_a_stack)
creation.AFTER_CREATION.append(_bind_new)
