"""The drivers in turns on one node, with the same NVML and the same driver files."""

import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from . import calls, containers, drivers, rest
from .api import Api
from .drivers import NO_RATE_LIMIT, Driver, GoDriver
from .figures import Figures, in_turns, joined, milliseconds, print_runs, progress

TURNS = 3
PARTS = ["calls", "containers", "rest", "files"]
HEALTH_CHECK = "--feature-gates=NVMLDeviceHealthCheck=true"


def run(root: Path | None, go: GoDriver | None, parts: list[str], runs: int) -> None:
    api, root = Api(), root or drivers.simulated_root()
    ours = drivers.our_command(root)
    commands = [ours, *([go.command(root, *NO_RATE_LIMIT)] if go else [])]

    def each(measure: Callable[[Driver], Figures], cases: list[list[str]], turns: int = 1) -> list[Figures]:
        def turn(command: list[str]) -> Figures:
            with drivers.running(api, command) as driver:
                return measure(driver)

        return in_turns(turn, cases, turns)

    def timed_calls(driver: Driver) -> Figures:
        return calls.back_to_back(api, driver) | calls.at_once(api, driver) | calls.restart(api, driver)

    def part(name: str) -> list[Figures]:
        progress(name)
        match name:
            case "calls":
                return each(timed_calls, commands, TURNS) + each(
                    timed_calls, [go.command(root)] if go else []
                )
            case "containers":
                return each(lambda driver: _container_start(api, driver), commands)
            case "rest":
                with_ours = each(lambda driver: rest.figures(api, driver, rest.OUR_PROBES), [ours])
                checking = [[*command, HEALTH_CHECK] for command in commands[1:]]
                return with_ours + each(lambda driver: rest.figures(api, driver, rest.GO_PROBES), checking)
            case _:
                programs = [[drivers.PROGRAMS / "gpu-dra", drivers.PROGRAMS / "gpu-dra-hook"]]
                programs += [[go.plugin, go.hook]] if go else []
                return joined([[_size(own) for own in programs], in_turns(_volume, [root], TURNS)])

    results = [joined(map(part, parts)) for _ in range(runs)]
    print_runs(
        ["gpu-dra", "Go, no rate limit, and at rest with its health check", "Go, as shipped"][
            : len(results[0])
        ],
        results,
    )


def _container_start(api: Api, driver: Driver) -> Figures:
    edits = containers.edits_of(driver.prepare(api.allocate(api.whole_gpus()[0])))
    figures = {
        f"Added to a container's start under {runtime}, ms": containers.added_milliseconds(
            runtime, containers.SMALL_IMAGE, edits
        )
        for runtime in containers.RUNTIMES
    }
    large = containers.image_with_libraries(2000)
    return figures | {
        "The same under runc with 2,000 libraries, ms": containers.added_milliseconds("runc", large, edits),
        "Mounts and hooks": sum(len(edit.get(kind, [])) for edit in edits for kind in ("mounts", "hooks")),
    }


def _size(programs: list[Path]) -> Figures:
    def stripped_bytes(program: Path) -> int:
        copy = drivers.SCRATCH / "stripped"
        subprocess.run(["strip", "-o", copy, program], check=True)
        return copy.stat().st_size

    return {"Plugin and hook, stripped, MB": sum(map(stripped_bytes, programs)) / 1e6}


def _volume(root: Path) -> Figures:
    """Both read their files from the page cache, and start on a disk with nothing left to write."""
    built, copied = drivers.SCRATCH / "built", drivers.SCRATCH / "copied"

    def timed(*command: str | Path) -> float:
        subprocess.run(["sync"], check=True)
        return milliseconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))

    build = timed(
        drivers.PROGRAMS / "gpu-dra", "volume", "build", f"--driver-root={root}", f"--output={built}"
    )
    copy = timed("sh", "-c", 'cp -a "$0" "$1" && find "$1" -type f,d -exec sync {} +', built, copied)
    for directory in (built, copied):
        shutil.rmtree(directory)
    return {"Building the volume, ms": build, "The same, in copies and syncs of its files": build / copy}
