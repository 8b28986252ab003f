"""Names with an automatic number: "dense", "dense_1", "dense_2"."""

import itertools
import re

_NUMBERED = re.compile(r"(.+)_(\d+)", re.DOTALL)
_NUMBERS = re.compile(r"(_\d+)+(?=/|$)")  # The second "layer_1" is "layer_1_1".


def numbered(base: str, number: int) -> str:
    return f"{base}_{number}" if number else base


def split_number(name: str) -> tuple[str, int]:
    """The opposite of `numbered`."""
    return (match[1], int(match[2])) if (match := _NUMBERED.fullmatch(name)) else (name, 0)


def base_of(name: str) -> str:
    return split_number(name)[0]


def without_numbers(path: str) -> str:
    """With no number at the end of any part."""
    return _NUMBERS.sub("", path)


def with_folders(path: str) -> list[str]:
    """Of "a/b/w": "a", "a/b" and "a/b/w"."""
    return list(itertools.accumulate(path.split("/"), "{}/{}".format))
