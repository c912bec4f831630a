// A grammar, a trigger pattern that may be empty, and a byte for each token to choose, with NUL between the three.
#include "support/target.h"

static const llama_vocab * vocab() {
    static const llama_model_ptr model = load_vocabulary(header_bytes(vocabulary("llama")));
    return llama_model_get_vocab(model.get());
}

static std::vector<llama_token> allowed(const llama_sampler_ptr & sampler) {
    std::vector<llama_token_data> candidates;
    for (llama_token token = 0; token < llama_vocab_n_tokens(vocab()); token++) candidates.push_back({token, 0, 0});
    llama_token_data_array array{candidates.data(), candidates.size(), -1, false};
    llama_sampler_apply(sampler.get(), &array);
    std::vector<llama_token> tokens;
    for (const llama_token_data & candidate : candidates) {
        if (candidate.logit == 0) tokens.push_back(candidate.id);
    }
    return tokens;
}

static bool attempt(const Bytes & input) {
    std::istringstream parts(input);
    Bytes grammar, trigger;
    std::getline(parts, grammar, '\0'), std::getline(parts, trigger, '\0');
    const char * patterns[] = {trigger.c_str()};
    const llama_sampler_ptr sampler(trigger.empty() ? llama_sampler_init_grammar(vocab(), grammar.c_str(), "root")
                                                    : llama_sampler_init_grammar_lazy_patterns(vocab(), grammar.c_str(), "root", patterns, 1, nullptr, 0));
    if (!sampler) {
        CHECK(errors.size() == 1);
        return false;
    }
    const std::vector<llama_token> at_first = allowed(sampler);
    for (int step = 0, choice; step < 32 && (choice = parts.get()) != EOF; step++) {
        const std::vector<llama_token> tokens = allowed(sampler);
        if (tokens.empty()) break;
        const llama_token token = tokens[choice * tokens.size() / 256];
        llama_sampler_accept(sampler.get(), token);
        // What was allowed is accepted. The text that fires a trigger was not yet constrained by the grammar.
        CHECK(errors.empty() || !trigger.empty());
        if (llama_vocab_is_eog(vocab(), token)) break;
    }
    CHECK(allowed(llama_sampler_ptr(llama_sampler_clone(sampler.get()))) == allowed(sampler));
    llama_sampler_reset(sampler.get());
    CHECK(allowed(sampler) == at_first);
    return true;
}

static std::vector<Bytes> seeds() {
    const std::pair<Bytes, Bytes> grammars[] = {
        {"root ::= \"{\" pair (\",\" pair){0,3} \"}\" # an object\npair ::= \"\\\"\" [^\"\\\\]* \"\\\":\" (root | [0-9]+)\n", ""},
        {"root ::= <think> !<[1,5-9]>* (\"\\u8A9E\" | [\\xE0-\\U0001F600]{2,} | .)? <[7]>", ""},
        {"root ::= (a | a a)+ | \nb\r\na ::= \"a\"? \"b\"\r\nb ::= (\"\"{3} [a-b]*){2}", ""},
        {"root ::= \"ab\" [a-z]*", "^[\\s\\S]*?(?=a)(ab|b{2})\\b"},
    };
    std::vector<Bytes> all;
    for (const auto & [grammar, trigger] : grammars) all.push_back(grammar + '\0' + trigger + '\0' + "\x07\x07\x80\xff\x40\x10\xc0\x20");
    return all;
}
