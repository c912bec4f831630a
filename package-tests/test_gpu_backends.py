"""Whose GPU backend a swapped app gets. Both the app's and Guanaco's are stand-ins that only list a device."""

import shutil
import sys

import pytest
from commands import HERE, gpu_backend, imitate_llama_cpp, run

GUANACOS = ["Vulkan0:guanaco", "CPU"]

# The NAME of libggml-NAME.so, the NAME of ggml_backend_NAME_reg, and what the backend registers as.
FAMILIES = [
    ("cuda", "cuda", "CUDA"),
    ("hip", "cuda", "ROCm"),
    ("musa", "cuda", "MUSA"),
    ("metal", "metal", "MTL"),
    ("sycl", "sycl", "SYCL"),
    ("vulkan", "vk", "Vulkan"),
    ("webgpu", "webgpu", "WebGPU"),
    ("virtgpu", "virtgpu", "ggml-virtgpu"),
    ("opencl", "opencl", "OpenCL"),
    ("hexagon", "hexagon", "HTP"),
    ("cann", "cann", "CANN"),
    ("openvino", "openvino", "OPENVINO"),
    ("et", "et", "ET"),
]
CUDA, VULKAN = FAMILIES[0], FAMILIES[5]


@pytest.fixture(scope="module")
def guanaco(prefix, tmp_path_factory):
    """The command of an installation whose Vulkan backend has a device."""
    ignored = shutil.ignore_patterns("*.a", "*cuda.so*", "*vulkan.so*")
    copy = shutil.copytree(prefix, tmp_path_factory.mktemp("with a GPU") / "prefix", symlinks=True, ignore=ignored)
    gpu_backend(copy / "lib/libggml-vulkan.so", "Vulkan", description="guanaco")
    return copy / "bin/guanaco"


@pytest.fixture
def devices(guanaco):
    return lambda *words, **variables: run(guanaco, "run", "--", *words, **variables).stdout.splitlines()


def app(folder, linked=None):
    """A program in `bin`, with a RUNPATH to its libraries in `lib`."""
    lib = imitate_llama_cpp(folder / "lib", linked=linked)
    (folder / "bin").mkdir()
    libraries = ["-L", lib, "-lggml", "-lggml-base", "-Wl,--enable-new-dtags,-rpath,$ORIGIN/../lib"]
    run("cc", HERE / "programs/devices.c", *libraries, "-o", folder / "bin/app")
    return folder / "bin/app"


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family[0])
def test_a_linked_backend_is_kept(guanaco, devices, tmp_path, family):
    program = app(tmp_path, family)
    assert devices(program) == [f"{family[2]}0:app", "CPU"]
    assert f"it keeps its own {family[0]} backend\n" in run(guanaco, "check", program).stdout


def test_a_plug_in_of_each_family_is_kept(devices, tmp_path):
    program = app(tmp_path)
    for file, _, name in FAMILIES:
        plug_in = gpu_backend(tmp_path / f"bin/libggml-{file}.so", name)
        assert devices(program, "load_all") == [f"{name}0:app", "CPU"]
        plug_in.unlink()


@pytest.mark.parametrize("folder", ["bin", "lib", "lib/ggml", "lib/ggml/backends0"])
def test_a_plug_in_is_found_without_a_call(devices, tmp_path, folder):
    program = app(tmp_path)
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    gpu_backend(tmp_path / folder / "libggml-cuda.so", "CUDA")
    assert devices(program) == ["CUDA0:app", "CPU"]


def test_a_plug_in_that_comes_late_replaces_guanacos(devices, tmp_path):
    plug_in = gpu_backend(tmp_path / "elsewhere.so", "Vulkan")
    assert sorted(devices(app(tmp_path), "count", plug_in)) == ["CPU", "Vulkan0:app"]


def test_guanacos_serves_an_app_without_one(devices, tmp_path):
    program = app(tmp_path)
    assert devices(program) == devices(program, "load_all") == GUANACOS
    assert devices(program, GGML_DISABLE_VULKAN=1) == ["CPU"]


def test_blas_is_kept_beside_guanacos(devices, tmp_path):
    assert devices(app(tmp_path, ("blas", "blas", "BLAS"))) == ["BLAS0:app", *GUANACOS]


def test_a_hidden_gpu_stays_hidden(devices, tmp_path):
    assert devices(app(tmp_path / "cuda", CUDA), HIDE_THE_APPS_GPU=1) == ["CPU"]
    assert devices(app(tmp_path / "vulkan", VULKAN), GGML_DISABLE_VULKAN=1) == ["CPU"]


def test_a_variable_asks_for_guanacos(guanaco, devices, tmp_path):
    program = app(tmp_path, CUDA)
    gpu_backend(tmp_path / "bin/libggml-vulkan.so", "Vulkan")
    late = gpu_backend(tmp_path / "late.so", "SYCL")
    assert devices(program, "load_all", late, GUANACO_GPU_BACKEND="guanaco") == GUANACOS
    # If Guanaco has no device, the app's serves after all.
    assert devices(program, GUANACO_GPU_BACKEND="guanaco", GGML_DISABLE_VULKAN=1) == ["CUDA0:app", "CPU"]
    misspelt = run(guanaco, "run", program, GUANACO_GPU_BACKEND="ours")
    assert "CUDA0:app" in misspelt.stdout and "GUANACO_GPU_BACKEND is ignored" in misspelt.stderr


def test_each_child_process_keeps_its_own(devices, tmp_path):
    programs = [app(tmp_path / "cuda", CUDA), app(tmp_path / "vulkan", VULKAN), app(tmp_path / "cpu")]
    listed = devices("sh", "-c", '"$0" && "$1" && "$2"', *programs)
    assert listed == ["CUDA0:app", "CPU", "Vulkan0:app", "CPU", *GUANACOS]


def test_a_binding_that_opens_only_libllama(devices, tmp_path):
    imitate_llama_cpp(tmp_path / "lib", linked=CUDA)
    script = """
import ctypes, os
llama = ctypes.CDLL("lib/libllama.so")
os.chdir("/")
llama.ggml_backend_dev_by_name.restype = ctypes.c_void_p
print(bool(llama.ggml_backend_dev_by_name(b"CUDA0")), llama.ggml_backend_dev_count())
"""
    assert devices(sys.executable, "-c", script, cwd=tmp_path) == ["True 2"]


def test_a_backend_that_cannot_load_is_named(guanaco, tmp_path):
    program = app(tmp_path, CUDA)
    (tmp_path / "lib/libggml-cuda.so.1").unlink()
    result = run(guanaco, "run", program)
    assert result.stdout.splitlines() == GUANACOS
    assert "cannot find libggml-cuda.so.1, which the app's own libggml needs" in result.stderr


def test_the_imports_of_a_linked_backend_are_checked(guanaco, tmp_path):
    program = app(tmp_path, CUDA)
    flags = ["-Dggml_commit=ggml_of_the_future"]
    gpu_backend(tmp_path / "lib/libggml-cuda.so.1", "CUDA", "ggml_backend_cuda_reg", flags=flags)
    assert "does not have: ggml_of_the_future" in run(guanaco, "check", program, fails=True).stderr
