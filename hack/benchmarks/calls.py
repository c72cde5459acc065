"""The kubelet's calls for plain claims."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from statistics import median

from .api import CLAIMS, Api, Object
from .drivers import Driver
from .figures import Figures, medians, milliseconds

CALLS = 60
BURSTS = 5


def one_claim(api: Api, driver: Driver, claim: Object) -> Figures:
    return {
        "One API read, ms": milliseconds(partial(api.send, "GET", f"{CLAIMS}/{claim['name']}")),
        "Prepare, ms": milliseconds(partial(driver.prepare, claim)),
        "Unprepare, ms": milliseconds(partial(driver.unprepare, claim)),
    }


def back_to_back(api: Api, driver: Driver) -> Figures:
    claims = [api.allocate(gpu) for gpu in islice(cycle(api.whole_gpus()), CALLS)]
    figures = medians([one_claim(api, driver, claim) for claim in claims])
    return figures | {
        "A prepare, in API reads": figures["Prepare, ms"] / figures["One API read, ms"],
        "A call with no claim, ms": median(milliseconds(driver.prepare_nothing) for _ in range(CALLS)),
    }


def at_once(api: Api, driver: Driver) -> Figures:
    gpus = api.whole_gpus()
    with ThreadPoolExecutor(len(gpus)) as threads:

        def burst() -> float:
            claims = [api.allocate(gpu) for gpu in gpus]
            took = milliseconds(lambda: list(threads.map(driver.prepare, claims)))
            for claim in claims:
                driver.unprepare(claim)
            return took

        return {f"{len(gpus)} prepares at once, ms": median(burst() for _ in range(BURSTS))}


def restart(api: Api, driver: Driver) -> Figures:
    claim = api.allocate(api.whole_gpus()[0])
    driver.stop()
    took = milliseconds(driver.start) + milliseconds(partial(driver.prepare, claim))
    driver.unprepare(claim)
    return {"From a restart to the first prepare, ms": took}
