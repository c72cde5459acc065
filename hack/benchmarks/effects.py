"""Prepares that change a GPU, on a simulator that is as slow as real GPUs."""

import subprocess
import time
from contextlib import ExitStack
from functools import partial

from . import drivers
from .api import Api
from .drivers import NO_RATE_LIMIT, GoDriver
from .figures import Figures, in_turns, joined, milliseconds, print_runs, progress

MIG_CHANGE_MILLISECONDS = 1000
WAKE_MILLISECONDS = 1000
MPS = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": {"strategy": "MPS"}}
# For a driver's own work in the background to end.
SETTLE_SECONDS = 3


def run(go: GoDriver | None, runs: int) -> None:
    api, cases = Api(), [None, *([go] if go else [])]
    parts = [partial(_partitions, api, 0), partial(_partitions, api, WAKE_MILLISECONDS), partial(_mps, api)]
    results = [joined(in_turns(part, cases, rounds=1) for part in parts) for _ in range(runs)]
    print_runs(["gpu-dra", "Go, no rate limit"][: len(cases)], results)


def _command(go: GoDriver | None, gate: str, wake: int) -> list[str]:
    root, flag = drivers.simulated_root(gpus=2), f"--feature-gates={gate}=true"
    drivers.simulator("latency", root, f"--wake={wake}", f"--mig={MIG_CHANGE_MILLISECONDS}")
    return go.command(root, flag, *NO_RATE_LIMIT) if go else drivers.our_command(root, flag)


def _partitions(api: Api, wake: int, go: GoDriver | None) -> Figures:
    progress("partitions")
    with drivers.running(api, _command(go, "DynamicMIG", wake)) as driver:

        def timed(*partitions: str) -> float:
            claims = [api.allocate(partition) for partition in partitions]
            time.sleep(SETTLE_SECONDS)
            return milliseconds(partial(driver.prepare_at_once, claims))

        own, other = (
            [name for name in api.devices("profile", "1g.10gb") if gpu in name] for gpu in ("gpu-0", "gpu-1")
        )
        mode = "without persistence mode" if wake else "in persistence mode"
        figures = {f"A GPU's first partition {mode}, ms": timed(own[0])}
        if not wake:
            figures["A further partition, ms"] = timed(own[1])
            figures["One more, and another GPU's first at once, ms"] = timed(own[2], other[0])
        return figures


def _mps(api: Api, go: GoDriver | None) -> Figures:
    progress("MPS")
    with drivers.running(api, _command(go, "MPSSupport", WAKE_MILLISECONDS)) as driver, ExitStack() as stack:
        if not go:
            # The chart runs this in a pod that is always there.
            places = [f"--volume-root={drivers.VOLUME_ROOT}", f"--proc-root={drivers.SIMULATED}/proc"]
            supervisor = subprocess.Popen(
                [drivers.PROGRAMS / "gpu-dra", "mps", *places], stderr=subprocess.DEVNULL
            )
            stack.callback(stack.enter_context(supervisor).terminate)
        claim = api.allocate("gpu-0", config=MPS)
        time.sleep(SETTLE_SECONDS)
        took = milliseconds(partial(driver.prepare, claim))
        driver.unprepare(claim)
        return {"A prepare with MPS, ms": took}
