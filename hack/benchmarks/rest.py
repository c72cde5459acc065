"""What a driver costs while nothing happens, and what the first call costs afterwards."""

import time
from functools import partial

from .api import Api
from .drivers import Driver
from .figures import Figures, medians, milliseconds, progress

ROUNDS = 3
SECONDS = 60
# As many as our chart asks of the kubelet in that time.
PROBES = 18
# Both together outlast the 90 s for which the API server keeps an idle connection.
SECONDS_BEFORE = 35


def figures(api: Api, driver: Driver) -> Figures:
    gpus = api.whole_gpus()

    def rest_and_prepare() -> Figures:
        cost, claim = _rest(api, driver, "At rest"), api.allocate(gpus[0])
        took = milliseconds(partial(driver.prepare, claim))
        driver.unprepare(claim)
        return cost | {"The first prepare after that, ms": took}

    empty = medians([rest_and_prepare() for _ in range(ROUNDS)])
    claims = [api.allocate(gpu) for gpu in gpus]
    for claim in claims:
        driver.prepare(claim)
    full = _rest(api, driver, f"At rest with {len(claims)} claims")
    for claim in claims:
        driver.unprepare(claim)
    return empty | full


def _rest(api: Api, driver: Driver, title: str) -> Figures:
    progress(title)
    time.sleep(SECONDS_BEFORE)
    writes, cpu = api.writes_so_far(), driver.cpu_seconds()
    for _ in range(PROBES):
        time.sleep(SECONDS / PROBES)
        driver.probe()
    first, others = (
        100 * (now - then) / SECONDS for now, then in zip(driver.cpu_seconds(), cpu, strict=True)
    )
    return {
        f"{title}: % of a core": first + others,
        f"{title}: of that, in NVML's own processes": others,
        f"{title}: memory, MiB": driver.mebibytes(),
        f"{title}: API writes in {SECONDS} s": api.writes_so_far() - writes,
    }
