"""Saved values that wait for their variables. `load`, checkpoints and Keras files all go through here.

Each load or restore has a moment, from the counter that TensorFlow orders its restores by. A variable takes a
value only from a later moment than its last, so the order in which they reach it does not matter.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from .._errors import refusal
from .entries import Entry, Spec, VariableEntry, spec_of


class Offer:
    """The values of one load or restore, by path. A subclass gives the first three methods; the rest are hooks."""

    has_refused = False  # A refused offer is kept for a retry of the first call, until another offer comes.

    is_carried_along = False  # Whether a new checkpoint gets the values that still wait.

    def moment_of(self, path: str) -> int | None:
        """None if there is no value for the path."""
        raise NotImplementedError

    def read(self, path: str, entry: VariableEntry) -> Any:
        raise NotImplementedError

    def note_fit(self, path: str, problem: str | None, is_needed: bool) -> None:
        """Hears whether a value fits. It may refuse if a new variable needs that value."""
        raise NotImplementedError

    def value_for(self, path: str, entry: VariableEntry, wanted: Spec, is_needed: bool = False) -> Any:
        """The value for a variable, or None if there is none that fits."""
        if (value := self.read(path, entry)) is None:
            return None
        if entry.part_of and Spec(entry.part_of[0], None).fits(value):
            with tf.init_scope():
                spans = zip(entry.part_of[1], wanted.shape, strict=True)
                value = value[tuple(slice(at, at + size) for at, size in spans)]
        if wanted.fits(value):
            self.note_fit(path, None, is_needed)
            return value
        problem = f"saved as {spec_of(value).text()}, but {entry.where} makes it {wanted.text(value)}"
        self.note_fit(path, problem, is_needed)
        return None

    def give(self, entry: VariableEntry, value: Any, moment: int) -> None:
        """Sets a variable that exists already."""
        entry.overwrite(value)
        entry.mark_restored(moment)

    def has_values(self) -> bool:
        return True

    def idle_paths(self, waiting: Waiting) -> list[str]:
        """The paths for which it still has values, once the template is built."""
        return []

    def replaces(self, earlier: Offer, is_same_folder: bool, is_built: bool) -> bool:
        """Whether an earlier offer has nothing left to give or to check."""
        return earlier.has_refused

    def withdraw(self) -> None:
        """Called when another offer has taken its place."""

    def first_call_begins(self, waiting: Waiting) -> None:
        """Called before the function runs."""

    def first_call_ends(self, waiting: Waiting) -> None:
        """Called when the function has returned. Refusing here fails the call."""

    def member_added(self, entry: Entry, folder: str) -> None:
        """Called for a child or a `once` object, which may have variables to serve."""

    def member_dropped(self, entry: Entry) -> None:
        """Called when a failed call is undone."""

    def members_final(self, entries: Iterable[Entry]) -> None:
        """Called for members that can no longer be undone."""


class Waiting:
    """The offers to one template, each with the folder that the template has in it."""

    def __init__(self) -> None:
        self.offers: list[tuple[Offer, str]] = []

    def add(self, offer: Offer, folder: str, is_built: bool) -> None:
        others = []
        for old, at in self.offers:
            if offer.replaces(old, at == folder, is_built):
                old.withdraw()
            else:
                others.append((old, at))
        self.offers = [*others, (offer, folder)]

    def remove(self, offer: Offer) -> None:
        self.offers = [(other, folder) for other, folder in self.offers if other is not offer]

    def _latest_first(self, path: str) -> list[tuple[int, Offer, str]]:
        found = [(offer.moment_of(folder + path), offer, folder + path) for offer, folder in self.offers]
        return sorted(((at, offer, key) for at, offer, key in found if at is not None), key=lambda row: -row[0])

    def __contains__(self, path: str) -> bool:
        return bool(self.offers and self._latest_first(path))

    def take(self, entry: VariableEntry, wanted: Spec) -> Any:
        """The latest value for a new entry, which then counts as restored. None if there is none."""
        for moment, offer, path in self._latest_first(entry.path):
            if (value := offer.value_for(path, entry, wanted, is_needed=True)) is not None:
                entry.mark_restored(moment)
                return value
        return None

    def begin_first_call(self, left_over: Iterable[VariableEntry]) -> None:
        """Serves what is there already. A retry may make a left-over variable anew, so that need not fit."""
        for offer, _ in self.offers:
            offer.first_call_begins(self)
        for entry in left_over:
            for moment, offer, path in self._latest_first(entry.path):
                value = offer.value_for(path, entry, spec_of(entry.value)) if entry.is_behind(moment) else None
                if value is not None:
                    offer.give(entry, value, moment)

    def has_values(self) -> bool:
        return any(offer.has_values() for offer, _ in self.offers)

    def refuse_to_lose(self, template_name: str, result: str) -> None:
        """For an unbuilt template that is about to be saved or copied."""
        if self.has_values():
            raise refusal(
                template_name,
                f"saved values are waiting for its first call, and this {result} would lack them. "
                "Call it or build(...) it first.",
            )
