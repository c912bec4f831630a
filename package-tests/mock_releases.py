"""Mocks of the releases of llama.cpp that are translated, made from their recorded offsets."""

from commands import HERE, ROOT, run

RECORDED = [line.split() for line in (ROOT / "src/releases/tests/offsets.txt").read_text().splitlines()]
RELEASES = list(dict.fromkeys(words[0] for words in RECORDED))
MARKS = {
    "b7700": "llama_set_adapter_lora",
    "b8646": "_Z16llama_quant_freeP19quantize_state_impl",
    "v0.9.0": "ggml_top_k_mask",
}
MINUS_ONE_AS_FLOAT = 0xBF800000
DEFAULTS = {
    **{"n_ctx": 512, "n_batch": 2048, "n_ubatch": 512, "n_threads": 4, "n_threads_batch": 4},
    **dict.fromkeys(["yarn_ext_factor", "defrag_thold"], MINUS_ONE_AS_FLOAT),
    **dict.fromkeys(["load_mode", "rope_scaling_type", "pooling_type", "attention_type", "flash_attn_type"], -1),
    **dict.fromkeys(["split_mode", "lazy_mode", "use_mmap", "use_extra_bufts", "quantize_output_tensor"], 1),
    **dict.fromkeys(["n_seq_max", "n_outputs_max_per_seq", "type_k", "type_v"], 1),
    **dict.fromkeys(["offload_kqv", "no_perf", "op_offload", "swa_full"], 1),
}
# What release_app.c prints.
EXPECTED = "Guanaco 768 3 3 8 4\n"


def header(release, new_field=""):
    lines = ["#include <stdint.h>", f"#define MARK {MARKS.get(release, 'no_mark')}"]
    if RELEASES.index(release) >= RELEASES.index("v0.1.0"):
        lines.append("#define PENALTIES_TAKE_N_VOCAB")
    for _, struct, _, *fields in (words for words in RECORDED if words[0] == release):
        members, values = [], []
        for field in fields:
            name, _, span = field.partition(":")
            start, end = map(int, span.split(".."))
            members.append(f"uint{8 * (end - start)}_t {name};")
            values.append(str(DEFAULTS.get(name, 0)))
        extra = new_field if struct == "llama_context_params" else ""
        lines.append(f"struct {struct} {{ {' '.join(members)} {extra} }};")
        lines.append(f"#define {struct.upper()} ((struct {struct}){{{', '.join(values)}}})")
    return "\n".join(lines) + "\n"


def libraries(folder, release, soname="libllama.so.0", file=None, new_field=""):
    """The libllama of a release, which has its libggml in it. Returns its path."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "release.h").write_text(header(release, new_field))
    library = folder / (file or soname)
    source = HERE / "programs/release.c"
    run("cc", "-shared", "-fPIC", "-I", folder, source, f"-Wl,-soname,{soname}", "-o", library)
    for link in {soname, "libllama.so"} - {library.name}:
        (folder / link).symlink_to(library.name)
    return library


def app(folder, release, *flags, **options):
    library = libraries(folder, release, **options)
    source = HERE / "programs/release_app.c"
    run("cc", "-I", folder, *flags, source, library, "-Wl,--disable-new-dtags,-rpath,$ORIGIN", "-o", folder / "app")
    return folder / "app"
