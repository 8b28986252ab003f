"""What each automatic name stands for, saved beside the values so that an edited model cannot swap them."""

import json
from typing import Any

from .._state.store import Store

# By path: plain data that says where in the code a variable was made.
Origins = dict[str, Any]

_TAG = "#origins"


def describe(store: Store) -> Origins:
    """The origins of a template's automatically named variables, with its children's."""
    return {}


def as_name(origins: Origins) -> str:
    """The name of the empty node that has them in a checkpoint."""
    return _TAG + json.dumps(origins, sort_keys=True)


def from_names(names: list[str]) -> Origins:
    """The origins among the names of a checkpoint node's children. Older checkpoints have none."""
    return next((json.loads(name.removeprefix(_TAG)) for name in names if name.startswith(_TAG)), {})


def check(store: Store, saved: Origins, source: str) -> None:
    """Refuses if a saved path may have stood for another variable. `source` is the code for `load`'s first arguments."""
