"""What a claim's CDI edits add to a container's start under an OCI runtime."""

import json
import os
import shutil
import statistics
import subprocess
from pathlib import Path

import yaml

from .api import Object
from .drivers import CDI, SCRATCH
from .figures import milliseconds

PAIRS = 30
RUNTIMES = {"runc": "runc", "crun": f"{os.environ['TOOLS']}/crun/bin/crun"}
SMALL_IMAGE = Path(os.environ["TOOLS"]) / "base"


def image_with_libraries(count: int) -> Path:
    """The small image and that many libraries, each with its own name, in its loader's cache."""
    image = SCRATCH / f"image-{count}"
    if not image.exists():
        shutil.copytree(SMALL_IMAGE, image, symlinks=True)
        model = SCRATCH / "model.so"
        subprocess.run(
            ["cc", "-shared", "-xc", "/dev/null", "-Wl,-soname,libNUMBER.so.1", "-o", model], check=True
        )
        for number in range(count):
            content = model.read_bytes().replace(b"libNUMBER", b"lib%06d" % number)
            (image / f"usr/lib/lib{number:06}.so.1").write_bytes(content)
        subprocess.run(["chroot", image, "/sbin/ldconfig"], check=True)
    return image


def edits_of(cdi_ids: list[str]) -> list[Object]:
    """In the order in which a runtime applies them: a spec's own, then its devices'."""
    edits, missing = [], set(cdi_ids)
    for path in sorted(path for path in CDI.iterdir() if path.suffix in (".json", ".yaml")):
        spec = yaml.safe_load(path.read_text())
        chosen = [device for device in spec["devices"] if f"{spec['kind']}={device['name']}" in cdi_ids]
        if chosen:
            edits += [part.get("containerEdits", {}) for part in (spec, *chosen)]
            missing -= {f"{spec['kind']}={device['name']}" for device in chosen}
    if missing:
        raise RuntimeError(f"{missing} are in no spec")
    return edits


def added_milliseconds(runtime: str, image: Path, edits: list[Object]) -> float:
    """The median over pairs of runs, one with the edits and one without."""
    # Edits that did nothing would be fast.
    _run(runtime, image, edits, "sh", "-c", "ldconfig -p | grep -q libcuda.so.1")
    return statistics.median(
        _run(runtime, image, edits, "true") - _run(runtime, image, [], "true") for _ in range(PAIRS)
    )


def _run(runtime: str, image: Path, edits: list[Object], *command: str) -> float:
    bundle = SCRATCH / "bundle"
    for part in ("changes", "work", "rootfs"):
        (bundle / part).mkdir(parents=True)
    subprocess.run(["runc", "spec", "--bundle", bundle], check=True)
    config = json.loads((bundle / "config.json").read_text())
    config["process"] |= {"args": command, "terminal": False, "rlimits": []}
    # A pod's root is writable by default, and under this crun the Go driver's hook needs that.
    config["root"] = {"path": f"{bundle}/rootfs", "readonly": False}
    for edit in edits:
        _apply(edit, config)
    (bundle / "config.json").write_text(json.dumps(config))

    options = f"volatile,lowerdir={image},upperdir={bundle}/changes,workdir={bundle}/work"
    subprocess.run(["mount", "--types=overlay", "--options", options, "image", bundle / "rootfs"], check=True)
    try:
        start = [RUNTIMES[runtime], "run", "--bundle", str(bundle), "bench"]
        return milliseconds(
            lambda: subprocess.run(start, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        )
    finally:
        subprocess.run(["umount", bundle / "rootfs"], check=True)
        shutil.rmtree(bundle)


def _apply(edit: Object, config: Object) -> None:
    config["process"]["env"].extend(edit.get("env", []))
    config["mounts"].extend(
        {"destination": mount["containerPath"], "source": mount["hostPath"], "options": mount["options"]}
        for mount in edit.get("mounts", [])
    )
    for hook in edit.get("hooks", []):
        config.setdefault("hooks", {}).setdefault(hook["hookName"], []).append(hook)
    for node in edit.get("deviceNodes", []):
        numbers = {"type": "c"} | _numbers(node)
        config["linux"].setdefault("devices", []).append(numbers | {"path": node["path"]})
        config["linux"]["resources"]["devices"].append(numbers | {"allow": True, "access": "rwm"})


def _numbers(node: Object) -> Object:
    if "major" in node:
        return {"major": node["major"], "minor": node.get("minor", 0)}
    on_host = Path(node.get("hostPath") or node["path"]).stat().st_rdev
    return {"major": os.major(on_host), "minor": os.minor(on_host)}
