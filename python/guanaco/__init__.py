"""Guanaco's libllama and libggml, for llama-cpp-python or for ctypes.

import guanaco
guanaco.activate()
import llama_cpp
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import subprocess
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

__all__ = ["COMMAND", "LIB", "PREFIX", "activate", "load", "version"]

PREFIX = Path(__file__).resolve().parent
LIB = PREFIX / "lib"
COMMAND = PREFIX / "bin" / "guanaco"

# Each comes after the one that it depends on.
_SONAMES = ("libggml.so.1", "libggml-base.so.1", "libggml-cpu.so.1", "libggml-rpc.so.1", "libllama.so.1")


def _loaded(name: str) -> int | None:
    """The handle of a library, if it is already loaded."""
    try:
        return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)._handle
    except OSError:
        return None


@functools.cache
def load() -> ctypes.CDLL:
    """Loads libllama, through which libggml's functions are found too.

    A library that is loaded later and needs either, such as libmtmd, gets these and not its own copies.
    Raises RuntimeError if the process already has other libraries with the same sonames.
    """
    for soname in _SONAMES:
        if _loaded(soname) not in (None, _loaded(str(LIB / soname))):
            raise RuntimeError(f"another {soname} is already loaded: load Guanaco before whatever brought it")
    return [ctypes.CDLL(str(LIB / soname)) for soname in _SONAMES][-1]


def version() -> str:
    """The release of Guanaco, as its library states it."""
    function = load().guanaco_version
    function.restype = ctypes.c_char_p
    return str(function(), "ascii")


class _OneGgml(MetaPathFinder, Loader):
    """Stands in for `llama_cpp._ggml`, which would open the binding's own libggml whatever the environment says."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname == "llama_cpp._ggml" else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(libggml=ctypes.CDLL(str(LIB / "libggml.so.1")), libggml_base_path=LIB)


def _binding_folder() -> Path | None:
    """Where llama-cpp-python would load its libraries from, if it is installed."""
    chosen = os.environ.get("LLAMA_CPP_LIB_PATH")
    if chosen and chosen != str(LIB):
        return Path(chosen).resolve()
    spec = importlib.util.find_spec("llama_cpp")
    return Path(spec.origin).resolve().parent / "lib" if spec and spec.origin else None


def _check_binding(own: Path) -> None:
    """The binding's structs are those of the library that it ships, so that one must be of our release."""
    if own.exists():
        verdict = subprocess.run([COMMAND, "check", own], capture_output=True, text=True)
        if verdict.returncode:
            raise RuntimeError("llama-cpp-python: " + verdict.stderr.strip().removeprefix("error: "))


@functools.cache
def activate() -> None:
    """Makes llama-cpp-python use Guanaco. Call it before `import llama_cpp`.

    The binding keeps the GPU backends that it was built with.

    Raises RuntimeError if that is too late, or if the binding was made for another release than llama.cpp 1.0.0.
    """
    # A child process inherits the variable, and so may have imported the binding on our libllama.
    if "llama_cpp" in sys.modules and os.environ.get("LLAMA_CPP_LIB_PATH") != str(LIB):
        raise RuntimeError("call guanaco.activate() before importing llama_cpp")
    folder = _binding_folder()
    if folder:
        _check_binding(folder / "libllama.so")
        if (folder / "libggml.so").exists():
            # Our libggml takes the binding's GPU backends from there, in child processes too.
            os.environ.setdefault("GUANACO_APP_GGML", str(folder / "libggml.so"))
    load()
    os.environ["LLAMA_CPP_LIB_PATH"] = str(LIB)
    sys.meta_path.insert(0, _OneGgml())
