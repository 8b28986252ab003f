"""Lets one thread at a time make a given thing. Calls that have nothing in common never wait for each other."""

import functools
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import tensorflow as tf

from .._compat.keras import keras_layers, keras_state
from .._frames.heap_walk import Reach
from .._frames.owners import kind_of
from .call import Call, Phase

_claimed_by: dict[Hashable, int] = {}  # The thread that has each claim.
_waiting_for: dict[int, Hashable] = {}  # The claim that each thread waits for.
# The claimed layers that Keras has not yet left. Asking `sys._current_frames()` could deadlock Python 3.11.
_busy_layers: set[Hashable] = set()


def claim(call: Call, token: Hashable, unless: Callable[[], bool] = bool) -> None:
    """Waits until no other thread has `token`, and has it until the call ends or releases it.

    The wait also ends as soon as `unless()` is true. Replicas do not wait, since they run one at a time.
    """
    thread = threading.get_ident()
    if _claimed_by.get(token) == thread or tf.distribute.has_strategy():
        return
    call.at_end(Phase.RELEASE, release, token)
    try:
        while _claimed_by.setdefault(token, thread) != thread and not unless():
            _waiting_for[thread] = token
            if _is_deadlocked(thread):
                raise call.refuse("two threads each wait for what the other is making. Call it in one thread first.")
            time.sleep(0.001)
    finally:
        _waiting_for.pop(thread, None)


def release(token: Hashable) -> None:
    if _claimed_by.get(token) == threading.get_ident():
        _busy_layers.discard(token)
        del _claimed_by[token]


class _Building(list[Any]):
    """For one call: the layers that it has claimed without waiting. They are kept so that their ids stay theirs."""

    def release(self) -> None:
        for layer in self:
            release(id(layer))


def wait_until_built(call: Call, layer: Any) -> None:
    """Lets one thread build a layer from outside.

    It says `built` before that thread is done with it, and until then Keras 2 deletes attributes as it sets them.
    """
    token, is_built, thread = id(layer), getattr(layer, "built", True), threading.get_ident()
    if (holder := _claimed_by.get(token)) == thread or (is_built and holder is None):
        return
    if not is_built:
        keras_layers.build_only_once(layer)
    # Claiming a layer costs far less than finding out that it is the call's own, and needs no claim.
    if holder is None and not tf.distribute.has_strategy():
        if not (building := call.part(_Building)):
            call.at_end(Phase.RELEASE, building.release)
        building.append(layer)
        holder = _claimed_by.setdefault(token, thread)
    if holder != thread and call.is_outside(layer):
        claim(call, token, unless=lambda: getattr(layer, "built", True) and token not in _busy_layers)
    if _claimed_by.get(token) == thread:
        _busy_layers.add(token)
        keras_state.LayerEntry().on_exit(lambda _: _busy_layers.discard(token))


def claim_if_optimizers(call: Call, token: Hashable, roots: Iterable[Any]) -> None:
    """Optimizers give no sign before they build, so a call that can reach one waits for the whole of the other."""
    is_free = functools.cache(lambda: all(kind_of(item) != "optimizer" for item in Reach(roots).everything()))
    claim(call, token, unless=is_free)


def _is_deadlocked(thread: int) -> bool:
    """Of the threads that wait in a circle, only the highest is told, which frees the others."""
    circle = [thread]
    while (holder := _claimed_by.get(_waiting_for.get(circle[-1]))) and holder not in circle:
        circle.append(holder)
    return holder == thread == max(circle)
