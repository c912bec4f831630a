// Running out of memory or of disk.
#include <malloc.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <sstream>

#include "support/runs.h"
#include "support/vocabularies.h"

constexpr size_t MIB = 1 << 20;

// Lowers a limit for as long as it lives.
class Limit {
public:
    Limit(int resource, rlim_t value) : resource(resource) {
        CHECK(getrlimit(resource, &before) == 0);
        const rlimit lowered{value, before.rlim_max};
        CHECK(setrlimit(resource, &lowered) == 0);
    }
    ~Limit() { setrlimit(resource, &before); }

private:
    int resource;
    rlimit before;
};

static size_t address_space() {
    size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    return pages * getpagesize();
}

// Gives `call` more and more room, in a new process each time, until it succeeds. Until then it must fail with a
// logged error, and succeed once the cap is lifted.
static void under_rising_caps(const std::function<bool()> & call, size_t step = 3 * MIB / 2) {
    enum { SUCCEEDED, REFUSED, WRONG };
    for (size_t room = step;; room += step) {
        const pid_t child = fork();
        if (child == 0) {
            if (const Limit cap(RLIMIT_AS, address_space() + room); call()) _exit(SUCCEEDED);
            const bool explained = !errors.empty() && errors.back().find("internal error") == std::string::npos;
            _exit(explained && call() ? REFUSED : WRONG);
        }
        int status = 0;
        CHECK(waitpid(child, &status, 0) == child);
        if (!WIFEXITED(status) || WEXITSTATUS(status) == WRONG) {
            throw Failure{"status " + std::to_string(status) + " with " + std::to_string(room >> 10) + " KiB of room"};
        }
        // A cap that refused nothing would have tested nothing.
        if (WEXITSTATUS(status) == SUCCEEDED) return CHECK(room > step);
        CHECK(room < 1024 * MIB);
    }
}

// 8 MiB of weights, nearly all for the vocabulary.
static std::string wide_model() {
    return Blueprint{"llama", {{".vocab_size", 30000}, {".block_count", 1}}, "scale$|bias$|^rope_", GGML_TYPE_Q8_0}.write("wide");
}

static void loading_under_a_cap() {
    const std::string path = wide_model();
    for (const llama_load_mode mode : {LLAMA_LOAD_MODE_NONE, LLAMA_LOAD_MODE_MMAP}) {
        llama_model_params params = llama_model_default_params();
        params.load_mode = mode;
        under_rising_caps([&] { return bool(load(path, params)); });
    }
}

static void a_vocabulary_under_a_cap() {
    std::vector<std::string> tokens, merges;
    for (int number = 0; number < 200000; number++) {
        tokens.push_back(std::to_string(number));
        if (number > 9) merges.push_back(std::to_string(number / 10) + " " + std::to_string(number % 10));
    }
    const Metadata file = Blueprint{"llama", {{"tokenizer.ggml.model", std::string("gpt2")}, {"tokenizer.ggml.pre", std::string("gpt-2")}}}.header();
    set_strings(file, "tokenizer.ggml.tokens", tokens);
    set_strings(file, "tokenizer.ggml.merges", merges);
    write_gguf("vocabulary.gguf", file, {});
    llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    under_rising_caps([&] { return bool(load("vocabulary.gguf", params)); });
}

// With a token for each length of a run of spaces, as GPT-NeoX has.
static llama_model_ptr load_vocabulary(const std::string & family, const std::string & pre = "default") {
    const Metadata file = vocabulary(family, pre);
    const int64_t tokens_key = gguf_find_key(file.get(), "tokenizer.ggml.tokens");
    const auto * old_types = static_cast<const int *>(gguf_get_arr_data(file.get(), gguf_find_key(file.get(), "tokenizer.ggml.token_type")));
    std::vector<int> types(old_types, old_types + gguf_get_arr_n(file.get(), tokens_key));
    std::vector<std::string> tokens;
    for (size_t id = 0; id < types.size(); id++) tokens.push_back(gguf_get_arr_str(file.get(), tokens_key, id));
    for (int length = 2; length <= 24; length++) tokens.emplace_back(length, ' '), types.push_back(LLAMA_TOKEN_TYPE_CONTROL);
    set_strings(file, "tokenizer.ggml.tokens", tokens);
    gguf_set_arr_data(file.get(), "tokenizer.ggml.token_type", GGUF_TYPE_INT32, types.data(), types.size());
    gguf_remove_key(file.get(), "tokenizer.ggml.scores");
    gguf_set_val_bool(file.get(), "tokenizer.ggml.normalizer.nfc", true);
    write_gguf("vocabulary.gguf", file, {});
    llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    llama_model_ptr model = load("vocabulary.gguf", params);
    CHECK(model);
    return model;
}

static std::string repeated(const std::string & part, size_t size) {
    std::string text;
    while (text.size() < size) text += part;
    return text;
}

// Makes malloc unmap large blocks when freed, and uses up the rest of its free memory, so that a cap takes effect.
class Ballast {
public:
    Ballast() {
        mallopt(M_MMAP_THRESHOLD, 64 << 10);
        blocks.reserve(1 << 16);
        for (const size_t before = address_space(); address_space() == before;) blocks.emplace_back(new char[32 << 10]);
    }

private:
    std::vector<std::unique_ptr<char[]>> blocks;
};

static void tokenizing_under_a_cap() {
    const size_t size = MIB / 4;
    for (const char * family : {"gpt2", "gemma4", "whitespace", "hybriddna", "llama", "bert", "t5", "plamo2", "plamo3", "rwkv"}) {
        const llama_model_ptr model = load_vocabulary(family);
        const auto tokenize = [&](const std::string & text, bool special) {
            return llama_tokenize(llama_model_get_vocab(model.get()), text.data(), text.size(), nullptr, 0, false, special) != INT32_MIN;
        };
        CHECK(tokenize("makes the table of recent words", false));
        for (const char * part : {" ", "\n", "ab", "1", "語", "\xFF", "\u0301", "<think>"}) {
            const std::string text = repeated(part, size);
            const Ballast ballast;
            // A byte that is not UTF-8 becomes three, and NFC buffers combining marks.
            const size_t most = part == std::string("\xFF") || part == std::string("\u0301") ? 72 : 40;
            for (const size_t room : {size, 3 * size, 9 * size, most * size}) {
                const Limit cap(RLIMIT_AS, address_space() + room);
                const bool done = tokenize(text, false) && (part[0] != ' ' || tokenize(text, true));
                if (!done && !(room < most * size && logged("out of memory"))) throw Failure{family + (" on " + text.substr(0, 6))};
            }
        }
    }
}

static void a_grammar_under_a_cap() {
    const llama_model_ptr model = load_vocabulary("llama");
    const llama_vocab * vocab = llama_model_get_vocab(model.get());
    const size_t size = MIB / 4;
    std::string chain = "root ::= r0\n";
    int n_rules = 0;
    for (; chain.size() < size; n_rules++) chain += "r" + std::to_string(n_rules) + " ::= \"a\"? r" + std::to_string(n_rules + 1) + "\n";
    const std::string grammars[] = {
        "root ::= \"" + std::string(size, 'a') + "\"",
        "root ::= " + repeated("[a-b]{1,2} \"b\" | ", size) + "\"a\"",
        "root ::= " + std::string(size / 2, '(') + "\"a\"" + repeated(")*", size),
        chain + "r" + std::to_string(n_rules) + " ::= \"a\"",
    };
    const llama_token a = 5;
    std::vector<llama_token_data> candidates(600);
    for (const std::string & source : grammars) {
        const Ballast ballast;
        under_rising_caps([&] {
            const size_t n_errors = errors.size();
            const llama_sampler_ptr grammar(llama_sampler_init_grammar(vocab, source.c_str(), "root"));
            for (int step = 0; grammar && step < 2; step++) {
                for (llama_token id = 0; id < 600; id++) candidates[id] = {id, 0, 0};
                llama_token_data_array list{candidates.data(), candidates.size(), -1, false};
                llama_sampler_apply(grammar.get(), &list);
                // It fails closed.
                if ((candidates[a].logit == 0) != (errors.size() == n_errors)) abort();
                llama_sampler_accept(grammar.get(), a);
            }
            return errors.size() == n_errors;
        });
    }
}

static void a_context_under_a_cap() {
    const llama_model_ptr model = load(wide_model());
    llama_context_params params = small_params();
    params.n_ctx = 1 << 18;
    under_rising_caps([&] { return bool(llama_context_ptr(llama_init_from_model(model.get(), params))); }, 5 * MIB);
}

static void decoding_under_a_cap() {
    const llama_model_ptr model = load(wide_model());
    const auto last_logits = [](const llama_context_ptr & context) { return floats(llama_get_logits_ith(context.get(), -1), 100); };
    const auto context = start(model.get()), twin = start(model.get());
    CHECK(process(twin, {{0, 0, 200}}) == 0);
    under_rising_caps([&] {
        const int status = process(context, {{0, 0, 200}});
        if (status == 0 ? last_logits(context) != last_logits(twin) : status != -2 || last_position(context, 0) != -1) abort();
        return status == 0;
    }, 4 * MIB);
}

// The batch's embeddings are copied twice before any graph is built.
static void embeddings_under_a_cap() {
    constexpr int N_TOKENS = 4096, LARGE_N_EMBD = 4096;
    const Settings settings{{".embedding_length", LARGE_N_EMBD}, {".block_count", 1}, {".attention.key_length", 32}, {".attention.value_length", 32}};
    const llama_model_ptr model = load(Blueprint{"llama", settings}.write("long vectors"));
    const auto context = start(model.get(), [](auto & params) { params.n_ctx = params.n_batch = N_TOKENS, params.n_seq_max = 1; });
    llama_set_abort_callback(context.get(), [](void *) { return true; }, nullptr);
    Floats vectors(N_TOKENS * LARGE_N_EMBD);
    under_rising_caps([&] {
        const int status = llama_decode(context.get(), {N_TOKENS, nullptr, vectors.data(), nullptr, nullptr, nullptr, nullptr});
        if (status != 2 && status != -2) abort();
        return status == 2;
    }, 24 * MIB);
}

// What does not fit is the logits, which must be found out before the recurrent states are overwritten.
static void recurrent_states_under_a_cap() {
    const Settings settings{{".vocab_size", 30000}, {".block_count", 1}, {".ssm.conv_kernel", 4}, {".ssm.inner_size", 2 * N_EMBD},
                            {".ssm.state_size", 8}, {".ssm.time_step_rank", 8}};
    const llama_model_ptr model = load(Blueprint{"mamba", settings, "scale$"}.write("wide mamba"));
    const auto context = start(model.get()), twin = start(model.get());
    for (const auto * each : {&context, &twin}) decode(*each, {{0, 0, 2}});
    const Floats expected = decode(twin, {{0, 2, 200}});
    if (const Limit cap(RLIMIT_AS, address_space() + 8 * MIB); true) CHECK(process(context, {{0, 2, 200}}) == -2);
    CHECK(last_position(context, 0) == 1 && decode(context, {{0, 2, 200}}) == expected);
}

static std::map<std::string, std::string> folder_contents() {
    std::map<std::string, std::string> contents;
    for (const auto & entry : std::filesystem::directory_iterator("disk")) {
        std::stringstream bytes;
        bytes << std::ifstream(entry.path(), std::ios::binary).rdbuf();
        contents[entry.path()] = bytes.str();
    }
    return contents;
}

// A limit on the size of files makes a write fail part-way, as a full disk does.
static void a_full_disk_loses_no_file() {
    signal(SIGXFSZ, SIG_IGN);
    std::filesystem::create_directory("disk");
    const auto context = start(plain_model());
    decode(context, {{0, 0, 20}});
    const Metadata header = Blueprint().header();
    llama_model_quantize_params quantizing = llama_model_quantize_default_params();
    const char * path = "disk/file";
    const std::function<bool()> writers[] = {
        [&] { return llama_state_save_file(context.get(), path, nullptr, 0); },
        [&] { return llama_state_seq_save_file(context.get(), path, 0, nullptr, 0) > 0; },
        [&] { return llama_model_save_to_file(plain_model(), path), errors.empty(); },
        [&] { return llama_model_quantize("plain.gguf", path, &quantizing) == 0; },
        [&] { return gguf_write_to_file(header.get(), path, false); },
    };
    for (const auto & write : writers) {
        CHECK(write());
        const size_t size = std::filesystem::file_size(path);
        std::ofstream(path) << "what was there";
        const auto before = folder_contents();
        for (const size_t room : {size_t(0), size / 2, size - 1}) {
            if (const Limit full(RLIMIT_FSIZE, room); write()) throw Failure{"a write of " + std::to_string(size) + " bytes did not fail"};
            CHECK(logged("File too large") && folder_contents() == before);
        }
    }
}

int main(int argc, char ** argv) {
    // The arena of a thread that has ended keeps its address space, from which malloc would serve a capped process.
    mallopt(M_ARENA_MAX, 1);
    Tests tests{{"a full disk loses no file", a_full_disk_loses_no_file}};
    // Valgrind itself needs the address space that a cap takes away.
    if (!under_valgrind()) {
        tests.insert(tests.end(), {
            {"loading under a cap", loading_under_a_cap},
            {"a vocabulary under a cap", a_vocabulary_under_a_cap},
            {"tokenizing under a cap", tokenizing_under_a_cap},
            {"a grammar under a cap", a_grammar_under_a_cap},
            {"a context under a cap", a_context_under_a_cap},
            {"decoding under a cap", decoding_under_a_cap},
            {"embeddings under a cap", embeddings_under_a_cap},
            {"recurrent states under a cap", recurrent_states_under_a_cap},
        });
    }
    return run_tests(tests, argc, argv);
}
