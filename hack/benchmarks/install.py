"""From `helm install` to a running pod with a GPU, on a node that has the chart's image and nothing else of it."""

import os
import shutil
import subprocess
import time
from pathlib import Path

from . import drivers
from .api import CLAIMS, DRIVER, PODS, Api
from .figures import Figures, in_turns, milliseconds, print_runs, progress, wait_for

TURNS = 3
OWN_PODS = "/api/v1/namespaces/gpu-dra/pods"


def run(root: Path, go_chart: Path | None, runs: int) -> None:
    api, charts = (
        Api(),
        [Path(os.environ["REPOSITORY"]) / "charts/gpu-dra", *([go_chart] if go_chart else [])],
    )
    # The Go driver's chart needs both the label and the override.
    api.raw("PATCH", "/api/v1/nodes/node-1", {"metadata": {"labels": {"nvidia.com/gpu.present": "true"}}})
    values = f"--set=nvidiaDriverRoot={root},resources.computeDomains.enabled=false,gpuResourcesEnabledOverride=true"

    def turn(chart: Path) -> Figures:
        progress(chart.name)
        begun = time.perf_counter()
        _helm("install", "bench", str(chart), "--create-namespace", values)
        _start_pod(api, has_gpu=True)
        took = 1000 * (time.perf_counter() - begun)
        plain = milliseconds(lambda: _start_pod(api, has_gpu=False))
        _remove(api)
        return {"From `helm install` to a running pod, ms": took, "A pod without a claim, ms": plain}

    print_runs(["gpu-dra", "Go"][: len(charts)], [in_turns(turn, charts, TURNS) for _ in range(runs)])


def _helm(*arguments: str) -> None:
    subprocess.run(["helm", "--namespace=gpu-dra", *arguments], check=True, stdout=subprocess.DEVNULL)


def _start_pod(api: Api, has_gpu: bool) -> None:
    claims, uses = [], []
    if has_gpu:
        devices = {"requests": [{"name": "gpu", "exactly": {"deviceClassName": DRIVER}}]}
        claim = api.send(
            "POST", CLAIMS, {"metadata": {"generateName": "bench-"}, "spec": {"devices": devices}}
        )
        claims, uses = [{"name": "gpu", "resourceClaimName": claim["metadata"]["name"]}], [{"name": "gpu"}]
    container = {"name": "main", "image": "debian:stable-slim", "resources": {"claims": uses}}
    pod = {
        "metadata": {"generateName": "bench-"},
        "spec": {"containers": [container], "resourceClaims": claims},
    }
    path = f"{PODS}/{api.send('POST', PODS, pod)['metadata']['name']}"
    wait_for("a pod", lambda: api.send("GET", path)["status"]["phase"] == "Running", pause=0.02, limit=120)


def _remove(api: Api) -> None:
    api.raw("DELETE", PODS)
    wait_for("the pods' end", lambda: not api.send("GET", PODS)["items"], pause=0.2)
    _helm("uninstall", "bench", "--no-hooks")
    wait_for("the driver's end", lambda: not api.send("GET", OWN_PODS)["items"], pause=0.2)
    drivers.clear(api)
    shutil.rmtree(drivers.VOLUME_ROOT / "volumes", ignore_errors=True)
    subprocess.run(["sync"], check=True)
