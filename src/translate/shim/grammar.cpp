// The internals of llama.cpp's grammars, with which node-llama-cpp checks a grammar and matches a text, without a model.
// They are served by a grammar sampler over a vocabulary of single bytes.

#include <llama-cpp.h>
#include <ggml-cpp.h>

#include <cmath>
#include <codecvt>
#include <locale>
#include <vector>

#include "engine.h"

// Token N is the byte N, and this one ends the text.
static const llama_token END = 256;

static const llama_vocab * load_byte_vocab() {
    std::vector<std::string> texts;
    for (int byte = 0; byte < END; byte++) {
        char text[8];
        snprintf(text, sizeof text, "<0x%02X>", byte);
        texts.push_back(text);
    }
    texts.push_back("</s>");
    std::vector<const char *> pointers;
    for (const std::string & text : texts) pointers.push_back(text.c_str());
    std::vector<int32_t> types(END, LLAMA_TOKEN_TYPE_BYTE);
    types.push_back(LLAMA_TOKEN_TYPE_CONTROL);

    const gguf_context_ptr metadata(gguf_init_empty());
    gguf_set_val_str(metadata.get(), "general.architecture", "llama");
    gguf_set_val_str(metadata.get(), "tokenizer.ggml.model", "llama");
    gguf_set_arr_str(metadata.get(), "tokenizer.ggml.tokens", pointers.data(), pointers.size());
    gguf_set_arr_data(metadata.get(), "tokenizer.ggml.token_type", GGUF_TYPE_INT32, types.data(), types.size());
    for (const char * key : {"tokenizer.ggml.bos_token_id", "tokenizer.ggml.eos_token_id", "tokenizer.ggml.unknown_token_id"}) {
        gguf_set_val_u32(metadata.get(), key, END);
    }
    llama_model_params params = ENGINE(llama_model_default_params)();
    params.vocab_only = true;
    return llama_model_get_vocab(ENGINE(llama_model_init_from_user)(metadata.get(), [](ggml_tensor *, void *) {}, nullptr, params));
}

struct llama_grammar {
    llama_sampler_ptr sampler;
    // Callers ask only whether there is no stack, as after a mismatch, and whether one is empty, as at a possible end.
    std::vector<std::vector<const void *>> stacks;

    bool allows(llama_token token) const {
        llama_token_data candidate = {token, 0, 0};
        llama_token_data_array candidates = {&candidate, 1, -1, false};
        llama_sampler_apply(sampler.get(), &candidates);
        return candidate.logit != -INFINITY;
    }

    void update_stacks() { stacks = {std::vector<const void *>(allows(END) ? 0 : 1)}; }
};

llama_grammar * llama_grammar_init_impl(const llama_vocab *, const char * text, const char * root, bool, const char **, size_t,
                                        const llama_token *, size_t) {
    static const llama_vocab * bytes = load_byte_vocab();
    // To the sampler an empty grammar means none.
    llama_sampler * sampler = text && *text ? llama_sampler_init_grammar(bytes, text, root) : nullptr;
    if (!sampler) return nullptr;
    llama_grammar * grammar = new llama_grammar{llama_sampler_ptr(sampler), {}};
    grammar->update_stacks();
    return grammar;
}

void llama_grammar_free_impl(llama_grammar * grammar) { delete grammar; }

std::vector<std::vector<const void *>> & llama_grammar_get_stacks(llama_grammar * grammar) { return grammar->stacks; }

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
using Utf8 = std::wstring_convert<std::codecvt_utf8<char32_t>, char32_t>;

void llama_grammar_accept(llama_grammar * grammar, uint32_t code_point) {
    for (const unsigned char byte : Utf8().to_bytes(char32_t(code_point))) {
        if (grammar->stacks.empty() || !grammar->allows(byte)) return grammar->stacks.clear();
        llama_sampler_accept(grammar->sampler.get(), byte);
    }
    grammar->update_stacks();
}

std::vector<uint32_t> unicode_cpts_from_utf8(const std::string & text) {
    const std::u32string code_points = Utf8("", U"\uFFFD").from_bytes(text);
    return {code_points.begin(), code_points.end()};
}
