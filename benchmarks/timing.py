"""Times rivals in turns, so that a noisy machine slows all alike."""

import statistics
import time
from collections.abc import Callable

Work = Callable[[], object]

_SECONDS_PER_TURN = 0.02
_SECONDS_PER_ROW = 3.0
_FEWEST_ROUNDS = 3
_SLOWEST_WARMED = 5.0  # Seconds. A quicker first call may be a trace, which says nothing about later calls.


def _seconds_per_call(work: Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def compare(ours: Work, peers: list[Work]) -> list[tuple[float, float, float]]:
    """For each peer: our median time, its median time, and the median of the rounds' ratios."""
    rivals = [ours, *peers]
    calls = []
    for work in rivals:
        first = _seconds_per_call(work, 1)
        warm = first if first > _SLOWEST_WARMED else min(_seconds_per_call(work, 1) for _ in range(2))
        calls.append(max(1, int(_SECONDS_PER_TURN / warm)))
    rounds: list[list[float]] = []
    end = time.perf_counter() + _SECONDS_PER_ROW
    while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < end:
        rounds.append([_seconds_per_call(work, count) for work, count in zip(rivals, calls)])
    our_times, *their_times = zip(*rounds)
    median = statistics.median
    return [
        (median(our_times), median(times), median(b / a for a, b in zip(our_times, times))) for times in their_times
    ]


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us" if seconds < 1e-4 else f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"
