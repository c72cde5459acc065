"""Timing, and the table at the end."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from statistics import median
from typing import TypeVar

T = TypeVar("T")
Figures = dict[str, float]


def milliseconds(work: Callable[[], object]) -> float:
    begun = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - begun)


def medians(turns: Sequence[Figures]) -> Figures:
    return {name: median(figures[name] for figures in turns) for name in turns[0]}


def in_turns(measure: Callable[[T], Figures], cases: Sequence[T], rounds: int) -> list[Figures]:
    """Shared cores have slow spells. So the cases alternate, and each figure is the median of its turns."""
    turns = zip(*([measure(case) for case in cases] for _ in range(rounds)), strict=True)
    return [medians(own) for own in turns]


def print_runs(titles: Sequence[str], runs: Sequence[Sequence[Figures]]) -> None:
    """Each case's median over the runs. The second case's ratio to the first is taken within each run."""
    rows = []
    for name in runs[0][0]:
        row: list[str | float | None] = [name]
        row += [
            median(own[name] for own in case) if name in case[0] else None for case in zip(*runs, strict=True)
        ]
        pairs = ((run[0][name], run[1].get(name, 0)) for run in runs if len(run) > 1)
        ratios = sorted(second / first for first, second in pairs if first > 0 and second > 0)
        rows.append([*row, f"{median(ratios):.3g} ({ratios[0]:.3g} to {ratios[-1]:.3g})" if ratios else None])
    print_table([f"Median of {len(runs)} runs", *titles, "Second to first"], rows)


def joined(parts: Iterable[Sequence[Figures]]) -> list[Figures]:
    """The figures of several parts of one run, by case."""
    cases = zip_longest(*parts, fillvalue=Figures())
    return [{name: figure for own in case for name, figure in own.items()} for case in cases]


def wait_for(what: str, look: Callable[[], T | None], pause: float = 0.002, limit: float = 300) -> T:
    deadline = time.monotonic() + limit
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(pause)
    return found


def progress(text: str) -> None:
    print(time.strftime("%T"), text, file=sys.stderr, flush=True)


def print_table(heading: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
    """As Markdown, with three significant digits or more."""

    def cell(value: str | float | None) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    print("|", " | ".join(heading), "|\n" + "|---" * len(heading) + "|")
    for row in rows:
        print("|", " | ".join(map(cell, row)), "|", flush=True)
