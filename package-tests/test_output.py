"""The command, when nothing reads what it prints."""

import os
import subprocess

import pytest
from commands import imitate_llama_cpp


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def test_a_closed_stdout_ends_it_quietly(prefix, closed_pipe, tmp_path):
    library = imitate_llama_cpp(tmp_path / "lib") / "libllama.so"
    for words, status in [(["doctor"], 141), (["check", library], 141), (["--help"], 0)]:
        result = subprocess.run([prefix / "bin/guanaco", *words], stdout=closed_pipe, stderr=subprocess.PIPE)
        assert (result.returncode, result.stderr) == (status, b"")


def test_a_full_stdout_is_an_error(prefix):
    with open("/dev/full", "w") as full:
        result = subprocess.run([prefix / "bin/guanaco", "doctor"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1 and result.stderr.startswith("error: cannot write to stdout: ")


def test_a_closed_stderr_changes_nothing(prefix, closed_pipe):
    for words, status in [(["run", "--", "sh", "-c", "exit 7"], 7), (["check", "no-such-program"], 1)]:
        assert subprocess.run([prefix / "bin/guanaco", *words], stderr=closed_pipe).returncode == status
