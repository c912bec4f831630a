"""Running programs as a user would: with nothing in the environment that points at the checkout."""

import os
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
VERSION = re.findall(r'^version = "(.+)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[0]


def run(*words, cwd=None, fails=False, **variables):
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("LD_", "LIBRARY_", "PYTHONP"))
    }
    environment = inherited | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(list(map(str, words)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert bool(result.returncode) == fails, result.stdout + result.stderr
    return result


def gpu_backend(file, family, entry="ggml_backend_init", description="app", flags=()):
    """A stand-in for a GPU backend. By default it is a plug-in."""
    macros = [f'-DFAMILY="{family}"', f"-DENTRY={entry}", f'-DDESCRIPTION="{description}"']
    source = HERE / "programs/gpu_backend.c"
    run("cc", "-shared", "-fPIC", *macros, source, f"-Wl,-soname,{file.name}", *flags, "-o", file)
    return file


def imitate_llama_cpp(folder, version="1.0.0", linked=None):
    """Libraries with llama.cpp's names and links, whose functions only say that they are not ours.

    `linked` is a backend for its libggml: the NAME of libggml-NAME.so, that of ggml_backend_NAME_reg, and its own.
    """
    folder.mkdir(parents=True)
    needed = []
    major = version.split(".")[0]
    for name in ["ggml-base", "ggml-cpu", "ggml", "llama"]:
        if name == "ggml" and linked:
            file = folder / f"libggml-{linked[0]}.so.{major}"
            entry = f"ggml_backend_{linked[1]}_reg"
            needed.append(gpu_backend(file, linked[2], entry, flags=["-Wl,-rpath,$ORIGIN", needed[0]]))
        file = folder / f"lib{name}.so.{version}"
        soname = f"lib{name}.so.{major}"
        flags = ["-shared", "-fPIC", f"-DIS_{name.upper().replace('-', '_')}", f"-Wl,-soname,{soname},-rpath,$ORIGIN"]
        run("cc", *flags, HERE / "programs/imitation.c", "-Wl,--no-as-needed", *needed, "-o", file)
        (folder / soname).symlink_to(file.name)
        (folder / f"lib{name}.so").symlink_to(soname)
        needed.append(file)
    return folder
