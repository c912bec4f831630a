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

_TRANSLATOR = "libguanaco_translate.so"
# Empty libraries with the names of earlier releases, which lead to the translating library.
_FORWARDERS = LIB / "guanaco"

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
    # Python's own search finds the C++ runtime of its environment, which other modules may need. Ours would not.
    ctypes.CDLL("libstdc++.so.6")
    return [ctypes.CDLL(str(LIB / soname)) for soname in _SONAMES][-1]


def version() -> str:
    """The release of Guanaco, as its library states it."""
    function = load().guanaco_version
    function.restype = ctypes.c_char_p
    return str(function(), "ascii")


class _OneGgml(MetaPathFinder, Loader):
    """Stands in for `llama_cpp._ggml`, which would open the binding's own libggml whatever the environment says."""

    def __init__(self, libggml: Path) -> None:
        self.libggml = libggml

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname == "llama_cpp._ggml" else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(libggml=ctypes.CDLL(str(self.libggml)), libggml_base_path=self.libggml.parent)


def _is_ours(folder: str | None) -> bool:
    return folder in (str(LIB), str(_FORWARDERS))


def _binding_library() -> Path | None:
    """The libllama that llama-cpp-python would load. The binding's structs are those of that library."""
    chosen = os.environ.get("LLAMA_CPP_LIB_PATH")
    spec = importlib.util.find_spec("llama_cpp")
    package = Path(spec.origin).resolve().parent if spec and spec.origin else None
    folders = [Path(chosen).resolve()] if chosen and not _is_ours(chosen) else []
    if package:
        # conda-forge's binding uses the environment's own library.
        folders += [package / "lib", Path(sys.prefix) / "lib"]
    for folder in folders:
        if (folder / "libllama.so").exists():
            return folder / "libllama.so"
    # A binding that was installed without its libraries must have the newest field of 1.0.0.
    if (
        package
        and (package / "llama_cpp.py").exists()
        and b"moe_cache_cpu_share" not in (package / "llama_cpp.py").read_bytes()
    ):
        raise RuntimeError("llama-cpp-python is not for llama.cpp 1.0.0, and has no libllama.so that shows its release")
    return None


def _release_to_translate(library: Path) -> str | None:
    answer = subprocess.run([COMMAND, "verdict", library], stdout=subprocess.PIPE, text=True, check=True).stdout
    verdict, _, detail = answer.strip().partition(" ")
    if verdict == "keep":
        raise RuntimeError(f"llama-cpp-python: {detail}")
    return detail if verdict == "translate" else None


def _load_translator(release: str) -> None:
    """Loads it under the names of the binding's own libraries, so that its libmtmd does not bring those."""
    forwarders = sorted(_FORWARDERS.glob("*.so*"))
    for forwarder in forwarders:
        if _loaded(forwarder.name) not in (None, _loaded(str(forwarder)), _loaded(str(LIB / _TRANSLATOR))):
            raise RuntimeError(f"another {forwarder.name} is already loaded: load Guanaco before whatever brought it")
    os.environ["GUANACO_APP_RELEASE"] = release
    for forwarder in forwarders:
        ctypes.CDLL(str(forwarder))


@functools.cache
def activate() -> None:
    """Makes llama-cpp-python use Guanaco. Call it before `import llama_cpp`.

    A binding for llama.cpp 1.0.0 keeps the GPU backends that it was built with.

    Raises RuntimeError if that is too late, if the binding's llama.cpp is not known, or if it would lose a GPU.
    """
    # A child process inherits the variable, and so may have imported the binding on our libllama.
    if "llama_cpp" in sys.modules and not _is_ours(os.environ.get("LLAMA_CPP_LIB_PATH")):
        raise RuntimeError("call guanaco.activate() before importing llama_cpp")
    library = _binding_library()
    release = _release_to_translate(library) if library else None
    if library and not release and library.with_name("libggml.so").exists():
        # Our libggml takes the binding's GPU backends from there, in child processes too.
        os.environ.setdefault("GUANACO_APP_GGML", str(library.with_name("libggml.so")))
    load()
    if release:
        _load_translator(release)
    os.environ["LLAMA_CPP_LIB_PATH"] = str(_FORWARDERS if release else LIB)
    sys.meta_path.insert(0, _OneGgml(_FORWARDERS / "libggml.so" if release else LIB / "libggml.so.1"))
