"""Keeps a save or a copy from losing values that still wait for a call, such as those of a head that is not in use."""

from .._errors import listing, refusal
from .._frames.heap_walk import Reach
from .._numbering import without_numbers
from .._state.paths import is_seed
from .._state.store import HasStore, Store


def idle_paths(store: Store, is_carried: bool = False) -> list[str]:
    """The waiting paths of a built template that a later call may ask for. A checkpoint carries those of a restore."""
    offers = [offer for offer, _ in store.waiting.offers if not (is_carried and offer.is_carried_along)]
    paths = [path for offer in offers for path in offer.idle_paths(store.waiting) if not is_seed(path)]
    if not paths or store.allow_new:
        return paths
    # Without `allow_new`, only a child that has not been called yet can bring new weights.
    names = {item._store.name for item in Reach([store.template()]).instances_of(HasStore)}
    return [path for path in paths if names.intersection(without_numbers(path).split("/") + path.split("/"))]


def refuse_to_lose(store: Store, result: str, is_carried: bool = False) -> None:
    if not store.built:
        store.waiting.refuse_to_lose(store.name, result)
    elif paths := idle_paths(store, is_carried):
        raise refusal(
            store.name,
            f"saved values are waiting for a call that uses them, and this {result} would lack them:\n"
            f"{listing(paths)}\nMake that call or build(...) first. "
            "To drop them for good, load with rename={name: None}.",
        )
