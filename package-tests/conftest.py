import pytest
import tiny_model
from commands import ROOT, run


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """The archive, unpacked in a folder whose name has a space."""
    folder = tmp_path_factory.mktemp("unpacked") / "some where"
    folder.mkdir()
    archive = run("cargo", "xtask", "package", cwd=ROOT).stdout.splitlines()[-1]
    run("tar", "-xf", archive, "-C", folder, "--strip-components=1")
    return folder


@pytest.fixture(scope="session")
def answer(prefix, model, tmp_path_factory):
    """What the C example says to "Hi", when it is built in the plainest way."""
    program, lib = tmp_path_factory.mktemp("plain") / "generate", prefix / "lib"
    run("cc", ROOT / "examples/generate.c", "-I", prefix / "include", "-L", lib, "-lllama", "-o", program)
    text = run(program, model, "Hi", LD_LIBRARY_PATH=lib).stdout.splitlines()[0]
    assert len(text) == 256 and len(set(text)) > 3
    return text
