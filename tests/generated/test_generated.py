"""Generated programs, in random sequences of modes, against a reference with explicit variables.

`PROGRAMS=5000 SEED=1 pytest tests/generated -s` runs many more. Each program depends only on the seed and its own
number, so `SEED=1 FIRST=1234 PROGRAMS=1` repeats one.
"""

import collections
import os
import random
import traceback

import pytest
from edits import EditTrial
from forms import Edited, Installed, Renamed, WithoutSource
from programs import Drawer
from trial import NeedlessRefusal, Trial, WrongAnswer
from writer import HEADER

TOTALS = ["programs", "compared calls", "rightful refusals", "wrong answers", "needless refusals"]


def fault_of(kind, seed, number, folder, counts):
    """A report of what went wrong in one program, or None."""
    drawer = Drawer(random.Random(f"{seed}/{number}"))
    program = drawer.program()
    trial = kind(program, folder, counts)
    counts["programs"] += 1
    try:
        trial.run(drawer.steps(program))
    except Exception as error:
        counts["needless refusals" if isinstance(error, NeedlessRefusal) else "wrong answers"] += 1
        is_verdict = isinstance(error, (NeedlessRefusal, WrongAnswer))
        what = f"{type(error).__name__}: {error}" if is_verdict else traceback.format_exc(limit=-3)
        steps = "\n".join(map(str, trial.steps))
        return f"SEED={seed} FIRST={number} PROGRAMS=1\n{trial.source.removeprefix(HEADER)}\n{steps}\n{what}"
    return None


@pytest.mark.parametrize(
    "kind, programs",
    [(Trial, 60), (EditTrial, 25), (Installed, 20), (Edited, 20), (Renamed, 20), (WithoutSource, 20)],
    ids=["calls", "edits", "installed", "on disk", "renamed", "no source"],
)
def test_generated_programs(kind, programs, tmp_path, caplog):
    caplog.set_level("ERROR", "tensorflow")  # It warns of the retracing, which is meant.
    seed, first = os.environ.get("SEED", "0"), int(os.environ.get("FIRST", "0"))
    numbers = range(first, first + int(os.environ.get("PROGRAMS", programs)))
    counts = collections.Counter()
    faults = [fault for number in numbers if (fault := fault_of(kind, seed, number, tmp_path, counts))]

    summary = "\n".join(f"{counts[name]:6} {name}" for name in TOTALS + sorted(counts.keys() - TOTALS))
    print(f"\n{summary}")
    shortest = "\n\n".join(sorted(faults, key=len)[:5])
    assert not faults, f"{summary}\n\nThe shortest faults:\n\n{shortest}"
    assert len(numbers) < 20 or counts["compared calls"] > counts["programs"] / 2
