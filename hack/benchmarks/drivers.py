"""A driver as a process on the node, called as the kubelet calls it."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from .api import CLAIMS, DRIVER, NODE, SLICES, Api, Object
from .figures import Figures, wait_for

PROGRAMS = Path(os.environ["PROGRAMS"])
SCRATCH = Path(os.environ["STATE"])
CDI = Path("/var/run/cdi")
REGISTRY = Path("/var/lib/kubelet/plugins_registry")
PLUGIN_STATE = Path("/var/lib/kubelet/plugins") / DRIVER
SIMULATED = SCRATCH / "simulated"
LOG = SCRATCH / "log/driver.log"
VOLUME_ROOT = Path("/var/lib/gpu-dra")

PROBE_PORT = 51516
NO_RATE_LIMIT = ["--kube-api-qps=10000", "--kube-api-burst=10000"]

_compile: Any = grpc.protos_and_services
_dra, _dra_services = _compile("dra.proto")
_registration, _registration_services = _compile("registration.proto")


def simulator(*arguments: str | Path) -> None:
    subprocess.run([PROGRAMS / "gpu-sim", *arguments], check=True, stdout=subprocess.DEVNULL)


def simulated_root(gpus: int = 8) -> Path:
    """A new node, with H100s that no earlier driver has changed."""
    shutil.rmtree(SIMULATED, ignore_errors=True)
    simulator("create", SIMULATED, "--profile=h100", f"--gpus={gpus}")
    return SIMULATED


def _shared_flags(root: Path) -> list[str]:
    """Both charts serve metrics and probes by default."""
    places = [
        f"--nvidia-driver-root={root}",
        f"--container-driver-root={root}",
        f"--cdi-root={CDI}",
        "--host-root=/",
    ]
    return [f"--node-name={NODE}", "--http-endpoint=:8080", f"--healthcheck-port={PROBE_PORT}", *places]


def our_command(root: Path, *flags: str, program: Path = PROGRAMS / "gpu-dra") -> list[str]:
    kernel = [f"--proc-root={root}/proc", f"--sys-root={root}/sys"] if (root / "gpu-sim").exists() else []
    own = [f"--volume-root={VOLUME_ROOT}", "--gpu-clique-label-enabled=false"]
    return [str(program), "plugin", *own, *_shared_flags(root), *kernel, *flags]


@dataclass
class GoDriver:
    plugin: Path
    hook: Path

    def command(self, root: Path, *flags: str) -> list[str]:
        # It has no flag for another /proc.
        script = (
            'mount --bind "$0/proc/driver" /proc/driver && ALT_PROC_DEVICES_PATH=$0/proc/devices exec "$@"'
        )
        in_simulator = (
            ["unshare", "--mount", "sh", "-c", script, str(root)] if (root / "gpu-sim").exists() else []
        )
        own = [
            # Its MPS daemons run in this image.
            "--image-name=debian:stable-slim",
            f"--nvidia-cdi-hook-path={self.hook}",
            f"--kubeconfig={os.environ['KUBECONFIG']}",
        ]
        return [*in_simulator, str(self.plugin), *own, *_shared_flags(root), *flags]


class Driver:
    def __init__(self, command: list[str]) -> None:
        self._command = command
        self.start()

    def start(self) -> None:
        with LOG.open("w") as output:
            self._process = subprocess.Popen(self._command, stdout=output, stderr=output)

        def listening() -> Path | None:
            if self._process.poll() is not None:
                raise RuntimeError(f"the driver has ended:\n{self.log()}")
            return next(filter(_is_listening, REGISTRY.glob(f"{DRIVER}*.sock")), None)

        with _dial(wait_for("the driver's socket", listening)) as channel:
            registration = _registration_services.RegistrationStub(channel)
            info = registration.GetInfo(_registration.InfoRequest())
            # The kubelet prepares nothing before this, and the node's own gets here only once a second.
            registration.NotifyRegistrationStatus(_registration.RegistrationStatus(plugin_registered=True))
        self._channel = _dial(info.endpoint)
        self._service = _dra_services.DRAPluginStub(self._channel)

    def log(self) -> str:
        return LOG.read_text()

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

    def prepare_at_once(self, claims: list[Object]) -> None:
        with ThreadPoolExecutor(len(claims)) as threads:
            list(threads.map(self.prepare, claims))

    def unprepare_at_once(self, claims: list[Object]) -> None:
        with ThreadPoolExecutor(len(claims)) as threads:
            list(threads.map(self.unprepare, claims))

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

    def memory(self) -> Figures:
        return {
            "Memory at rest, MiB": self._mebibytes("Pss:"),
            "Of that, not backed by files": self._mebibytes("Pss_Anon:"),
        }

    def _mebibytes(self, field: str) -> float:
        """The sum over all its processes."""
        lines = (
            line
            for pid in _family(self._process.pid)
            for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        )
        return sum(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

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
        wait_for("the driver's slices", lambda: api.has_whole_pool() and api.whole_gpus(), pause=0.2)
        yield driver
    finally:
        driver.stop()
    clear(api)


def clear(api: Api) -> None:
    for directory in (CDI, PLUGIN_STATE):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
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
