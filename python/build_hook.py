"""Builds the libraries and the command with cargo, and puts them into the wheel."""

import shutil
import subprocess
import sysconfig
import tempfile
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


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
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staged.cleanup()
