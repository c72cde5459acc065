"""hack/gpu-check on a simulated node: it must pass on a sound one, and fail on a broken one."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "hack/gpu-check"


def gpu_check(node):
    flags = [f"--program={node.programs}/gpu-dra", f"--driver-root={node.root}"]
    flags += [f"--proc-root={node.root}/proc", f"--sys-root={node.root}/sys"]
    return subprocess.run([sys.executable, SCRIPT, *flags], capture_output=True, text=True, check=False)


def test_it_passes_on_a_sound_node(node):
    node.run("create", "--profile", "a100", "--gpus", 2)
    done = gpu_check(node)
    assert done.returncode == 0, done.stderr
    assert "PASSED" in done.stdout


def test_it_fails_when_nvidia_smi_disagrees(node):
    node.run("create", "--gpus", 1)
    program = node.root / "usr/bin/nvidia-smi"
    program.rename(node.root / "real")
    program.write_text(f'#!/bin/sh\n{node.root}/real "$@" | sed s/81559/81000/\n')
    assert "memory is '81559', but nvidia-smi says '81000'" in gpu_check(node).stderr


def test_it_fails_when_cuda_cannot_start(node):
    node.run("create", "--gpus", 1)
    (node.root / "dev/nvidia-uvm").unlink()
    done = gpu_check(node)
    assert done.returncode == 1
    assert "cuInit failed" in done.stderr
