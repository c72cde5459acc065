"""Copies of one node's slices, on the real API server and scheduler. The copies have no kubelet."""

import json
import os
import re
import subprocess
import time
from pathlib import Path
from statistics import median

from . import drivers
from .api import CLAIMS, DRIVER, NODE, PODS, SLICES, Api, Object
from .figures import milliseconds, print_table, progress, wait_for

ROUNDS = 9
COPY = {"bench": "copy"}
TIMED = {"bench": "timed"}

Row = list[str | float]


def run(node_counts: list[int]) -> None:
    api, command = Api(), drivers.our_command(drivers.simulated_root())
    chart = f"{os.environ['REPOSITORY']}/charts/gpu-dra"
    classes = subprocess.check_output(["helm", "template", chart, "--show-only=templates/deviceclasses.yaml"])
    subprocess.run(["kubectl", "apply", "--filename=-"], input=classes, check=True, stdout=subprocess.DEVNULL)
    rows = []
    for title, on_demand in [("Whole GPUs", False), ("MIG on demand", True)]:
        with drivers.running(api, [*command, f"--feature-gates=DynamicMIG={on_demand}"]):
            time.sleep(2)
            slices, gpus = api.slices(), api.whole_gpus()
            # The API server stores them as protobuf.
            paths = (f"{SLICES}/{item['metadata']['name']}" for item in slices)
            stored = sum(
                len(api.raw("GET", path, accept="application/vnd.kubernetes.protobuf")) for path in paths
            )
        for present, count in zip([0, *node_counts], node_counts, strict=False):
            progress(f"{title}, {count} nodes")
            for number in range(present, count):
                _add_node(api, f"copy-{number}", slices, in_use=gpus[::2])
            rows.append(
                [title, count, stored / 1024, *_measure(api, "mig.nvidia.com" if on_demand else DRIVER)]
            )
        if not on_demand:
            api.raw("DELETE", CLAIMS)
            api.raw("DELETE", SLICES)
            api.raw("DELETE", "/api/v1/nodes?labelSelector=bench=copy")
    print_table(
        [
            "Offer",
            "Nodes",
            "Stored KiB for each",
            "Scheduling a claim, ms",
            "`status`, s",
            "`status`, MiB",
            "Scheduler, MiB",
            "API server, MiB",
        ],
        rows,
    )


def _add_node(api: Api, name: str, slices: list[Object], in_use: list[str]) -> None:
    room = {"pods": "110", "cpu": "96", "memory": "1Ti"}
    node = {"metadata": {"name": name, "labels": COPY}, "status": {"capacity": room, "allocatable": room}}
    api.raw("POST", "/api/v1/nodes", node)
    for at, item in enumerate(slices):
        spec = json.loads(json.dumps(item["spec"]).replace(f'"{NODE}"', f'"{name}"'))
        api.raw("POST", SLICES, {"metadata": {"name": f"{name}-{at}"}, "spec": spec})
    for gpu in in_use:
        api.allocate(gpu, node=name)


def _measure(api: Api, device_class: str) -> Row:
    time.sleep(10)
    scheduling = median(_schedule(api, device_class) for _ in range(ROUNDS))
    memory = [
        peak_mebibytes(int((drivers.SCRATCH / "pids" / name).read_text()))
        for name in ("kube-scheduler", "kube-apiserver")
    ]
    status = _run_status()
    api.raw("DELETE", f"{PODS}?gracePeriodSeconds=0")
    timed = f"{CLAIMS}?labelSelector=bench=timed"
    api.raw("DELETE", timed)
    wait_for("the claims' end", lambda: not api.send("GET", timed)["items"], pause=0.5)
    return [scheduling, *status, *memory]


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
        wait_for("a node", lambda: api.send("GET", f"{PODS}/{name}")["spec"].get("nodeName"), pause=0.005)

    return milliseconds(create_and_wait)
