"""Prints the table of docs/performance.md: `python -m benchmarks [words in a row's title]`."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import platform
import sys

import tensorflow as tf

from .cases import CASES
from .memory import growth_in_bytes
from .timing import compare, duration


def main(words: list[str]) -> None:
    tf.get_logger().setLevel("ERROR")
    print(f"TensorFlow {tf.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores\n")
    # First, while the heap has nothing left of the large cases.
    if words in ([], ["memory"]):
        for title, growth in growth_in_bytes():
            print(f"Resident memory over 100,000 {title} calls: {growth / 1024:+.0f} KiB\n")
    print("| work | ours | against | theirs | speed-up | goal |\n| --- | --- | --- | --- | --- | --- |")
    for title, case in CASES.items():
        if all(word in title for word in words):
            ours, *peers = case()
            for peer, (our_time, their_time, ratio) in zip(peers, compare(ours, [peer.run for peer in peers])):
                cells = (title, duration(our_time), peer.name, duration(their_time), f"{ratio:.2f}x", peer.goal)
                print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
