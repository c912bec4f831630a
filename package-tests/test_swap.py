"""`guanaco run` and `guanaco check`, on programs that are built against an imitation of llama.cpp."""

import shutil
import sys

import pytest
from commands import HERE, VERSION, imitate_llama_cpp, run

OURS, THEIRS = f"1.0.0 guanaco-{VERSION}\n", "theirs theirs\n"


@pytest.fixture
def guanaco(prefix):
    return lambda *words, **options: run(prefix / "bin/guanaco", *words, **options)


def app(folder, *flags, version="1.0.0"):
    """A program with an RPATH, which LD_LIBRARY_PATH cannot override, to the libraries beside it."""
    imitate_llama_cpp(folder, version)
    libraries = ["-L", folder, "-lllama", "-lggml", "-lggml-base", "-Wl,--disable-new-dtags,-rpath,$ORIGIN"]
    run("cc", HERE / "programs/which.c", *flags, *libraries, "-o", folder / "app")
    return folder / "app"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return app(tmp_path_factory.mktemp("app") / "my app")


def test_an_rpath_is_overridden(guanaco, prefix, program):
    assert run(program, LD_LIBRARY_PATH=prefix / "lib").stdout == THEIRS
    assert "has all 3 functions" in guanaco("check", program).stdout
    result = guanaco("run", "--", program)
    assert result.stdout == OURS
    announced = [line for line in result.stderr.splitlines() if line.startswith("guanaco")]
    assert announced == [f"guanaco: running {program} on Guanaco {VERSION} ({prefix / 'lib'})"]


def test_arguments_and_the_exit_status_pass_through(guanaco, program):
    result = guanaco("run", "app", "--help", "$HOME %s", "", fails=True, PATH=f"{program.parent}:/usr/bin:/bin")
    assert (result.returncode, result.stdout) == (3, OURS + "--help\n$HOME %s\n\n")


def test_a_model_in_place_of_a_program_gets_advice(guanaco, model, tmp_path):
    for given in [model, model.name, shutil.copy(model, tmp_path / "sha256-blob")]:
        for verb in ["run", "check"]:
            assert f"guanaco run llama-server -m {given}" in guanaco(verb, given, cwd=model.parent, fails=True).stderr


def test_a_program_without_its_own_libraries(guanaco, program, tmp_path):
    assert guanaco("run", shutil.copy(program, tmp_path)).stdout == OURS


def test_a_program_that_a_script_starts(guanaco, program):
    assert guanaco("run", "--", "sh", "-c", '"$0"', program).stdout == OURS
    assert "does not link" in guanaco("check", "sh", fails=True).stderr


@pytest.mark.parametrize("name", ["{}/libllama.so", "{}/libllama.so.1.0.0", "libllama.so", "libllama.so.1"])
def test_a_library_that_is_opened_later(guanaco, program, name):
    script = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).guanaco_version; print(open('/proc/self/maps').read())"
    maps = guanaco(
        "run", sys.executable, "-c", script, name.format(program.parent), LD_LIBRARY_PATH=program.parent
    ).stdout
    assert "libggml.so.1" in maps and str(program.parent) not in maps


def test_the_apps_cpu_plug_in_is_not_started(guanaco, tmp_path):
    program = app(tmp_path / "app")
    run(
        "cc",
        "-shared",
        "-fPIC",
        "-DIS_PLUGIN",
        HERE / "programs/imitation.c",
        "-o",
        tmp_path / "app/libggml-cpu-fast.so",
    )
    assert guanaco("run", program).stdout == OURS


@pytest.mark.parametrize("version, named", [("0.0.9222", "libllama.so.0"), ("1.2.0", "libllama.so.1")])
def test_an_unknown_release_is_refused(guanaco, tmp_path, version, named):
    program = app(tmp_path / "app", version=version)
    for words in [("check", program), ("run", program), ("check", tmp_path / "app/libllama.so")]:
        result = guanaco(*words, fails=True)
        assert not result.stdout and "another release" in result.stderr and named in result.stderr


def test_an_unknown_release_keeps_its_libraries_under_a_script(guanaco, tmp_path):
    result = guanaco("run", "--", "sh", "-c", '"$0"', app(tmp_path / "app", version="0.0.9222"))
    assert result.stdout == THEIRS and "keeps its own libraries" in result.stderr and "libllama.so.0" in result.stderr


def test_a_missing_import_is_named(guanaco, tmp_path):
    program = app(tmp_path / "app", "-DFUTURE")
    for command in ["check", "run"]:
        assert "does not have: llama_of_the_future\n" in guanaco(command, program, fails=True).stderr


def test_the_imports_of_a_library_count(guanaco, program, tmp_path):
    library = tmp_path / "libhelper.so"
    theirs = ["-L", program.parent, "-lllama", f"-Wl,-rpath,{program.parent}"]
    run("cc", "-shared", "-fPIC", "-DFUTURE", HERE / "programs/which.c", *theirs, "-o", library)
    run("cc", "-L", tmp_path, "-lhelper", "-Wl,-rpath,$ORIGIN", "-o", tmp_path / "thin")
    for file in [library, tmp_path / "thin"]:
        assert "llama_of_the_future" in guanaco("check", file, fails=True).stderr
    library.unlink()
    assert "needs libhelper.so" in guanaco("check", tmp_path / "thin", fails=True).stderr


def test_a_static_llama_cpp_is_refused(guanaco, tmp_path):
    (tmp_path / "static.c").write_text('#include <stdio.h>\nint main(void) { puts("GGML_ASSERT(%s) failed"); }')
    run("cc", tmp_path / "static.c", "-o", tmp_path / "static")
    assert "statically" in guanaco("run", tmp_path / "static", fails=True).stderr


def test_what_is_no_program(guanaco, program, tmp_path):
    (tmp_path / "cut").write_bytes(program.read_bytes()[:200])
    for path, words in [
        (tmp_path / "cut", "damaged"),
        (tmp_path, "not a regular file"),
        ("no-such-program", "in PATH"),
    ]:
        assert words in guanaco("check", path, fails=True).stderr
