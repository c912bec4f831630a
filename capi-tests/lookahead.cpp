// Lookahead cannot be seen: the same random calls give the same bytes with it and without it.
#include <array>
#include <random>

#include "support/architectures.h"
#include "support/runs.h"

// From llama.cpp's llama-ext.h, which it does not install.
std::vector<ggml_tensor *> llama_memory_get_tensors(llama_memory_t memory);

using Bytes = std::vector<uint8_t>;
using Tokens = std::vector<llama_token>;
using Change = std::function<void(llama_context_params &)>;

constexpr int N_SEQUENCES = 3;

// With "always", which guesses are computed does not depend on timing.
static llama_context_ptr start_in_mode(const char * mode, llama_model * model, const Change & change = {}) {
    setenv("GUANACO_LOOKAHEAD", mode, true);
    return start(model, [&](auto & params) {
        params.n_threads = params.n_threads_batch = 1;
        if (change) change(params);
    });
}

struct GuessCounts {
    int n_accepted = 0;
    int n_computed = 0;
};

// Only the log tells.
static GuessCounts guess_counts(const llama_context_ptr & context) {
    ggml_log_callback earlier;
    void * earlier_data;
    llama_log_get(&earlier, &earlier_data);
    GuessCounts counts;
    llama_log_set([](ggml_log_level, const char * text, void * data) {
        auto * counts = static_cast<GuessCounts *>(data);
        sscanf(text, "llama_perf_context_print: lookahead = %d of %d", &counts->n_accepted, &counts->n_computed);
    }, &counts);
    llama_perf_context_print(context.get());
    llama_log_set(earlier, earlier_data);
    return counts;
}

// The last token is an output if `output` is set.
static int decode_tokens(const llama_context_ptr & context, llama_seq_id sequence, llama_pos from, const Tokens & tokens, bool output = true) {
    llama_batch batch = llama_batch_init(tokens.size(), 0, 1);
    for (int & at = batch.n_tokens; at < int(tokens.size()); at++) {
        batch.token[at] = tokens[at];
        batch.pos[at] = from + at;
        batch.n_seq_id[at] = 1;
        batch.seq_id[at][0] = sequence;
        batch.logits[at] = output && at + 1 == int(tokens.size());
    }
    const int status = llama_decode(context.get(), batch);
    llama_batch_free(batch);
    return status;
}

// A text of odd tokens that repeats, so that most guesses are right.
static llama_token refrain(llama_pos position) {
    return 1 + 2 * (position % 13);
}

struct Subject {
    llama_model * model;
    Change change = {};
    llama_adapter_lora * lora = nullptr;
    // How many tokens each sequence may get before the walk.
    int n_prompt = 20;
};

// Makes random calls on a context, and notes all that they return.
class Caller {
public:
    Caller(const Subject & subject, const char * mode, unsigned seed)
        : context(start_in_mode(mode, subject.model, subject.change)), subject(subject), random(seed) {
        if (llama_model_has_encoder(subject.model)) encode();
        prefill(subject.n_prompt);
    }

    // Most steps leave guesses behind, and the next meets them.
    Bytes step() {
        seen.clear();
        if (below(3) == 0) interfere();
        for (int count = 1 + below(6); count > 0; count--) generate();
        for (int each = 0; each < N_SEQUENCES; each++) {
            note(llama_memory_seq_pos_min(memory, each));
            note(llama_memory_seq_pos_max(memory, each));
        }
        const llama_perf_context_data perf = llama_perf_context(context.get());
        note(perf.n_eval);
        note(perf.n_p_eval);
        if (below(4) == 0) note(save_whole());
        if (below(4) == 0) note(save(below(N_SEQUENCES)));
        note(errors.size());
        errors.clear();
        return seen;
    }

    const llama_context_ptr context;

private:
    int below(int bound) { return random() % bound; }
    llama_pos end() const { return llama_memory_seq_pos_max(memory, sequence) + 1; }

    void note(const void * first, size_t size) {
        seen.push_back(first != nullptr);
        if (first) seen.insert(seen.end(), static_cast<const uint8_t *>(first), static_cast<const uint8_t *>(first) + size);
    }
    void note(int64_t number) { note(&number, sizeof number); }
    void note(const Bytes & bytes) { note(bytes.data(), bytes.size()); }

    void note_outputs(int status) {
        note(status);
        const float * logits = llama_get_logits_ith(context.get(), -1);
        note(logits, sizeof(float) * llama_vocab_n_tokens(llama_model_get_vocab(subject.model)));
        note(llama_get_embeddings_ith(context.get(), -1), sizeof(float) * llama_model_n_embd_out(subject.model));
        note(llama_get_logits_ith(context.get(), 1) != nullptr);
        // A program may keep the pointer.
        note(logits == last_logits);
        last_logits = logits;
    }

    void generate() {
        llama_token token = below(10) ? refrain(end()) : below(N_VOCAB);
        int status;
        if (const int way = below(3); way == 0 && sequence == 0) {
            status = llama_decode(context.get(), llama_batch_get_one(&token, 1));
        } else if (way == 1) {
            const llama_batch_ext_ptr batch(llama_batch_ext_init(context.get()));
            const llama_pos position = end();
            llama_batch_ext_add_token(batch.get(), sequence, token);
            CHECK(llama_batch_ext_set_pos(batch.get(), 0, &position) && llama_batch_ext_set_output_logits(batch.get(), 0, true));
            status = llama_process(context.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get());
        } else {
            status = decode_tokens(context, sequence, end(), {token}, below(20));
        }
        note_outputs(status);
        if (status == 1) note(llama_memory_seq_rm(memory, below(N_SEQUENCES), below(60), -1));
    }

    void prefill(int count) {
        Tokens tokens;
        for (llama_pos at = end(); int(tokens.size()) < count; at++) tokens.push_back(refrain(at));
        note_outputs(decode_tokens(context, sequence, end(), tokens));
    }

    void encode() {
        const int text = below(9);
        note(process(context, {{0, 0, 5, text}, {1, 0, 5, text}, {2, 0, 5, text}}, LLAMA_PROCESS_TYPE_ENCODE));
    }

    // Replaces one of the last tokens and decodes the rest again, so that the sequence ends where it did.
    void rewrite_end() {
        const llama_pos until = end();
        if (until < 4 || !llama_memory_seq_rm(memory, sequence, until - 3, -1)) return;
        note_outputs(decode_tokens(context, sequence, until - 3, {below(N_VOCAB), refrain(until - 2), refrain(until - 1)}));
    }

    void shift() {
        const llama_pos from = below(end() + 1);
        const int count = 13 * (1 + below(2));
        note(llama_memory_seq_rm(memory, sequence, from, from + count));
        if (below(2)) llama_memory_seq_add(memory, sequence, from + count, -1, -count);
    }

    void abort_a_token() {
        const ggml_abort_callback stop = [](void *) { return true; };
        const ggml_abort_callback raise = [](void *) -> bool { throw std::runtime_error("stop"); };
        const ggml_abort_callback stop_later = [](void * n_left) { return --*static_cast<int *>(n_left) < 0; };
        int n_left = below(6);
        llama_set_abort_callback(context.get(), std::array{stop, raise, stop_later}[below(3)], &n_left);
        generate();
        const ggml_abort_callback go_on = [](void *) { return false; };
        llama_set_abort_callback(context.get(), below(2) ? go_on : nullptr, nullptr);
    }

    void set_control_vector() {
        const int n_embd = llama_model_n_embd(subject.model);
        const Floats vector(n_embd, 0.1f * below(3));
        note(llama_set_adapter_cvec(context.get(), vector.data(), vector.size(), n_embd, 1, 1));
    }

    void set_lora() {
        llama_adapter_lora * lora = subject.lora;
        float scale = below(3);
        if (lora) note(llama_set_adapters_lora(context.get(), &lora, 1, &scale));
    }

    void make_mistakes() {
        note(decode_tokens(context, sequence, end() + 2, {refrain(end())}));
        note(decode_tokens(context, sequence, end(), {-5}));
        note(llama_state_seq_set_data(context.get(), saved_sequence.data(), saved_sequence.size() / 2, sequence));
    }

    Bytes save(llama_seq_id id) {
        Bytes state(llama_state_seq_get_size(context.get(), id));
        note(llama_state_seq_get_data(context.get(), state.data(), state.size(), id));
        return state;
    }

    Bytes save_whole() {
        Bytes state(llama_state_get_size(context.get()));
        note(llama_state_get_data(context.get(), state.data(), state.size()));
        return state;
    }

    void interfere() {
        const llama_seq_id other = (sequence + 1 + below(N_SEQUENCES - 1)) % N_SEQUENCES;
        switch (below(24)) {
            case 0: sequence = other; break;
            case 1: case 2: prefill(2 + below(100)); break;
            case 3: note(llama_memory_seq_rm(memory, sequence, std::max(0, end() - below(8)), -1)); break;
            case 4: note(llama_memory_seq_rm(memory, sequence, std::max(0, end() - 9), end() - 6)); break;
            case 5: note(llama_memory_seq_rm(memory, other, below(30), -1)); break;
            case 6: note(llama_memory_seq_rm(memory, -1, end(), -1)); break;
            case 7:
                note(llama_memory_seq_rm(memory, other, -1, -1));
                llama_memory_seq_cp(memory, sequence, other, -1, -1);
                break;
            case 8: shift(); break;
            case 9: llama_memory_seq_div(memory, sequence, 0, end() - 1 - below(20), 2); break;
            case 10: saved_sequence = save(sequence); break;
            case 11: note(llama_state_seq_set_data(context.get(), saved_sequence.data(), saved_sequence.size(), below(N_SEQUENCES))); break;
            case 12: saved_whole = save_whole(); break;
            case 13: if (below(2)) note(llama_state_set_data(context.get(), saved_whole.data(), saved_whole.size())); break;
            case 14: if (below(4) == 0) llama_memory_clear(memory, below(2)); break;
            case 15: if (below(2)) llama_memory_seq_keep(memory, sequence); break;
            case 16: abort_a_token(); break;
            case 17: set_control_vector(); break;
            case 18: set_lora(); break;
            case 19: llama_set_embeddings(context.get(), below(2)); break;
            case 20: make_mistakes(); break;
            case 21: rewrite_end(); break;
            case 22:
                llama_set_causal_attn(context.get(), false);
                generate();
                llama_set_causal_attn(context.get(), true);
                break;
            default: if (llama_model_has_encoder(subject.model)) encode();
        }
    }

    const Subject subject;
    std::minstd_rand random;
    const llama_memory_t memory = llama_get_memory(context.get());
    llama_seq_id sequence = 0;
    const float * last_logits = nullptr;
    Bytes saved_sequence;
    Bytes saved_whole;
    Bytes seen;
};

// Returns the counts of the context that has lookahead.
static GuessCounts walk(const Subject & subject, unsigned seed, int n_steps, const char * mode = "always") {
    Caller plain(subject, "0", seed);
    Caller guessing(subject, mode, seed);
    errors.clear();
    for (int step = 0; step < n_steps; step++) {
        if (plain.step() != guessing.step()) throw Failure{"they differ at step " + std::to_string(step) + " of seed " + std::to_string(seed)};
    }
    CHECK(guess_counts(plain.context).n_computed == 0);
    return guess_counts(guessing.context);
}

// The caches are small, so that the one for SWA evicts and the other runs out of room.
static Change layout(bool unified, bool flash, ggml_type type = GGML_TYPE_F16) {
    return [=](llama_context_params & params) {
        params.kv_unified = unified;
        params.n_ctx = unified ? 512 : N_SEQUENCES * 512;
        params.n_ubatch = 32;
        params.swa_full = false;
        params.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_AUTO : LLAMA_FLASH_ATTN_TYPE_DISABLED;
        params.type_k = type;
        params.pooling_type = LLAMA_POOLING_TYPE_NONE;
    };
}

static llama_adapter_lora * lora_of(llama_model * model, const std::string & architecture) {
    const Settings settings{{"general.type", std::string("adapter")}, {"adapter.type", std::string("lora")}};
    const Weights weights{{"blk.0.attn_q.weight.lora_a", seeded("a", {N_EMBD, 4})}, {"blk.0.attn_q.weight.lora_b", seeded("b", {4, N_EMBD})}};
    write_gguf("lora.gguf", metadata(architecture, settings), weights);
    llama_adapter_lora * lora = llama_adapter_lora_init(model, "lora.gguf");
    CHECK(lora);
    return lora;
}

static void long_walks(llama_model * model, const std::string & architecture, bool flash) {
    llama_adapter_lora * lora = lora_of(model, architecture);
    const unsigned n_seeds = getenv("SEEDS") ? atoi(getenv("SEEDS")) : 4;
    int n_accepted = 0;
    for (unsigned seed = 1; seed <= n_seeds; seed++) {
        const Change change = layout(seed % 2 == 0, flash, seed % 4 == 3 ? GGML_TYPE_Q8_0 : GGML_TYPE_F16);
        const GuessCounts counts = walk({model, change, lora, 200}, seed, 250);
        CHECK(counts.n_accepted < counts.n_computed);
        n_accepted += counts.n_accepted;
    }
    CHECK(n_accepted > 40 * int(n_seeds));
}

// It starts just before n_kv grows, and before the SWA cache is full.
static void short_walk(const std::string & name, const Blueprint & blueprint) {
    const auto model = load(blueprint.write(name));
    if (!llama_model_has_decoder(model.get()) || !llama_get_memory(start(model.get()).get())) return;
    const unsigned seed = std::hash<std::string>()(name) % 1000;
    const GuessCounts counts = walk({model.get(), layout(seed % 2, true), nullptr, 245}, seed, 8);
    const bool is_recurrent = llama_model_is_recurrent(model.get()) || llama_model_is_hybrid(model.get());
    CHECK(is_recurrent == (counts.n_computed == 0));
}

// Decodes 100 tokens of the refrain one by one, and calls `between` before each.
static GuessCounts counts_in_loop(const llama_context_ptr & context, const std::function<void(llama_pos)> & between = {}) {
    const llama_pos from = last_position(context, 0) + 1;
    for (llama_pos at = from; at < from + 100; at++) {
        if (between) between(at);
        CHECK(decode_tokens(context, 0, at, {refrain(at)}) == 0);
    }
    return guess_counts(context);
}

// llama-server and llama-cpp-python make such calls before every token.
static void calls_that_change_nothing() {
    const auto context = start_in_mode("always", plain_model());
    llama_adapter_lora * lora = lora_of(plain_model(), "llama");
    const GuessCounts counts = counts_in_loop(context, [&](llama_pos at) {
        float scale = 1;
        CHECK(llama_memory_seq_rm(llama_get_memory(context.get()), -1, at, -1));
        CHECK(llama_set_adapters_lora(context.get(), &lora, 1, &scale) == 0);
        llama_set_embeddings(context.get(), false);
        llama_set_sampler(context.get(), 0, nullptr);
        llama_synchronize(context.get());
    });
    CHECK(counts.n_accepted > 75 && counts.n_accepted == counts_in_loop(start_in_mode("always", plain_model())).n_accepted);
}

static void full_window_cache() {
    const auto context = start_in_mode("always", window_model(), layout(true, true));
    Tokens prompt;
    for (llama_pos at = 0; at < 256; at++) prompt.push_back(refrain(at));
    CHECK(decode_tokens(context, 0, 0, prompt) == 0);
    CHECK(counts_in_loop(context).n_accepted > 90 && llama_memory_seq_pos_min(llama_get_memory(context.get()), 0) == 100);
}

static void off_where_it_would_show() {
    const auto n_computed = [](const Change & change) { return counts_in_loop(start_in_mode("always", plain_model(), change)).n_computed; };
    CHECK(n_computed([](auto & params) { params.cb_eval = [](ggml_tensor *, bool, void *) { return false; }; }) == 0);
    CHECK(n_computed([](auto & params) { params.embeddings = true, params.pooling_type = LLAMA_POOLING_TYPE_MEAN; }) == 0);
    CHECK(n_computed([](auto & params) { params.n_ubatch = 1; }) == 0);

    const llama_sampler_ptr chain(llama_sampler_chain_init(llama_sampler_chain_default_params()));
    llama_sampler_chain_add(chain.get(), llama_sampler_init_greedy());
    const auto sampling = start_in_mode("always", plain_model());
    CHECK(llama_set_sampler(sampling.get(), 0, chain.get()) && counts_in_loop(sampling).n_computed == 0);

    const auto exposed = start_in_mode("always", plain_model());
    CHECK(!llama_memory_get_tensors(llama_get_memory(exposed.get())).empty() && counts_in_loop(exposed).n_computed == 0);
}

// One token of the refrain has NaN for its embedding.
static void nan_in_a_guess() {
    Blueprint blueprint;
    blueprint.edit = [](Weights & weights) { std::fill_n(&weights.at("token_embd.weight").values[refrain(7) * N_EMBD], N_EMBD, NAN); };
    const auto model = load(blueprint.write("poisoned"));
    for (unsigned seed = 1; seed <= 4; seed++) walk({model.get(), layout(seed % 2, seed < 3), nullptr, 5}, seed, 60);
}

int main(int argc, char ** argv) {
    Tests tests{
        {"calls that change nothing", calls_that_change_nothing},
        {"a full SWA cache", full_window_cache},
        {"off where it would show", off_where_it_would_show},
        {"NaN in a guess", nan_in_a_guess},
        {"adaptive", [] { walk({window_model(), layout(true, true)}, 1, 200, "1"); }},
    };
    for (const bool flash : {true, false}) {
        const std::string how = flash ? " with flash attention" : " without flash attention";
        tests.emplace_back("long walks" + how, [=] { long_walks(plain_model(), "llama", flash); });
        tests.emplace_back("long walks under SWA" + how, [=] { long_walks(window_model(), "gemma3", flash); });
    }
    for (const auto & entry : blueprints()) {
        if (entry.second.settings.count(".attention.causal") || under_valgrind()) continue;
        tests.emplace_back("'" + entry.first + "'", [entry] { short_walk(entry.first, entry.second); });
    }
    return run_tests(tests, argc, argv);
}
