// The limits of docs/limits.md: input at a limit is accepted, and input past it is refused with the reason.
#include "support/runs.h"
#include "support/vocabularies.h"

static void holds(int limit, const std::string & words, const std::function<bool(int)> & is_accepted) {
    CHECK(is_accepted(limit) && errors.empty());
    CHECK(!is_accepted(limit + 1) && logged(words));
}

static bool loads(const Settings & settings) {
    llama_model_params params = llama_model_default_params();
    params.no_alloc = true;
    const auto leave = [](ggml_tensor *, void *) {};
    return bool(llama_model_ptr(llama_model_init_from_user(Blueprint{"llama", settings}.header().get(), leave, nullptr, params)));
}

static void a_model() {
    holds(512, "1 to 512", [](int count) { return loads({{".block_count", count}}); });
    holds(1024, "at most 1024", [](int count) { return loads({{".expert_count", count}, {".expert_used_count", 2}}); });
}

static void a_context() {
    holds(256, "at most 256", [](int count) {
        llama_context_params params = small_params();
        params.n_seq_max = count, params.n_batch = params.n_ubatch = 512, params.kv_unified = true;
        const llama_context_ptr context(llama_init_from_model(plain_model(), params));
        return context && process(context, {{count - 1, 0, 2}}) == 0;
    });
}

static const llama_vocab * vocab() {
    static const llama_model_ptr model = [] {
        write_gguf("vocabulary.gguf", vocabulary("llama"), {});
        llama_model_params params = llama_model_default_params();
        params.vocab_only = true;
        return load("vocabulary.gguf", params);
    }();
    return llama_model_get_vocab(model.get());
}

// Tokenizing a text at the limit would take too long here.
static void a_text() {
    const int32_t length = (1 << 30) + 1;
    const std::unique_ptr<char, void (*)(void *)> text(static_cast<char *>(calloc(length, 1)), free);
    CHECK(llama_tokenize(vocab(), text.get(), length, nullptr, 0, false, false) == INT32_MIN && logged("over the limit"));
}

static bool parses(const std::string & grammar) {
    return bool(llama_sampler_ptr(llama_sampler_init_grammar(vocab(), grammar.c_str(), "root")));
}

static void a_grammar() {
    holds(16 << 20, "at most 16777216 bytes", [](int length) {
        std::string grammar = "root ::= \"a\" #";
        grammar.resize(length, '-');
        return parses(grammar);
    });
    // No stack would hold a frame for each of these.
    const int depth = 200000;
    CHECK(parses("root ::= " + std::string(depth, '(') + "\"a\"" + std::string(depth, ')')));
    std::string chain = "root ::= r0\n";
    for (int rule = 0; rule < depth; rule++) chain += "r" + std::to_string(rule) + " ::= r" + std::to_string(rule + 1) + "\n";
    CHECK(parses(chain + "r" + std::to_string(depth) + " ::= \"a\""));
}

static bool compiles(const std::string & trigger) {
    const char * pattern = trigger.c_str();
    return bool(llama_sampler_ptr(llama_sampler_init_grammar_lazy_patterns(vocab(), "root ::= \"a\"", "root", &pattern, 1, nullptr, 0)));
}

static void a_trigger() {
    holds(64 << 10, "at most 65536 bytes", [](int length) { return compiles(std::string(length, 'a')); });
    holds(1 << 18, "262144 instructions", [](int count) { return compiles("a{" + std::to_string(count) + "}"); });
}

int main(int argc, char ** argv) {
    return run_tests({{"model", a_model}, {"context", a_context}, {"text", a_text}, {"grammar", a_grammar}, {"trigger", a_trigger}}, argc, argv);
}
