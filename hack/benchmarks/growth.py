"""The time of one operation on a node of the usual size, and on one with ten times as much."""

import subprocess
import time
import uuid
from contextlib import ExitStack
from functools import partial
from statistics import median

from . import calls, drivers
from .api import PODS, Api, Object
from .figures import Figures, in_turns, joined, milliseconds, print_runs, progress

PARTS = ["shares", "processes", "partitions", "restart"]
WRITTEN = ["resourceclaims", "resourceslices"]
SHARES = ["--consumable-shares=1000"]


def run(parts: list[str], runs: int) -> None:
    api = Api()

    def part(name: str) -> list[Figures]:
        progress(name)
        match name:
            case "shares":
                return _shares(api, {"gpu-0": 50, "gpu-1": 500})
            case "processes":
                return _processes(api, [500, 5000])
            case "partitions":
                return in_turns(partial(_partitions, api), [4, 32], rounds=1)
            case _:
                return in_turns(partial(_restart, api), [50, 500], rounds=1)

    print_runs(["Usual", "Large"], [joined(map(part, parts)) for _ in range(runs)])


def _share(api: Api, gpu: str) -> Object:
    return api.allocate(gpu, result={"shareID": str(uuid.uuid4()), "consumedCapacity": {"shares": "1"}})


def _wait_for_statuses(claims: int) -> None:
    """The plugin goes through its claims in the background, at most 50 a second."""
    time.sleep(2 + claims / 40)


def _shares(api: Api, held: dict[str, int]) -> list[Figures]:
    with drivers.running(api, drivers.our_command(drivers.simulated_root(), *SHARES)) as driver:
        for gpu, count in held.items():
            for _ in range(count):
                driver.prepare(_share(api, gpu))
        _wait_for_statuses(sum(held.values()))
        claims = {gpu: [_share(api, gpu) for _ in range(calls.CALLS)] for gpu in held}

        def one(gpu: str) -> Figures:
            figures = calls.one_claim(api, driver, claims[gpu].pop())
            return {"Shares of one GPU": held[gpu], "A share's prepare, ms": figures["Prepare, ms"]}

        return in_turns(one, list(held), calls.CALLS)


def _processes(api: Api, counts: list[int]) -> list[Figures]:
    # The claims' pod has no process, as at the end of a pod. It only has to exist, or they would lose it.
    spec = {"containers": [{"name": "main", "image": "unused"}], "schedulerName": "none"}
    pod = api.send("POST", PODS, {"metadata": {"generateName": "bench-"}, "spec": spec})["metadata"]
    with drivers.running(api, drivers.our_command(drivers.simulated_root())) as driver:

        def unprepare() -> float:
            claim = api.allocate("gpu-0", pod=pod)
            driver.prepare(claim)
            time.sleep(0.02)
            return milliseconds(partial(driver.unprepare, claim))

        def among(count: int) -> Figures:
            with ExitStack() as stack:
                for _ in range(count):
                    stack.callback(stack.enter_context(subprocess.Popen(["sleep", "1h"])).kill)
                took = median(unprepare() for _ in range(21))
            # The kernel frees ended processes in the background.
            time.sleep(1)
            return {"Host processes": count, "An unprepare of a claim with a pod, ms": took}

        figures = in_turns(among, counts, rounds=1)
    api.raw("DELETE", PODS)
    return figures


def _partitions(api: Api, gpus: int) -> Figures:
    command = drivers.our_command(drivers.simulated_root(gpus), "--feature-gates=DynamicMIG=true")
    with drivers.running(api, command) as driver:
        claims = [api.allocate(name) for name in api.devices("profile", "1g.10gb")]
        writes = api.writes_so_far("resourceslices")
        prepares = milliseconds(partial(driver.prepare_at_once, claims))
        _wait_for_statuses(len(claims))
        unprepares = milliseconds(partial(driver.unprepare_at_once, claims))
        time.sleep(3)
        return {
            "On-demand partitions at once": len(claims),
            "Their prepares, ms for each": prepares / len(claims),
            "Their unprepares, ms for each": unprepares / len(claims),
            "Unprepares that passed their limit": driver.log().count("has ended, and its devices are"),
            "Slice writes meanwhile": api.writes_so_far("resourceslices") - writes,
        }


def _restart(api: Api, held: int) -> Figures:
    with drivers.running(api, drivers.our_command(drivers.simulated_root(), *SHARES)) as driver:
        for number in range(held):
            driver.prepare(_share(api, f"gpu-{1 + number % 7}"))
        _wait_for_statuses(held)
        claim, writes = _share(api, "gpu-0"), api.writes_so_far(*WRITTEN)
        times = []
        for _ in range(5):
            driver.stop()
            times.append(milliseconds(driver.start) + milliseconds(partial(driver.prepare, claim)))
            driver.unprepare(claim)
        _wait_for_statuses(held)
        return {
            "Claims held in a restart": held,
            "From the restart to the first prepare, ms": median(times),
            "Writes to claims and slices after it": api.writes_so_far(*WRITTEN) - writes,
        }
