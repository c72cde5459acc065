"""A driver as a process on the node, called as the kubelet calls it."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from .api import CLAIMS, DRIVER, NODE, SLICES, Api, Object
from .figures import wait_for

PROGRAMS = Path(os.environ["PROGRAMS"])
SCRATCH = Path(os.environ["STATE"])
CDI = Path("/var/run/cdi")
REGISTRY = Path("/var/lib/kubelet/plugins_registry")
PLUGIN_STATE = Path("/var/lib/kubelet/plugins") / DRIVER

PROBE_PORT = 51516

_compile: Any = grpc.protos_and_services
_dra, _dra_services = _compile("dra.proto")
_registration, _registration_services = _compile("registration.proto")


def simulated_root() -> Path:
    root = SCRATCH / "simulated"
    if not root.exists():
        subprocess.run(
            [PROGRAMS / "gpu-sim", "create", root, "--profile=h100", "--gpus=8"],
            check=True,
            stdout=subprocess.DEVNULL,
        )
    return root


def _shared_flags(root: Path) -> list[str]:
    """Both charts serve metrics and probes by default."""
    places = [
        f"--nvidia-driver-root={root}",
        f"--container-driver-root={root}",
        f"--cdi-root={CDI}",
        "--host-root=/",
    ]
    return [f"--node-name={NODE}", "--http-endpoint=:8080", f"--healthcheck-port={PROBE_PORT}", *places]


def our_command(root: Path) -> list[str]:
    kernel = [f"--proc-root={root}/proc", f"--sys-root={root}/sys"] if (root / "gpu-sim").exists() else []
    return [
        f"{PROGRAMS}/gpu-dra",
        "plugin",
        "--volume-root=/var/lib/gpu-dra",
        "--gpu-clique-label-enabled=false",
        *_shared_flags(root),
        *kernel,
    ]


def go_command(root: Path, plugin: Path, hook: Path) -> list[str]:
    return [
        str(plugin),
        "--image-name=unused",
        f"--nvidia-cdi-hook-path={hook}",
        f"--kubeconfig={os.environ['KUBECONFIG']}",
        *_shared_flags(root),
    ]


class Driver:
    def __init__(self, command: list[str]) -> None:
        self._command = command
        self.start()

    def start(self) -> None:
        log = SCRATCH / "log/driver.log"
        with log.open("w") as output:
            self._process = subprocess.Popen(self._command, stdout=output, stderr=output)

        def listening() -> Path | None:
            if self._process.poll() is not None:
                raise RuntimeError(f"the driver has ended:\n{log.read_text()}")
            return next(filter(_is_listening, REGISTRY.glob(f"{DRIVER}*.sock")), None)

        with _dial(wait_for("the driver's socket", listening)) as channel:
            registration = _registration_services.RegistrationStub(channel)
            info = registration.GetInfo(_registration.InfoRequest())
            # The kubelet prepares nothing before this, and the node's own gets here only once a second.
            registration.NotifyRegistrationStatus(_registration.RegistrationStatus(plugin_registered=True))
        self._channel = _dial(info.endpoint)
        self._service = _dra_services.DRAPluginStub(self._channel)

    def stop(self) -> None:
        self._channel.close()
        self._process.terminate()
        self._process.wait()

    def prepare(self, claim: Object) -> list[str]:
        """Returns the claim's CDI IDs."""
        request = _dra.NodePrepareResourcesRequest(claims=[claim])
        answer = self._service.NodePrepareResources(request, timeout=45).claims[claim["uid"]]
        if answer.error or not answer.devices:
            raise RuntimeError(f"prepare failed: {answer.error}")
        return [name for device in answer.devices for name in device.cdi_device_ids]

    def prepare_nothing(self) -> None:
        self._service.NodePrepareResources(_dra.NodePrepareResourcesRequest(), timeout=45)

    def unprepare(self, claim: Object) -> None:
        request = _dra.NodeUnprepareResourcesRequest(claims=[claim])
        if error := self._service.NodeUnprepareResources(request, timeout=45).claims[claim["uid"]].error:
            raise RuntimeError(f"unprepare failed: {error}")

    def probe(self) -> None:
        """Over a new connection, as the kubelet does."""
        liveness, serving = b"\x0a\x08liveness", b"\x08\x01"
        with grpc.insecure_channel(f"127.0.0.1:{PROBE_PORT}", [("grpc.enable_http_proxy", 0)]) as channel:
            check: Any = channel.unary_unary("/grpc.health.v1.Health/Check")
            if check(liveness, timeout=10) != serving:
                raise RuntimeError("the driver has failed its probe")

    def mebibytes(self) -> float:
        """The proportional set size of all its processes."""
        lines = (
            line
            for pid in _family(self._process.pid)
            for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        )
        return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024

    def cpu_seconds(self) -> tuple[float, float]:
        """Of its first process, and of the others, those that have ended included."""
        after_name = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()
        ended = (int(after_name[13]) + int(after_name[14])) / os.sysconf("SC_CLK_TCK")
        # The ID that clock_getcpuclockid would give.
        first, *others = (time.clock_gettime(~pid << 3 | 2) for pid in _family(self._process.pid))
        return first, ended + sum(others)


@contextmanager
def running(api: Api, command: list[str]) -> Iterator[Driver]:
    """A driver that has published its GPUs. It leaves nothing for the next one but our library volume."""
    driver = Driver(command)
    try:
        wait_for("the driver's slices", api.whole_gpus, pause=0.2)
        yield driver
    finally:
        driver.stop()
    for directory in (CDI, PLUGIN_STATE):
        shutil.rmtree(directory)
        directory.mkdir()
    api.raw("DELETE", CLAIMS)
    api.raw("DELETE", f"{SLICES}?fieldSelector=spec.nodeName={NODE}")


def _dial(path: Path) -> grpc.Channel:
    return grpc.insecure_channel(f"unix:{path}", [("grpc.default_authority", "localhost")])


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def _family(pid: int) -> list[int]:
    children = (
        int(child)
        for file in Path(f"/proc/{pid}/task").glob("*/children")
        for child in file.read_text().split()
    )
    return [pid, *(member for child in children for member in _family(child))]
