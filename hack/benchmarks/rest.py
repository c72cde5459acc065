"""What a driver costs while nothing happens, and what the first call costs afterwards."""

import time
from functools import partial

from .api import Api
from .drivers import Driver
from .figures import Figures, milliseconds

SECONDS = 60
# As many as each driver's chart asks of the kubelet in that time.
OUR_PROBES, GO_PROBES = 18, 2
# Both together outlast the 90 s for which the API server keeps an idle connection.
SECONDS_BEFORE = 35


def figures(api: Api, driver: Driver, probes: int) -> Figures:
    """Half of the GPUs have a claim meanwhile."""
    gpus = api.whole_gpus()
    for gpu in gpus[1::2]:
        driver.prepare(api.allocate(gpu))
    time.sleep(SECONDS_BEFORE)
    writes, cpu = api.writes_so_far(), driver.cpu_seconds()
    for _ in range(probes):
        time.sleep(SECONDS / probes)
        driver.probe()
    first, others = (
        100 * (now - then) / SECONDS for now, then in zip(driver.cpu_seconds(), cpu, strict=True)
    )
    return {
        "CPU at rest, % of a core": first + others,
        "Of that, in child processes": others,
        **driver.memory(),
        f"API writes at rest, in {SECONDS} s": api.writes_so_far() - writes,
        "The first prepare after that, ms": milliseconds(partial(driver.prepare, api.allocate(gpus[0]))),
    }
