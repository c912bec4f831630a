// Any bytes as a GGUF file. What is read must be written and read back the same.
#include "support/target.h"

static bool attempt(const Bytes & input) {
    for (const bool no_alloc : {false, true}) {
        ggml_context * tensors = nullptr;
        gguf_free(gguf_init_from_buffer(input.data(), input.size(), {no_alloc, &tensors}));
        for (ggml_tensor * tensor = tensors ? ggml_get_first_tensor(tensors) : nullptr; tensor; tensor = ggml_get_next_tensor(tensors, tensor)) {
            CHECK(no_alloc || ggml_nbytes(tensor) <= input.size());
            if (!no_alloc && ggml_nbytes(tensor)) CHECK(input.find(static_cast<char *>(tensor->data), 0, ggml_nbytes(tensor)) != Bytes::npos);
        }
        ggml_free(tensors);
    }
    const Metadata file = parse_header(input);
    if (!file) return false;
    for (int64_t key = 0; key < gguf_get_n_kv(file.get()); key++) CHECK(gguf_type_name(gguf_get_kv_type(file.get(), key)));
    // The padding is as long as the alignment, which may be 2 GiB.
    if (gguf_get_alignment(file.get()) > 1 << 16) return true;
    const Bytes written = header_bytes(file);
    const Metadata again = parse_header(written);
    CHECK(again && header_bytes(again) == written);
    CHECK(gguf_get_n_kv(again.get()) == gguf_get_n_kv(file.get()) && gguf_get_n_tensors(again.get()) == gguf_get_n_tensors(file.get()));
    return true;
}

static std::vector<Bytes> seeds() {
    std::vector<Bytes> all;
    for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q4_0}) {
        const Metadata file = metadata("a", {{"count", 1}, {"number", 0.5}, {"flags", std::vector<bool>{true}}, {"list", std::vector<int>{1, 2}}});
        const char * texts[] = {"", "text"};
        gguf_set_arr_str(file.get(), "texts", texts, 2);
        if (type == GGML_TYPE_F16) gguf_set_val_u32(file.get(), GGUF_KEY_GENERAL_ALIGNMENT, 32);
        write_gguf("seed.gguf", file, {{"matrix", seeded("matrix", {32, 2})}, {"vector", seeded("vector", {3})}}, type);
        all.push_back(read_file("seed.gguf"));
    }
    return all;
}
