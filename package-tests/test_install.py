"""Building against an installation, and against the sources."""

import shlex

import pytest
from commands import HERE, ROOT, TARGET, VERSION, imitate_llama_cpp, run


def listing(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def build_with_cmake(folder, model, answer, *settings, **variables):
    run("cmake", "-S", HERE / "programs", "-B", folder, *settings, **variables)
    run("cmake", "--build", folder)
    assert run(folder / "generate", model, "Hi").stdout.startswith(answer)
    assert run(folder / "only_ggml").stdout == "49\n"


def test_an_installation_has_what_the_archive_has(prefix, tmp_path):
    for _ in range(2):
        run("cargo", "xtask", "install", "--prefix", tmp_path, cwd=ROOT)
    assert listing(tmp_path) == listing(prefix) > listing(TARGET / "dist")
    assert run(tmp_path / "bin/guanaco", "--version").stdout == f"guanaco {VERSION}\n"


def test_an_installed_llama_cpp_is_left_alone(tmp_path):
    imitate_llama_cpp(tmp_path / "lib")
    before = listing(tmp_path)
    assert "belongs to llama.cpp" in run("cargo", "xtask", "install", "--prefix", tmp_path, cwd=ROOT, fails=True).stderr
    assert listing(tmp_path) == before


def test_pkg_config(prefix, model, answer, tmp_path):
    def build(source, package):
        flags = run("pkg-config", "--cflags", "--libs", package, PKG_CONFIG_PATH=prefix / "lib/pkgconfig").stdout
        run("cc", source, *shlex.split(flags), "-o", tmp_path / package)
        return tmp_path / package

    generate = build(ROOT / "examples/generate.c", "llama")
    only_ggml = build(HERE / "programs/only_ggml.c", "ggml")
    assert run(generate, model, "Hi", LD_LIBRARY_PATH=prefix / "lib").stdout.startswith(answer)
    assert run(only_ggml, LD_LIBRARY_PATH=prefix / "lib").stdout == "49\n"


def test_a_static_program(prefix, model, answer, tmp_path):
    flags = run(
        "pkg-config", "--static", "--cflags", "--libs", "llama", PKG_CONFIG_PATH=prefix / "lib/pkgconfig"
    ).stdout
    run("cc", "-static", ROOT / "examples/generate.c", *shlex.split(flags), "-o", tmp_path / "generate")
    assert run(tmp_path / "generate", model, "Hi").stdout.startswith(answer)


@pytest.mark.parametrize("name", ["libllama", "libggml"])
def test_an_archive_exposes_only_the_interface(prefix, name):
    def symbols(*arguments):
        lines = run("nm", "--defined-only", "--format=posix", *arguments).stdout.splitlines()
        return {line.split()[0] for line in lines if not line.endswith(":")}

    assert symbols("--extern-only", prefix / f"lib/{name}.a") == symbols("--dynamic", prefix / f"lib/{name}.so.1")


@pytest.mark.parametrize("static", [False, True])
def test_find_package(prefix, model, answer, tmp_path, static):
    build_with_cmake(
        tmp_path, model, answer, "-DWAY=package", f"-DCMAKE_PREFIX_PATH={prefix}", f"-DGUANACO_STATIC={static}"
    )
    assert ("libllama" in run("ldd", tmp_path / "generate").stdout) != static


@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
def test_add_subdirectory(model, answer, tmp_path, generator):
    settings = ["-G", generator, "-DWAY=subdirectory", f"-DSOURCE={ROOT}"]
    build_with_cmake(tmp_path / "build", model, answer, *settings, CARGO_TARGET_DIR=TARGET)
    run("cmake", "--install", tmp_path / "build", "--prefix", tmp_path / "app")
    assert str(TARGET) not in run("ldd", tmp_path / "app/bin/generate").stdout
    assert run(tmp_path / "app/bin/generate", model, "Hi").stdout.startswith(answer)


@pytest.mark.from_git
def test_fetch_content(model, answer, tmp_path):
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).stdout.strip()
    settings = ["-G", "Ninja", "-DWAY=git", f"-DSOURCE={ROOT.as_uri()}", f"-DCOMMIT={commit}"]
    build_with_cmake(tmp_path, model, answer, *settings, CARGO_TARGET_DIR=TARGET / "from-git")
