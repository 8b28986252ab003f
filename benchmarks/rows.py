"""Prints one group of the table's rows: `python -m benchmarks.rows GROUP [words in a row's title]`.

A group is a module with a dict `CASES`, by title. A case gives our way, and then its peers.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from .timing import Work, compare, duration

THEIRS = "`v1.make_template`"


class Peer(NamedTuple):
    name: str
    run: Work
    goal: str = ""


class Cases(dict[str, Callable[[], list[Any]]]):
    def add(self, title: str, *sizes: int) -> Callable[[Callable[..., list[Any]]], None]:
        def register(function: Callable[..., list[Any]]) -> None:
            sized = {title.format(size): functools.partial(function, size) for size in sizes}
            self.update(sized or {title: function})

        return register


def on(model: Callable[..., Any], *inputs: Any) -> Work:
    return functools.partial(model, *inputs)


def main(group: str, *words: str) -> None:
    tf.get_logger().setLevel("ERROR")
    for title, case in importlib.import_module(f".{group}", __package__).CASES.items():
        if all(word in title for word in words):
            ours, *peers = case()
            for peer, (our_time, their_time, ratio) in zip(peers, compare(ours, [peer.run for peer in peers])):
                cells = (title, duration(our_time), peer.name, duration(their_time), f"{ratio:.2f}x", peer.goal)
                print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
