"""Builds the libraries and the command with cargo, and puts them into the wheel."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags


def platform_tag(files: Path) -> str:
    """The oldest manylinux tag that has every versioned symbol which the binaries in a folder use."""
    local_tag = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    names = [path.relative_to(files).as_posix() for path in files.rglob("*") if path.is_file()]
    # auditwheel reads only wheels, and the real one needs its tag before it is written.
    with tempfile.TemporaryDirectory() as folder:
        trial = Path(folder, f"trial-0-py3-none-{local_tag}.whl")
        with zipfile.ZipFile(trial, "w") as archive:
            for name in names:
                archive.write(files / name, name)
            archive.writestr("trial-0.dist-info/RECORD", "".join(f"{name},,\n" for name in names))
        report = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", trial], text=True)
    # Its overall verdict is of no use: it takes the translator's `$ORIGIN/libllama.so.1` for a library of the system.
    tag: str = re.findall(r'constrains the platform tag to "(\w+)"', " ".join(report.split()))[0]
    # With a libstdc++ that is newer than the system's, as conda's may be, the tag would shut this machine out.
    return tag if tag in platform_tags() else local_tag


class CargoHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("Guanaco has no editable install: the package holds compiled libraries")
        if not shutil.which("cargo"):
            raise RuntimeError("building Guanaco needs cargo, from https://rustup.rs")
        self.staged = tempfile.TemporaryDirectory()
        command = ["cargo", "xtask", "install", "--prefix", self.staged.name, "--for-wheel"]
        subprocess.run(command, cwd=self.root, check=True)
        build_data["force_include"][self.staged.name] = "guanaco"
        # The libraries are bound to the platform, and to no version of Python.
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + platform_tag(Path(self.staged.name))

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staged.cleanup()
