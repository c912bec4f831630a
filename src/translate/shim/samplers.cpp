// The samplers whose constructors have changed or gone.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <mutex>
#include <set>

#include "engine.h"

// Until v0.1.0 these two had other arguments. Integers and floats are passed in registers of their own, so one
// definition can take either form.
REDEFINE(llama_sampler *, llama_sampler_init_penalties, (int32_t first, int32_t second, float repeat, float frequency, float presence)) {
    const bool has_n_vocab = !guanaco_app_is_before("v0.1.0");
    return ENGINE(llama_sampler_init_penalties)(has_n_vocab ? first : 0, has_n_vocab ? second : first, repeat, frequency, presence);
}

REDEFINE(llama_sampler *, llama_sampler_init_dry,
         (const llama_vocab * vocab, float multiplier, float base, size_t a, size_t b, size_t c, size_t d, size_t e)) {
    const auto init = ENGINE(llama_sampler_init_dry);
    if (!guanaco_app_is_before("v0.1.0")) {
        return init(vocab, multiplier, base, int32_t(a), int32_t(b), reinterpret_cast<const char **>(c), d);
    }
    const int32_t n_ctx_train = int32_t(a);
    const int32_t last_n = int32_t(c) == -1 ? n_ctx_train : int32_t(c);
    return init(vocab, multiplier, base, int32_t(b), last_n, reinterpret_cast<const char **>(d), e);
}

// The table of a custom sampler has grown, so libllama gets a full one. Equal tables share it, and it is never freed.
extern "C" llama_sampler * llama_sampler_init(llama_sampler_i * theirs, llama_sampler_context_t context) {
    using Table = std::array<uintptr_t, sizeof(llama_sampler_i) / sizeof(uintptr_t)>;
    static std::mutex & lock = *new std::mutex;
    static std::set<Table> & tables = *new std::set<Table>;
    if (!theirs || !guanaco_app_is_before("v0.1.0")) return ENGINE(llama_sampler_init)(theirs, context);

    Table table = {};
    const bool has_backend_sampling = !guanaco_app_is_before("b7700");
    memcpy(&table, theirs, has_backend_sampling ? offsetof(llama_sampler_i, backend_reset) : offsetof(llama_sampler_i, backend_init));
    const std::lock_guard guard(lock);
    const Table & kept = *tables.insert(table).first;
    return ENGINE(llama_sampler_init)(reinterpret_cast<llama_sampler_i *>(const_cast<Table *>(&kept)), context);
}

static void softmax(llama_sampler *, llama_token_data_array * candidates) {
    llama_token_data * begin = candidates->data;
    llama_token_data * end = begin + candidates->size;
    std::stable_sort(begin, end, [](const llama_token_data & a, const llama_token_data & b) { return a.logit > b.logit; });
    candidates->sorted = true;
    float sum = 0;
    for (llama_token_data * token = begin; token != end; token++) sum += token->p = expf(token->logit - begin->logit);
    for (llama_token_data * token = begin; token != end; token++) token->p /= sum;
}

extern "C" llama_sampler * llama_sampler_init_softmax() {
    static llama_sampler_i table = [] {
        llama_sampler_i table = {};
        table.name = [](const llama_sampler *) { return "softmax"; };
        table.apply = softmax;
        return table;
    }();
    return ENGINE(llama_sampler_init)(&table, nullptr);
}

extern "C" llama_sampler * llama_sampler_init_grammar_lazy(const llama_vocab * vocab, const char * grammar, const char * root,
                                                           const char ** words, size_t n_words, const llama_token * tokens,
                                                           size_t n_tokens) {
    std::string alternatives;
    for (size_t index = 0; index < n_words; index++) {
        if (index > 0) alternatives += '|';
        for (const char * at = words[index]; *at; at++) {
            if (strchr(".^$|()*+?[]{}\\", *at)) alternatives += '\\';
            alternatives += *at;
        }
    }
    const std::string pattern = "[\\s\\S]*?(" + alternatives + ")[\\s\\S]*";
    const char * patterns[] = {pattern.c_str()};
    return llama_sampler_init_grammar_lazy_patterns(vocab, grammar, root, patterns, n_words > 0, tokens, n_tokens);
}
