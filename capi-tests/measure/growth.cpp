// Prints the processor time and the memory that each job takes at a usual size, and at ten times that.
#include <malloc.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>

#include "../support/runs.h"
#include "../support/vocabularies.h"

// Prepares a job of some size, and returns the part to measure.
using Job = std::function<std::function<void()>(int size)>;

static double status_mib(const std::string & field) {
    std::ifstream status("/proc/self/status");
    double kib = 0;
    for (std::string word; status >> word && word != field;) {}
    status >> kib;
    return kib / 1024;
}

// In a process of its own, so that no earlier job has left it memory.
static void measure(const Job & job, int size) {
    fflush(stdout);
    if (const pid_t child = fork()) {
        int status = 0;
        return CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    const auto run = job(size);
    malloc_trim(0);
    // Sets the peak of resident memory back to its present size.
    std::ofstream("/proc/self/clear_refs") << 5;
    const double resident = status_mib("VmRSS:");
    const clock_t start = clock();
    run();
    printf(" %d | %.1f ms | %.1f MiB |", size, 1e3 * (clock() - start) / CLOCKS_PER_SEC, status_mib("VmHWM:") - resident);
    fflush(stdout);
    _exit(0);
}

static const llama_vocab * vocab(const std::string & family) {
    write_gguf("vocabulary.gguf", vocabulary(family, "llama3"), {});
    llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    return llama_model_get_vocab(load("vocabulary.gguf", params).release());
}

static Job tokenizing(const std::string & family, const std::string & unit) {
    return [=](int size) {
        std::string text;
        while (int(text.size()) < size) text += unit;
        return [text, vocab_ptr = vocab(family)] { CHECK(llama_tokenize(vocab_ptr, text.data(), text.size(), nullptr, 0, true, true) < -1); };
    };
}

// Reads a grammar, and takes one token after another from those that it allows.
static void follow(const llama_vocab * vocab_ptr, const std::string & grammar, const std::string & text) {
    const llama_sampler_ptr sampler(llama_sampler_init_grammar(vocab_ptr, grammar.c_str(), "root"));
    CHECK(sampler);
    const llama_token first_byte = llama_vocab_n_tokens(vocab_ptr) - 256;
    for (const char byte : text) {
        std::vector<llama_token_data> candidates;
        for (llama_token token = 0; token < llama_vocab_n_tokens(vocab_ptr); token++) candidates.push_back({token, 0, 0});
        llama_token_data_array array{candidates.data(), candidates.size(), -1, false};
        llama_sampler_apply(sampler.get(), &array);
        CHECK(candidates[first_byte + byte].logit == 0);
        llama_sampler_accept(sampler.get(), first_byte + byte);
    }
}

static std::function<void()> many_rules(int size) {
    std::string grammar = "root ::= (r0", rules;
    for (int rule = 1; rule < size; rule++) grammar += " | r" + std::to_string(rule);
    for (int rule = 0; rule < size; rule++) rules += "r" + std::to_string(rule) + " ::= \"key" + std::to_string(rule) + ":\" [0-9]+ \",\"\n";
    return [vocab_ptr = vocab("llama"), grammar = grammar + ")*\n" + rules] { follow(vocab_ptr, grammar, "key12:345,key7:1,key99:0,"); };
}

static std::function<void()> deep_grammar(int size) {
    const std::string grammar = "root ::= " + std::string(size, '(') + "\"a\"" + std::string(size, ')');
    return [vocab_ptr = vocab("llama"), grammar] { follow(vocab_ptr, grammar, "a"); };
}

static std::function<void()> deep_text(int size) {
    return [vocab_ptr = vocab("llama"), size] { follow(vocab_ptr, "root ::= \"[\" root? \"]\"", std::string(size, '[') + std::string(size, ']')); };
}

// A lazy grammar that is never triggered.
static std::function<void()> before_a_trigger(int size) {
    return [vocab_ptr = vocab("llama"), size] {
        const char * pattern = "(<tool_call>|<function=)";
        const llama_sampler_ptr sampler(llama_sampler_init_grammar_lazy_patterns(vocab_ptr, "root ::= .*", "root", &pattern, 1, nullptr, 0));
        for (int count = 0; count < size; count++) llama_sampler_accept(sampler.get(), 5 + count % 5);
    };
}

static std::function<void()> many_keys(int size) {
    const Metadata file(gguf_init_empty(), gguf_free);
    for (int key = 0; key < size; key++) gguf_set_val_u32(file.get(), std::to_string(key).c_str(), key);
    CHECK(gguf_write_to_file(file.get(), "keys.gguf", true));
    return [] { CHECK(gguf_init_from_file("keys.gguf", {true, nullptr})); };
}

static llama_context_ptr open(llama_model * model, int n_sequences, int n_tokens, bool unified = false) {
    return start(model, [&](auto & params) {
        params.n_seq_max = n_sequences, params.n_ctx = n_sequences * n_tokens, params.kv_unified = unified, params.swa_full = false;
        params.n_threads = params.n_threads_batch = 1;
    });
}

static Job prefill(llama_model * model) {
    return [=](int size) {
        return [=] {
            const auto context = open(model, 1, size);
            for (int at = 0; at < size; at += 256) CHECK(process(context, {{0, at, std::min(at + 256, size)}}) == 0);
        };
    };
}

static Job serving(bool unified) {
    return [=](int size) {
        return [=] {
            const auto context = open(plain_model(), size, 256, unified);
            for (int sequence = 0; sequence < size; sequence++) CHECK(process(context, {{sequence, 0, 128}}) == 0);
            for (int at = 128; at < 192; at++) {
                std::vector<Run> runs;
                for (int sequence = 0; sequence < size; sequence++) runs.push_back({sequence, at, at + 1});
                CHECK(process(context, runs) == 0);
            }
        };
    };
}

static void print_table() {
    Blueprint windowed{"gemma3", {{".attention.sliding_window", 256}, {".attention.sliding_window_pattern", 4}}};
    const llama_model_ptr swa_model = load(windowed.write("only-windows"));
    const std::tuple<const char *, int, Job> jobs[] = {
        // The job and its unit, as the rows of docs/limits.md have them.
        {"reading a GGUF header | keys", 10000, many_keys},
        {"tokenizing, BPE | bytes", 1000000, tokenizing("gpt2", "ab a 12 ba ")},
        {"tokenizing one word, BPE | bytes", 1000000, tokenizing("gpt2", "ab")},
        {"tokenizing one word, SPM | bytes", 1000000, tokenizing("llama", "ab")},
        {"tokenizing one word, UGM | bytes", 1000000, tokenizing("t5", "ab")},
        {"a grammar | rules", 1000, many_rules},
        {"a grammar | nested groups", 10000, deep_grammar},
        {"text under a grammar | nested brackets", 1000, deep_text},
        {"text before a trigger pattern | tokens", 4096, before_a_trigger},
        {"prefill with SWA | tokens", 4096, prefill(swa_model.get())},
        {"prefill with full attention | tokens", 4096, prefill(plain_model())},
        {"a KV-cache stream for each sequence | sequences", 25, serving(false)},
        {"a unified KV cache | sequences", 25, serving(true)},
    };
    printf("| job | unit | size | time | memory | size | time | memory |\n| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: |\n");
    for (const auto & [name, size, job] : jobs) {
        printf("| %s |", name);
        measure(job, size), measure(job, 10 * size);
        printf("\n");
    }
}

int main(int argc, char ** argv) {
    return run_tests({{"growth", print_table}}, argc, argv);
}
