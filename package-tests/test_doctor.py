"""`guanaco doctor`, from an installation, with every GPU hidden."""

import re
import shutil

from commands import run


def doctor(prefix, *words, **options):
    return run(prefix / "bin/guanaco", "doctor", *words, CUDA_VISIBLE_DEVICES="", GGML_VK_VISIBLE_DEVICES="", **options)


def test_each_absent_backend_has_a_reason_and_the_cpu_is_checked(prefix):
    report = doctor(prefix).stdout
    assert re.search(r"^CUDA +no device\n +CUDA is absent: ", report, re.MULTILINE)
    assert re.search(r"^Vulkan +no device\n +.*GGML_VK_VISIBLE_DEVICES is empty$", report, re.MULTILINE)
    assert re.search(r"^Metal +no device: it needs macOS$", report, re.MULTILINE)
    assert re.search(r"mul_mat, Q4_K, 80 tokens +ok", report)
    assert re.search(r"memory bandwidth +[\d.]+ GB/s", report)
    assert report.endswith("all is well\n")


def test_a_missing_plug_in_and_an_unknown_device(prefix, tmp_path):
    copy = shutil.copytree(prefix, tmp_path / "copy", symlinks=True, ignore=shutil.ignore_patterns("*.a", "*cuda.so*"))
    result = doctor(copy, "--device", "CUDA0", fails=True)
    assert f"libggml-cuda.so is not in {copy / 'lib'}" in result.stdout
    assert result.stderr == "error: there is no device CUDA0\n"


def test_a_failure_is_explained_and_sets_the_status(prefix, tmp_path):
    result = doctor(prefix, "--bench", fails=True, TMPDIR=tmp_path / "missing")
    assert f"FAILED: cannot write to {tmp_path / 'missing'}" in result.stdout
    assert result.stderr == "error: not all is well with CPU\n"
