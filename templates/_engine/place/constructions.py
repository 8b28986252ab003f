"""Knows an unnamed Keras layer by the place that constructs it, wherever it is then called first.

Keras makes up a name as it constructs such a layer, which is our only sign of that. Other layers go by the place of
their first call alone.
"""

from collections.abc import Container, Hashable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from ..._compat.keras import keras_layers
from ..._compat.roles import Role
from ..._errors import TemplateError
from ..._frames.stack import follow
from ..._state.entries import Key, Place
from ..call import Call, Mode
from ..pass_counts import Repetition
from .turns import Turns, count_pass, is_in_tensor_loop


class _Construction(NamedTuple):
    """Where a layer was constructed."""

    layer: Any  # Kept, so that its id stays its own.
    key: Key | TemplateError  # A refusal waits until the layer turns out to have variables.
    turns: Turns | None
    is_in_tensor_loop: bool


class _Constructions(dict[int, _Construction]):
    """For one call: each layer that it has constructed, by id."""


def note(call: Call, frame: FrameType) -> None:
    if call.mode is Mode.RECORD and (layer := keras_layers.layer_being_named(frame)) is not None:
        stack = follow(frame, call.frame)
        in_loop = any(mark.role is Role.CONVERTED_LOOP for mark in stack.marks) or is_in_tensor_loop(stack)
        try:
            construction = _Construction(layer, *count_pass(call, stack, call.scope.folder, "()"), in_loop)
        except TemplateError as error:
            construction = _Construction(layer, error, None, in_loop)
        call.part(_Constructions)[id(layer)] = construction


def key_for(call: Call, layers: Sequence[Any], weight: Hashable, key: Key, repetitions: list[Repetition]) -> Key | None:
    """The key of a weight of these nested layers, which would be `key` by their call. None if none was seen made."""
    known = call.part(_Constructions)
    constructions = [known[id(layer)] for layer in layers if id(layer) in known]
    if not constructions or id(layers[0]) not in known:
        return None
    for _, made_at, turns, _ in constructions:
        if isinstance(made_at, TemplateError):
            raise made_at
        if turns and turns.is_doubtful:
            turns.check_count(made_at)
    places = tuple((*made_at.place, made_at.passes) for _, made_at, *_ in constructions if isinstance(made_at, Key))
    # Named layers inside the last of those may look alike, as the two of a `Bidirectional` do while they are made.
    call.passes.so_far(inside := (id(constructions[-1].layer), weight), repetitions)
    return call.store.part(WeightKeys).key_of((places, weight, call.passes.add(inside)), key, call.store.by_place)


def place_of(call: Call, layer: Any) -> Key | None:
    """Where the call constructed a layer, if that is known."""
    construction = call.part(_Constructions).get(id(layer))
    return construction.key if construction and isinstance(construction.key, Key) else None


def is_made_before_tensor_loops(call: Call, layer: Any) -> bool:
    """Whether a layer is known to be one object, however many turns call it."""
    construction = call.part(_Constructions).get(id(layer))
    return construction is not None and not construction.is_in_tensor_loop


class WeightKeys:
    """For one template: the keys of its layers' weights, by where those layers were constructed."""

    def __init__(self) -> None:
        self._keys: dict[Hashable, Key] = {}
        self._constructed: dict[Key, Hashable] = {}  # The same, the other way round.
        self.copied: dict[Key, Key] = {}  # For a copy: where the original constructed the layer of each weight.

    def key_of(self, construction: Hashable, key: Key, recorded: Container[Key]) -> Key:
        """The key that a weight had when its layer was first constructed there. `key` may be another layer's."""
        if (known := self._keys.get(construction)) is not None and known in recorded:
            return known
        is_anothers = self.copied.get(key) not in (None, _innermost(construction))
        if (is_anothers or self._constructed.get(key, construction) != construction) and key in recorded:
            key = key._replace(place=key.place._replace(turns=(*key.place.turns, construction)))
        self._keys.pop(self._constructed.get(key), None)
        self._keys[construction], self._constructed[key] = key, construction
        return key

    def construction_of(self, key: Key) -> Key | None:
        """Where the innermost unnamed layer of a weight was constructed, if that is known."""
        return _innermost(construction) if (construction := self._constructed.get(key)) else self.copied.get(key)


def _innermost(construction: Any) -> Key:
    *place, passes = construction[0][-1]
    return Key(Place(*place), passes)
