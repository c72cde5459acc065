"""The drivers in turns on one node, with the same NVML and the same driver files."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from . import containers, drivers, rest
from .api import CLAIMS, PODS, Api, Object
from .drivers import Driver
from .figures import Figures, in_turns, milliseconds, print_table, progress, wait_for

CALLS = 60
ROUNDS = 9
BURSTS = 5
# For a driver's own work in the background, and the API server's, to end.
SETTLE_SECONDS = 5
NO_RATE_LIMIT = ["--kube-api-qps=10000", "--kube-api-burst=10000"]


def run(root: Path | None, go: tuple[Path, Path] | None) -> None:
    api, root = Api(), root or drivers.simulated_root()
    labels = {"resource.kubernetes.io/admin-access": "true"}
    api.send("PATCH", "/api/v1/namespaces/default", {"metadata": {"labels": labels}})

    commands = [drivers.our_command(root), *([drivers.go_command(root, *go) + NO_RATE_LIMIT] if go else [])]
    with drivers.running(api, commands[0]) as driver:
        ours = _measure(api, driver, drivers.PROGRAMS / "gpu-dra", drivers.PROGRAMS / "gpu-dra-hook")
        ours |= _with_held_claims(api, driver, [0, 200, 2000], ROUNDS)
    ours |= _pod_start(api)
    calls = _calls_in_turns(api, commands)
    ours = calls[0] | ours
    if not go:
        return print_table(["Median", "gpu-dra"], ours.items())

    with drivers.running(api, commands[1]) as driver:
        # Its time grows with each claim that it holds, so that 2,000 would take hours.
        lifted = calls[1] | _measure(api, driver, *go) | _with_held_claims(api, driver, [200], rounds=1)
    with drivers.running(api, drivers.go_command(root, *go)) as driver:
        shipped = _calls(api, driver)
    ratios = {name: lifted[name] / ours[name] for name in lifted if ours[name] > 0 and lifted[name] > 0}
    print_table(
        ["Median", "gpu-dra", "Go, no rate limit", "Ratio", "Go, as shipped"],
        ([name, *(column.get(name) for column in (ours, lifted, ratios, shipped))] for name in ours),
    )


def _measure(api: Api, driver: Driver, *programs: Path) -> Figures:
    size = {"Plugin and hook, MB": sum(map(_stripped_bytes, programs)) / 1e6}
    return rest.figures(api, driver) | _container_start(api, driver) | size


def _stripped_bytes(program: Path) -> int:
    copy = drivers.SCRATCH / "stripped"
    subprocess.run(["strip", "-o", copy, program], check=True)
    return copy.stat().st_size


def _calls_in_turns(api: Api, commands: list[list[str]]) -> list[Figures]:
    progress("prepares, unprepares and restarts")

    def turn(command: list[str]) -> Figures:
        with drivers.running(api, command) as driver:
            return _calls(api, driver) | _restart(api, driver)

    return in_turns(turn, commands, ROUNDS)


def _back_to_back(api: Api, driver: Driver) -> list[float]:
    """Reading a claim, preparing it and unpreparing it."""
    claims = [api.allocate(gpu) for gpu in islice(cycle(api.whole_gpus()), CALLS)]
    reads = [milliseconds(partial(api.send, "GET", f"{CLAIMS}/{claim['name']}")) for claim in claims]
    calls = [
        [milliseconds(partial(call, claim)) for call in (driver.prepare, driver.unprepare)]
        for claim in claims
    ]
    return [median(times) for times in (reads, *zip(*calls, strict=True))]


def _calls(api: Api, driver: Driver) -> Figures:
    names = ["One API read, ms", "Prepare, ms", "Unprepare, ms"]
    figures = dict(zip(names, _back_to_back(api, driver), strict=True))
    figures["A prepare of no claim, ms"] = median(milliseconds(driver.prepare_nothing) for _ in range(CALLS))
    gpus = api.whole_gpus()
    with ThreadPoolExecutor(len(gpus)) as threads:

        def burst() -> float:
            claims = [api.allocate(gpu) for gpu in gpus]
            took = milliseconds(lambda: list(threads.map(driver.prepare, claims)))
            for claim in claims:
                driver.unprepare(claim)
            return took

        return figures | {f"{len(gpus)} prepares at once, ms": median(burst() for _ in range(BURSTS))}


def _container_start(api: Api, driver: Driver) -> Figures:
    progress("container starts")
    claim = api.allocate(api.whole_gpus()[0])
    edits = containers.edits_of(driver.prepare(claim))
    figures = {
        "Added to a container's start, ms": containers.added_milliseconds(containers.SMALL_IMAGE, edits),
        "The same with 2,000 libraries, ms": containers.added_milliseconds(
            containers.image_with_libraries(2000), edits
        ),
        "Mounts and hooks": sum(len(edit.get(kind, [])) for edit in edits for kind in ("mounts", "hooks")),
    }
    driver.unprepare(claim)
    return figures


def _pod_start(api: Api) -> Figures:
    """For scale: a pod with no claim and no image to pull, from its creation until it is reported as running."""
    progress("pod starts")
    spec = {"containers": [{"name": "main", "image": "debian:stable-slim"}]}

    def create_and_wait() -> None:
        name = api.send("POST", PODS, {"metadata": {"generateName": "bench-"}, "spec": spec})["metadata"][
            "name"
        ]
        wait_for(
            "a pod", lambda: api.send("GET", f"{PODS}/{name}")["status"]["phase"] == "Running", pause=0.02
        )

    took = median(milliseconds(create_and_wait) for _ in range(ROUNDS))
    api.raw("DELETE", PODS)
    wait_for("the pods' end", lambda: not api.send("GET", PODS)["items"], pause=0.5)
    return {"A whole pod's start without a claim, ms": took}


def _restart(api: Api, driver: Driver) -> Figures:
    claim = api.allocate(api.whole_gpus()[0])
    driver.stop()
    took = milliseconds(driver.start) + milliseconds(partial(driver.prepare, claim))
    driver.unprepare(claim)
    return {"Restart to serving, ms": took}


def _with_held_claims(api: Api, driver: Driver, counts: list[int], rounds: int) -> Figures:
    """The last claims stay prepared, so this comes last."""
    progress("claims held")
    gpu = api.whole_gpus()[0]
    # Admin access lets any number of claims have one GPU.
    claims = [api.allocate(gpu, admin_access=True) for _ in range(max(counts))]
    held: list[Object] = []

    def turn(count: int) -> Figures:
        while len(held) > count:
            driver.unprepare(held.pop())
        for claim in claims[len(held) : count]:
            driver.prepare(claim)
            held.append(claim)
        time.sleep(SETTLE_SECONDS)
        read, prepare, _ = _back_to_back(api, driver)
        return {
            f"Prepare with {count:,} claims held, ms": prepare,
            # It shows whether the cores were slower then.
            f"One API read with {count:,} held, ms": read,
        }

    return {name: figure for own in in_turns(turn, counts, rounds) for name, figure in own.items()}
