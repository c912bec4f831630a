"""`guanaco run` on apps of other releases of llama.cpp: a mock of each, and real packages."""

import platform
import shutil
import sys

import pytest
from commands import HERE, TARGET, gpu_backend, run
from mock_releases import EXPECTED, RELEASES, app, libraries


@pytest.fixture
def guanaco(prefix):
    return lambda *words, **options: run(prefix / "bin/guanaco", *words, **options)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return app(tmp_path_factory.mktemp("release") / "my app", "b9222")


@pytest.mark.parametrize("release", RELEASES)
def test_each_release_is_recognised_and_translated(guanaco, model, tmp_path, release):
    result = guanaco("run", app(tmp_path, release), model)
    assert result.stdout == EXPECTED
    assert f"with the interface of llama.cpp {release}\n" in result.stderr


@pytest.mark.parametrize("soname", ["libllama.so", "libllama.v0.9.0.so", "libllama-0123abcd.so.0.1", "libllama.so.1"])
def test_the_name_of_the_file_does_not_decide(guanaco, model, tmp_path, soname):
    program = app(tmp_path, "b7700", soname=soname)
    assert guanaco("run", "--strict", "sh", "-c", '"$0" "$1"', program, model).stdout == EXPECTED


def test_a_renamed_libllama_is_swapped_or_keeps_its_libggml(guanaco, tmp_path):
    own_ggml = libraries(tmp_path, "b9222", soname="libggml.so.0")
    script = "import ctypes, sys; print(hasattr(ctypes.CDLL(sys.argv[1]), 'guanaco_version'))"
    for name, is_swapped in [("old-llama.so", True), ("engine.so", False)]:
        flags = ["-I", tmp_path, "-Wl,-soname,libllama.so.0,-rpath,$ORIGIN,--no-as-needed", own_ggml]
        run("cc", "-shared", "-fPIC", HERE / "programs/release.c", *flags, "-o", tmp_path / name)
        result = guanaco("run", sys.executable, "-c", script, tmp_path / name)
        assert result.stdout == f"{is_swapped}\n" and ("keeps its own libraries" in result.stderr) != is_swapped


def test_an_unknown_layout_is_refused(guanaco, model, tmp_path):
    program = app(tmp_path, "1.0.0", soname="libllama.so.1", file="libllama.so.1.3.0", new_field="uint64_t more;")
    assert "no release that Guanaco knows" in guanaco("run", program, model, fails=True).stderr
    script = ["sh", "-c", '"$0" "$1"', program, model]
    assert "keeps its own libraries: " in guanaco("run", *script, fails=True).stderr
    result = guanaco("run", "--strict", *script, fails=True)
    assert result.returncode == 1 and "is stopped by --strict" in result.stderr


def test_a_later_release_with_the_same_layouts_runs(guanaco, model, tmp_path):
    program = app(tmp_path, "1.0.0", soname="libllama.so.1", file="libllama.so.1.3.0")
    assert guanaco("run", program, model).stdout == EXPECTED


def test_a_gpu_is_not_taken_away_silently(guanaco, model, program):
    message = guanaco("run", program, model, fails=True, MOCK_GPU=1).stderr
    assert "CUDA0" in message and "GUANACO_GPU_BACKEND=guanaco" in message
    assert guanaco("run", program, model, MOCK_GPU=1, GUANACO_GPU_BACKEND="guanaco").stdout == EXPECTED


def test_what_reads_the_numbers_of_operators_is_refused(guanaco, model, program, tmp_path):
    assert "cb_eval is refused" in guanaco("run", program, model, fails=True, MOCK_CB_EVAL=1).stderr
    result = guanaco("run", program, model, gpu_backend(tmp_path / "libggml-cuda.so", "CUDA"))
    assert result.stdout == EXPECTED and "is not loaded" in result.stderr


def test_a_plug_in_for_an_earlier_libggml_is_not_loaded(prefix, tmp_path):
    base = tmp_path / "libggml-base.so"
    mock = ["cc", "-shared", "-fPIC", tmp_path / "base.c", f"-Wl,-soname,{base.name}", "-o", base]
    script = """
import ctypes, sys
print(bool(ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL).ggml_backend_load(sys.argv[2].encode())))
"""
    for source, loads in [("", "True\n"), ("void ggml_add1(void) {}", "False\n")]:
        (tmp_path / "base.c").write_text(source)
        run(*mock)
        plugin = gpu_backend(tmp_path / "libggml-cuda.so", "CUDA", flags=["-Wl,--no-as-needed,-rpath,$ORIGIN", base])
        assert run(sys.executable, "-c", script, prefix / "lib/libggml.so.1", plugin).stdout == loads


def test_a_function_that_has_changed_is_refused(guanaco, tmp_path):
    assert "has all" in guanaco("check", app(tmp_path / "new", "b8646", "-DCHANGED_IMPORT")).stdout
    message = guanaco("check", app(tmp_path / "old", "b7700", "-DCHANGED_IMPORT"), fails=True).stderr
    assert "have changed since its release: ggml_graph_plan" in message


def test_a_static_llama_cpp_that_a_script_starts_is_reported(guanaco, tmp_path):
    (tmp_path / "static.c").write_text('#include <stdio.h>\nint main(void) { puts("GGML_ASSERT(%s) failed"); }')
    run("cc", tmp_path / "static.c", "-o", tmp_path / "llama-server")
    assert "statically" in guanaco("run", "sh", "-c", '"$0"', tmp_path / "llama-server").stderr
    assert not guanaco("run", "--strict", "sh", "-c", '"$0"', tmp_path / "llama-server", fails=True).stdout


def test_b6191_sees_no_rpc_backend(prefix):
    script = """
import ctypes, sys
ggml = ctypes.CDLL(sys.argv[1])
ggml.ggml_backend_reg_get.restype, ggml.ggml_backend_reg_name.restype = ctypes.c_void_p, ctypes.c_char_p
registrations = map(ggml.ggml_backend_reg_get, range(ggml.ggml_backend_reg_count()))
print([ggml.ggml_backend_reg_name(ctypes.c_void_p(registration)) for registration in registrations])
"""
    for release, has_rpc in [("b6191", False), ("b7700", True)]:
        names = run(sys.executable, "-c", script, prefix / "lib/guanaco/libggml.so", GUANACO_APP_RELEASE=release).stdout
        assert "CPU" in names and ("RPC" in names) == has_rpc


def test_the_internals_that_node_llama_cpp_imports(prefix, tmp_path):
    lib = prefix / "lib"
    flags = [lib / "libguanaco_translate.so", "-Xlinker", "-rpath", "-Xlinker", lib]
    run("c++", "-std=c++17", HERE / "programs/internals.cpp", *flags, "-o", tmp_path / "internals")
    run(tmp_path / "internals")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the package is for x86-64")
def test_pywhispercpp(guanaco, prefix):
    folder = TARGET / "pywhispercpp"
    if not folder.exists():
        run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, "pywhispercpp==1.5.1")
    script = "import _pywhispercpp as w; print(w.whisper_print_system_info(), open('/proc/self/maps').read())"
    output = guanaco("run", "--strict", sys.executable, "-c", script, PYTHONPATH=folder).stdout
    assert "CPU : " in output and f"{prefix}/lib/libggml.so.1" in output and "pywhispercpp.libs/libggml" not in output


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("micromamba"), reason="it needs micromamba")
def test_the_llama_cpp_of_conda_forge(guanaco, model):
    folder = TARGET / "conda-llama.cpp"
    if not (folder / "bin/llama-simple").exists():
        run("micromamba", "create", "-y", "-q", "-p", folder, "-c", "conda-forge", "llama.cpp=9222=cpu*")
    command = [folder / "bin/llama-simple", "-m", model, "-n", 16, "Hi"]
    result = guanaco("run", "--strict", *command)
    assert "llama: loaded a llama model" in result.stderr
    assert result.stdout == run(*command).stdout
    assert "has all" in guanaco("check", folder / "bin/llama-server").stdout
    assert "numbers of ggml's operators" in guanaco("check", folder / "bin/llama-imatrix", fails=True).stderr
