// Small vocabularies, one of each family.
#pragma once

#include "models.h"

inline void set_strings(const Metadata & file, const char * key, const std::vector<std::string> & texts) {
    std::vector<const char *> pointers;
    for (const std::string & text : texts) pointers.push_back(text.c_str());
    gguf_set_arr_str(file.get(), key, pointers.data(), pointers.size());
}

inline Metadata vocabulary(const std::string & family, const std::string & pre = "default") {
    std::vector<std::string> tokens{"<unk>", "<s>", "</s>", "<pad>", "<think>", "a", "b", "ab", "▁", "▁a", "Ġ", "Ġa", "é", "語", "1", "12", "\"", "{"};
    std::vector<int> types{LLAMA_TOKEN_TYPE_UNKNOWN, LLAMA_TOKEN_TYPE_CONTROL, LLAMA_TOKEN_TYPE_CONTROL, LLAMA_TOKEN_TYPE_CONTROL, LLAMA_TOKEN_TYPE_USER_DEFINED};
    types.resize(tokens.size(), LLAMA_TOKEN_TYPE_NORMAL);
    const bool has_bytes = family == "llama" || family == "gemma4" || family.rfind("plamo", 0) == 0;
    for (int byte = 0; has_bytes && byte < 256; byte++) {
        char text[8];
        snprintf(text, sizeof text, "<0x%02X>", byte);
        tokens.push_back(text), types.push_back(LLAMA_TOKEN_TYPE_BYTE);
    }
    if (family == "hybriddna") tokens.insert(tokens.end(), {"<dna>", "</dna>", "<oov>", "ACGTAC"});
    types.resize(tokens.size(), LLAMA_TOKEN_TYPE_NORMAL);
    Floats scores;
    for (const std::string & token : tokens) scores.push_back(-1.0f / token.size());

    Metadata file = Blueprint{"llama", {
        {"tokenizer.ggml.model", family}, {"tokenizer.ggml.pre", pre}, {"tokenizer.ggml.token_type", types},
        {"tokenizer.ggml.unknown_token_id", 0}, {"tokenizer.ggml.bos_token_id", 1}, {"tokenizer.ggml.eos_token_id", 2},
        {"tokenizer.ggml.seperator_token_id", 2},
    }}.header();
    set_strings(file, "tokenizer.ggml.tokens", tokens);
    set_strings(file, "tokenizer.ggml.merges", {"a b", "Ġ a", "▁ a", "1 2"});
    gguf_set_arr_data(file.get(), "tokenizer.ggml.scores", GGUF_TYPE_FLOAT32, scores.data(), scores.size());
    return file;
}
