"""Copies of one node's slices, on the real API server and scheduler. The copies have no kubelet."""

import json
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from . import drivers
from .api import CLAIMS, DRIVER, GROUP, NODE, PODS, SLICES, Api, Object
from .figures import Figures, medians, milliseconds, print_table, progress, wait_for

PODS_IN_A_TURN = 5
COPY = {"bench": "copy"}
TIMED = {"bench": "timed"}
ON_DEMAND = "--feature-gates=DynamicMIG=true"
OFFERS = {
    "whole": [],
    "on-demand": [ON_DEMAND],
    "profiles": [ON_DEMAND, "--mig-profiles=1g.10gb,3g.40gb"],
    "earlier": [ON_DEMAND],
}
PARTS = list(OFFERS)
PROTOBUF = "application/vnd.kubernetes.protobuf"


def run(node_counts: list[int], earlier: Path | None, parts: list[str], runs: int) -> None:
    api, chart = Api(), f"{os.environ['REPOSITORY']}/charts/gpu-dra"
    classes = subprocess.check_output(["helm", "template", chart, "--show-only=templates/deviceclasses.yaml"])
    subprocess.run(["kubectl", "apply", "--filename=-"], input=classes, check=True, stdout=subprocess.DEVNULL)
    programs = {offer: earlier if offer == "earlier" else drivers.PROGRAMS / "gpu-dra" for offer in parts}
    models = {offer: _publish(api, program, OFFERS[offer]) for offer, program in programs.items() if program}

    rows: list[list[str | float]] = []
    for present, count in zip([0, *node_counts], node_counts, strict=False):
        for number in range(present, count):
            _add_node(api, f"copy-{number}")
        turns: dict[str, list[Figures]] = {offer: [] for offer in models}
        for number in range(runs):
            # Each run starts with the last one's slices, which take minutes to replace.
            for offer in list(models)[:: -1 if number % 2 else 1]:
                progress(f"{offer}, {count} nodes")
                slices, sizes = models[offer]
                _copy(slices, count)
                turns[offer].append(sizes | _measure(api, DRIVER if offer == "whole" else "mig.nvidia.com"))
                progress(str({name: round(figure, 2) for name, figure in turns[offer][-1].items()}))
        rows += [[offer, count, *medians(own).values()] for offer, own in turns.items()]
    print_table(["Offer", "Nodes", *next(iter(turns.values()))[0]], rows)


def _publish(api: Api, program: Path, flags: list[str]) -> tuple[list[Object], Figures]:
    """The slices of one real plugin, and their sizes in the form that the API server stores."""
    with drivers.running(api, drivers.our_command(drivers.simulated_root(), *flags, program=program)):
        time.sleep(2)
        slices = api.slices()
        stored = sum(
            len(api.raw("GET", f"{SLICES}/{item['metadata']['name']}", accept=PROTOBUF)) for item in slices
        )
    devices = sum(len(item["spec"].get("devices", [])) for item in slices)
    return slices, {"Devices": devices, "Slices": len(slices), "Stored KiB": stored / 1024}


def _add_node(api: Api, name: str) -> None:
    room = {"pods": "110", "cpu": "96", "memory": "1Ti"}
    node = {"metadata": {"name": name, "labels": COPY}, "status": {"capacity": room, "allocatable": room}}
    api.raw("POST", "/api/v1/nodes", node)
    for number in range(0, 8, 2):
        api.allocate(f"gpu-{number}", node=name)


# The slices that each copy has now.
_copied: dict[str, list[Object]] = {}


def _copy(slices: list[Object], count: int) -> None:
    def write(names: list[str]) -> None:
        api = Api()
        for name in (name for name in names if _copied.get(name) is not slices):
            present, _copied[name] = len(_copied.get(name, [])), slices
            for at, item in enumerate(slices):
                spec = json.loads(json.dumps(item["spec"]).replace(f'"{NODE}"', f'"{name}"'))
                verb, path = ("PUT", f"{SLICES}/{name}-{at}") if at < present else ("POST", SLICES)
                api.raw(verb, path, {"metadata": {"name": f"{name}-{at}"}, "spec": spec}, accept=PROTOBUF)
            for at in range(len(slices), present):
                api.raw("DELETE", f"{SLICES}/{name}-{at}", accept=PROTOBUF)

    names = [f"copy-{number}" for number in range(count)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(write, (names[first::3] for first in range(3))))


def _measure(api: Api, device_class: str) -> Figures:
    _wait_until_quiet()
    scheduling = median(_schedule(api, device_class) for _ in range(PODS_IN_A_TURN))
    lists = [SLICES, f"{GROUP}/resourceclaims", f"{GROUP}/deviceclasses", "/api/v1/nodes"]
    raw = sum(milliseconds(partial(api.raw, "GET", path)) for path in lists) / 1000
    seconds, mebibytes = _run_status()
    api.raw("DELETE", f"{PODS}?gracePeriodSeconds=0")
    timed = f"{CLAIMS}?labelSelector=bench=timed"
    api.raw("DELETE", timed)
    wait_for("the claims' end", lambda: not api.send("GET", timed)["items"], pause=0.5)
    return {
        "Scheduling a claim, ms": scheduling,
        "`status`, s": seconds,
        "The same, in raw lists": seconds / raw,
        "`status`, MiB": mebibytes,
    }


def _wait_until_quiet() -> None:
    """The scheduler and the controller manager take a while to follow many writes."""

    def idle_ticks() -> int:
        return int(Path("/proc/stat").read_text().split()[4])

    def is_quiet() -> bool:
        before = idle_ticks()
        time.sleep(2)
        return idle_ticks() - before > 0.8 * 2 * os.sysconf("SC_CLK_TCK") * (os.cpu_count() or 1)

    wait_for("an idle machine", is_quiet)


def peak_mebibytes(pid: int) -> float:
    """A process's peak so far. One that has ended has none."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0


def _run_status() -> tuple[float, float]:
    """Its seconds and its peak in MiB. What wait4 reports would include this process's memory."""
    begun, peak = time.perf_counter(), 0.0
    with subprocess.Popen([drivers.PROGRAMS / "gpu-dra", "status"], stdout=subprocess.DEVNULL) as status:
        while status.poll() is None:
            peak = max(peak, peak_mebibytes(status.pid))
            time.sleep(0.005)
    if status.returncode:
        raise RuntimeError("gpu-dra status has failed")
    return time.perf_counter() - begun, peak


def _schedule(api: Api, device_class: str) -> float:
    """From a pod's creation until it has a node, for a claim of one device."""
    devices = {"requests": [{"name": "gpu", "exactly": {"deviceClassName": device_class}}]}
    metadata = {"generateName": "bench-", "labels": TIMED}
    claim = api.send("POST", CLAIMS, {"metadata": metadata, "spec": {"devices": devices}})
    name = claim["metadata"]["name"]
    spec = {
        "containers": [{"name": "main", "image": "unused"}],
        "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
        "nodeSelector": COPY,
        # A node without a kubelet is tainted as not ready.
        "tolerations": [{"operator": "Exists"}],
    }
    # The scheduler must have heard of the claim, or the pod waits for its retry.
    time.sleep(0.5)

    def create_and_wait() -> None:
        api.raw("POST", PODS, {"metadata": {"name": name}, "spec": spec})
        wait_for("a node", lambda: api.send("GET", f"{PODS}/{name}")["spec"].get("nodeName"), pause=0.01)

    return milliseconds(create_and_wait)
