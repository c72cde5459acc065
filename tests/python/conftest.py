import os
import subprocess
from pathlib import Path

import pytest


class SimulatedNode:
    def __init__(self, root):
        self.root = root
        self.programs = Path(os.environ["PROGRAMS"])

    def run(self, command, *arguments):
        subprocess.run([self.programs / "gpu-sim", command, self.root, *map(str, arguments)], check=True)

    def library(self):
        return next(self.root.glob("usr/lib/*/libnvidia-ml.so.1"))


@pytest.fixture
def node(tmp_path):
    return SimulatedNode(tmp_path / "node")
