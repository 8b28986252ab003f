"""Prints the table of docs/performance.md: `python -m benchmarks [words in a row's title]`."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import platform
import subprocess
import sys

import tensorflow as tf

from .memory import growth_in_bytes

# Whole models come first. Each group has a process of its own, as TF1's layers need Keras 2.
GROUPS = {
    "gpt2_cases": {},
    "tf1_cases": {"TF_USE_LEGACY_KERAS": "1"},
    "compiled_cases": {},
    "values_cases": {},
    "cases": {},
}


def main(words: list[str]) -> None:
    print(f"TensorFlow {tf.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores\n")
    if words in ([], ["memory"]):
        for title, growth in growth_in_bytes():
            print(f"Resident memory over 100,000 {title} calls: {growth / 1024:+.0f} KiB\n")
    print("| work | ours | against | theirs | speed-up | goal |\n| --- | --- | --- | --- | --- | --- |", flush=True)
    for group, variables in GROUPS.items():
        command = [sys.executable, "-m", f"{__package__}.rows", group, *words]
        subprocess.run(command, env={**os.environ, **variables}, check=True)
    subprocess.run([sys.executable, "-m", f"{__package__}.stacking", *words], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
