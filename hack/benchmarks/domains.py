"""ComputeDomains with the chart on two real nodes, and then among Node objects that have no kubelet."""

import json
import os
import subprocess
import time
from itertools import count

from . import drivers
from .api import GROUP, PODS, SLICES, Api, Object
from .figures import Figures, in_turns, milliseconds, print_table, progress, wait_for
from .many_nodes import peak_mebibytes

DRIVER = "compute-domain.nvidia.com"
DOMAINS = "/apis/resource.nvidia.com/v1beta1/namespaces/default/computedomains"
TEMPLATES = f"{GROUP}/namespaces/default/resourceclaimtemplates"
OWN_PODS = "/api/v1/namespaces/gpu-dra/pods"
REAL_NODES = ["node-1", "node-2"]
ROUNDS = 21
CLIQUE_SIZE = 18
JOB_SIZE = 256
# Longer than the controller's longest pause between two writes of a status.
SETTLE_SECONDS = 35

_numbers = count()


def run(node_counts: list[int]) -> None:
    values = "simulation.enabled=true,simulation.profile=gb200,simulation.gpus=4,resources.computeDomains.enabled=true"
    chart = f"{os.environ['REPOSITORY']}/charts/gpu-dra"
    # This process sees only the first node's processes.
    place = r"controller.nodeSelector.kubernetes\.io/hostname=node-1"
    _shell(f"helm install gpu-dra {chart} -n gpu-dra --create-namespace --wait=legacy --set {values},{place}")
    api = Api()
    own = f"{SLICES}?fieldSelector=spec.driver={DRIVER}"
    wait_for("the tickets", lambda: api.raw("GET", own).count(b'"channel-0"') == len(REAL_NODES), pause=1)
    _pod_starts(api)

    tickets, columns = api.send("GET", own)["items"][0], []
    for present, wanted in zip([len(REAL_NODES), *node_counts], node_counts, strict=False):
        progress(f"{wanted} nodes")
        _add_nodes(api, range(present, wanted), tickets)
        columns.append(_large_job(api, min(JOB_SIZE, wanted)))
    heading = ["Nodes", *(f"{nodes:,}" for nodes in node_counts)]
    print_table(heading, ([name, *(column[name] for column in columns)] for name in columns[0]))


def _shell(line: str) -> None:
    subprocess.run(line.split(), check=True, stdout=subprocess.DEVNULL)


def _create_domain(api: Api) -> str:
    name = f"domain-{next(_numbers)}"
    metadata, spec = {"name": name}, {"channel": {"resourceClaimTemplate": {"name": name}}}
    kind = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "ComputeDomain"}
    api.raw("POST", DOMAINS, kind | {"metadata": metadata, "spec": spec})
    return name


def _create_pod(api: Api, templates: list[str], more: Object) -> str:
    claims = [{"name": name, "resourceClaimTemplateName": name} for name in templates]
    resources = {"claims": [{"name": name} for name in templates]}
    container = {"name": "main", "image": "debian:stable-slim", "resources": resources}
    metadata = {"name": f"pod-{next(_numbers)}", "labels": {"bench": "job"}}
    api.raw(
        "POST",
        PODS,
        {"metadata": metadata, "spec": {"containers": [container], "resourceClaims": claims} | more},
    )
    return str(metadata["name"])


def _pod_starts(api: Api) -> None:
    progress("pod starts")
    request = {"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}
    api.raw(
        "POST",
        TEMPLATES,
        {"metadata": {"name": "gpu"}, "spec": {"spec": {"devices": {"requests": [request]}}}},
    )
    cases = ["A GPU", "A GPU and an existing domain", "A GPU and a domain that is created with the pod"]

    def start(case: str) -> Figures:
        # Each pod is its domain's first.
        domains = [_create_domain(api)] if case == cases[1] else []
        # The kubelet looks at its containers once a second, so the starts are spread over that second.
        time.sleep(2 + next(_numbers) * 0.382 % 1)

        def create_and_wait() -> None:
            domains.extend([_create_domain(api)] if case == cases[2] else [])
            pod = f"{PODS}/{_create_pod(api, ['gpu', *domains], {})}"
            wait_for("a pod", lambda: api.send("GET", pod)["status"]["phase"] == "Running", pause=0.02)

        took = milliseconds(create_and_wait)
        api.raw("DELETE", PODS)
        api.raw("DELETE", DOMAINS)
        wait_for("the pod's end", lambda: not api.send("GET", PODS)["items"], pause=0.2)
        return {"ms": took}

    medians = [figures["ms"] for figures in in_turns(start, cases, ROUNDS)]
    rows: list[list[str | float]] = [
        [case, own, own - medians[0]] for case, own in zip(cases, medians, strict=True)
    ]
    print_table(["The pod has", "From creation to Running, ms", "Added, ms"], rows)


def _add_nodes(api: Api, numbers: range, tickets: Object) -> None:
    """Writes what each node's plugin and kubelet would have written."""
    room = {"pods": "110", "cpu": "96", "memory": "1Ti"}
    # About as many as Node Feature Discovery sets.
    features = {f"feature.node.kubernetes.io/cpu-cpuid.F{index}": "true" for index in range(100)}
    # As many as a kubelet reports.
    images = [{"names": [f"registry.example.com/image-{index}@sha256:{index:064}"]} for index in range(50)]
    for number in numbers:
        name = f"copy-{number}"
        report = {"clique": f"00000000-0000-0000-0000-000000000002.{number // CLIQUE_SIZE}", "started": 1}
        labels = features | {"kubernetes.io/os": "linux", "kubernetes.io/hostname": name}
        metadata = {
            "name": name,
            "labels": labels,
            "annotations": {"gpu.nvidia.com/imex": json.dumps(report)},
        }
        status: Object = {"capacity": room, "allocatable": room, "images": images}
        status["conditions"] = [{"type": "Ready", "status": "True"}]
        api.raw("POST", "/api/v1/nodes", {"metadata": metadata, "status": status})
        spec = json.loads(json.dumps(tickets["spec"]).replace(tickets["spec"]["nodeName"], name))
        api.raw("POST", SLICES, {"metadata": {"name": name}, "spec": spec})
    waiting, left = (
        f"{OWN_PODS}?fieldSelector=status.phase=Pending,spec.nodeName!=&limit=200",
        2 * len(numbers),
    )
    while left:
        for pod in wait_for("the chart's pods", lambda: list(api.send("GET", waiting)["items"]), pause=1):
            high, low = divmod(next(_numbers), 250)
            ready = [{"type": "Ready", "status": "True"}]
            status = {"ready": True, "restartCount": 0, "image": "unused", "imageID": ""}
            containers = [status | {"name": own["name"]} for own in pod["spec"]["containers"]]
            running: Object = {"phase": "Running", "podIP": f"10.245.{high}.{low + 1}", "conditions": ready}
            running["containerStatuses"] = containers
            api.raw("PATCH", f"{OWN_PODS}/{pod['metadata']['name']}/status", {"status": running})
            left -= 1
    time.sleep(SETTLE_SECONDS)


def _large_job(api: Api, size: int) -> Figures:
    """One pod on each of `size` nodes, the real ones among them, from the domain's creation to its deletion."""
    audit = drivers.SCRATCH / "audit.log"
    skipped, begun, domain = audit.stat().st_size, time.monotonic(), _create_domain(api)
    apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"bench": "job"}}}
    spread = {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}}
    real = [
        _create_pod(api, [domain], {"nodeSelector": {"kubernetes.io/hostname": node}}) for node in REAL_NODES
    ]
    running = f"{PODS}?fieldSelector=status.phase=Running"
    wait_for("the real pods", lambda: len(api.send("GET", running)["items"]) == len(real), pause=0.2)
    for _ in range(size - len(real)):
        _create_pod(api, [domain], spread)

    def is_complete() -> bool:
        status = api.send("GET", f"{DOMAINS}/{domain}").get("status", {})
        return status.get("status") == "Ready" and len(status.get("nodes", [])) == size

    wait_for("the whole job", is_complete, pause=1, limit=1200)
    took = time.monotonic() - begun
    peak = _controller_mebibytes()
    for pod in real:
        api.raw("DELETE", f"{PODS}/{pod}")
    wait_for("the real pods' end", lambda: not api.send("GET", running)["items"], pause=0.2)
    api.raw("DELETE", f"{PODS}?gracePeriodSeconds=0")
    time.sleep(SETTLE_SECONDS)
    api.raw("DELETE", DOMAINS)
    wait_for("the domain's end", lambda: not api.send("GET", DOMAINS)["items"], pause=0.5)

    requests = map(json.loads, audit.read_bytes()[skipped:].splitlines())
    writes = [request for request in requests if request["verb"] not in ("get", "list", "watch")]
    return {
        "Nodes of the job": size,
        "Until the status lists them all, s": took,
        "Writes from the plugins": sum(write["user"]["username"].endswith("plugin") for write in writes),
        "Writes to the ComputeDomain": sum(
            write["objectRef"]["resource"] == "computedomains" for write in writes
        ),
        "All writes of the driver": len(writes),
        "Conflicts": sum(write["responseStatus"]["code"] == 409 for write in writes),
        "The controller's peak, MiB": peak,
        "Its peak after a restart, MiB": _restart_controller(),
    }


def _controller_mebibytes() -> float:
    return peak_mebibytes(int(subprocess.check_output(["pgrep", "-f", "gpu-dra controller$"])))


def _restart_controller() -> float:
    _shell("kubectl -n gpu-dra delete pods -l gpu-dra-component=controller")
    time.sleep(SETTLE_SECONDS)
    return _controller_mebibytes()
