"""The Python package, in an environment of its own."""

import re
import sys

import mock_releases
import pytest
from commands import HERE, ROOT, TARGET, VERSION, imitate_llama_cpp, run

# How llama-cpp-python 0.3.38 finds its three libraries.
BINDING = {
    "__init__.py": "llama = CDLL(os.environ.get('LLAMA_CPP_LIB_PATH', own) + '/libllama.so')",
    "_ggml.py": "libggml = CDLL(own + '/libggml.so')",
    "mtmd_cpp.py": "mtmd = CDLL(own + '/libmtmd.so')",
}


def install(folder, package, **variables):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", package, **variables)
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--wheel-dir", folder, ROOT)
    [wheel] = folder.glob(f"guanaco_llm-{VERSION}-py3-none-*.whl")
    return wheel


@pytest.fixture(scope="module")
def programs(wheel):
    return install(wheel.parent / "environment", wheel)


def write_modules(lib):
    for name, line in BINDING.items():
        (lib.parent / name).write_text(f"import os\nfrom ctypes import CDLL\nown = {str(lib)!r}\n{line}")


def binding(folder, version="1.0.0", linked=None):
    lib = imitate_llama_cpp(folder / "llama_cpp/lib", version, linked)
    libraries = ["-L", lib, "-lllama", "-lggml", "-lggml-base", "-Wl,--disable-new-dtags,-rpath,$ORIGIN"]
    run("cc", "-shared", "-fPIC", HERE / "programs/which.c", *libraries, "-o", lib / "libmtmd.so")
    write_modules(lib)
    return folder


def assert_works(programs, model, answer):
    assert run(programs / "guanaco", "--version").stdout == f"guanaco {VERSION}\n"
    assert run(programs / "python", "-c", "import guanaco; print(guanaco.version())").stdout == f"{VERSION}\n"
    assert run(programs / "python", ROOT / "examples/generate.py", model, "Hi").stdout == answer[:64] + "\n"


def test_a_wheel(programs, model, answer):
    assert_works(programs, model, answer)


def test_the_manylinux_tag_is_true(wheel, programs):
    promised = int(re.findall(r"-manylinux_2_(\d+)_", wheel.name)[0])
    [package] = programs.parent.glob("lib/*/site-packages/guanaco")
    headers = run("objdump", "--private-headers", package / "bin/guanaco", *package.glob("lib/*.so*")).stdout
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", headers)) <= promised
    needed = {name.removeprefix("$ORIGIN/") for name in re.findall(r"NEEDED +(\S+)", headers)}
    outside = {name.split(".")[0] for name in needed if not (package / "lib" / name).exists() and "ld-" not in name}
    assert outside <= {"libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libstdc++"}


@pytest.mark.from_git
def test_a_git_url(model, answer, tmp_path):
    assert_works(install(tmp_path, f"git+{ROOT.as_uri()}", CARGO_TARGET_DIR=TARGET / "from-git"), model, answer)


def test_the_command_finds_the_wheels_libraries(programs, tmp_path):
    script = "import llama_cpp; llama_cpp.llama.guanaco_version"
    run(programs / "guanaco", "run", programs / "python", "-c", script, cwd=binding(tmp_path))


def test_a_binding_gets_one_copy_of_each_library(programs, tmp_path):
    script = """
import ctypes, guanaco
guanaco.activate()
import llama_cpp, llama_cpp._ggml, llama_cpp.mtmd_cpp
guanaco.activate()
libraries = [llama_cpp.llama, llama_cpp._ggml.libggml, llama_cpp.mtmd_cpp.mtmd]
libraries += [ctypes.CDLL(str(path)) for path in guanaco.LIB.glob("libggml*.so*")]
assert len({ctypes.cast(library.ggml_commit, ctypes.c_void_p).value for library in libraries}) == 1
llama_cpp.mtmd_cpp.mtmd.main(1, None)
"""
    assert run(programs / "python", "-c", script, cwd=binding(tmp_path)).stdout == f"1.0.0 guanaco-{VERSION}\n"


@pytest.mark.parametrize("is_under_run", [False, True])
def test_a_binding_of_an_earlier_release(programs, model, tmp_path, is_under_run):
    lib = tmp_path / "llama_cpp/lib"
    library = mock_releases.libraries(lib, "llama-cpp-python-0.3.34")
    source = HERE / "programs/release_app.c"
    run("cc", "-shared", "-fPIC", "-I", lib, source, library, "-Wl,-rpath,$ORIGIN", "-o", lib / "libmtmd.so")
    write_modules(lib)
    use = f"""
import ctypes, guanaco
guanaco.activate()
import llama_cpp, llama_cpp._ggml, llama_cpp.mtmd_cpp
llama_cpp.llama.guanaco_version, llama_cpp.llama.llama_n_vocab
llama_cpp.mtmd_cpp.mtmd.main(2, (ctypes.c_char_p * 2)(b"", {bytes(model)!r}))
assert "lib/libllama.so.0" not in open("/proc/self/maps").read()
"""
    script = f"{use}\nimport subprocess, sys\nsubprocess.run([sys.executable, '-c', {use!r}], check=True)"
    launcher = [programs / "guanaco", "run"] if is_under_run else []
    assert run(*launcher, programs / "python", "-c", script, cwd=tmp_path).stdout == mock_releases.EXPECTED * 2


@pytest.mark.parametrize("is_under_run", [False, True])
def test_a_binding_keeps_its_gpu_backend(programs, tmp_path, is_under_run):
    listing = """
import ctypes, llama_cpp
llama_cpp.llama.guanaco_version
llama_cpp.llama.ggml_backend_dev_get.restype = ctypes.c_void_p
llama_cpp.llama.ggml_backend_dev_description.restype = ctypes.c_char_p
print(llama_cpp.llama.ggml_backend_dev_description(ctypes.c_void_p(llama_cpp.llama.ggml_backend_dev_get(0))))
"""
    child = f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {listing!r}], check=True)"
    script = f"import guanaco\nguanaco.activate()\n{listing}\n{child}"
    launcher = [programs / "guanaco", "run"] if is_under_run else []
    folder = binding(tmp_path, linked=("cuda", "cuda", "CUDA"))
    assert run(*launcher, programs / "python", "-c", script, cwd=folder).stdout == "b'app'\n" * 2


@pytest.mark.parametrize(
    "before, version, words",
    [
        ("import llama_cpp", "1.0.0", "before importing llama_cpp"),
        ("import ctypes; ctypes.CDLL('llama_cpp/lib/libggml.so')", "1.0.0", "another libggml.so.1 is already loaded"),
        ("", "0.0.9222", "another release of llama.cpp"),
    ],
)
def test_activating_refuses_a_mix(programs, tmp_path, before, version, words):
    script = f"{before}\nimport guanaco\nguanaco.activate()"
    assert words in run(programs / "python", "-c", script, cwd=binding(tmp_path, version), fails=True).stderr
