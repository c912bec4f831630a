// Random series of calls on one context, checked against a simple model of its KV cache: the tokens of each sequence.
//
// Whatever has been done to a sequence, its next logits must be those of a new context that is given the list.
#include <optional>
#include <random>

#include "support/architectures.h"
#include "support/runs.h"

constexpr int N_SEQUENCES = 3, N_CELLS = 256;

using Bytes = std::vector<uint8_t>;
using Tokens = std::vector<llama_token>;

struct Sequence {
    llama_pos first = 0;
    Tokens tokens;
    // Whether another sequence may be using the same cells.
    bool shared = false;

    llama_pos end() const { return first + tokens.size(); }
};

using Sequences = std::array<Sequence, N_SEQUENCES>;

struct Subject {
    llama_model * model;
    bool unified;
    // With one layer, a key depends on its token and position alone. So tokens may be removed and K-shifted.
    bool editable;
};

static int decode_tokens(llama_context * context, llama_seq_id sequence, llama_pos from, const Tokens & tokens) {
    const llama_batch_ext_ptr batch(llama_batch_ext_init(context));
    int index = 0;
    for (const llama_token token : tokens) {
        index = llama_batch_ext_add_token(batch.get(), sequence, token);
        CHECK(llama_batch_ext_set_pos(batch.get(), index, &from));
        from++;
    }
    CHECK(llama_batch_ext_set_output_logits(batch.get(), index, true));
    return llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get());
}

static llama_sampler_ptr new_sampler() {
    llama_sampler_ptr chain(llama_sampler_chain_init(llama_sampler_chain_default_params()));
    for (llama_sampler * link : {llama_sampler_init_penalties(N_VOCAB, 8, 1.5, 0.1, 0.1), llama_sampler_init_top_k(20), llama_sampler_init_dist(7)}) {
        llama_sampler_chain_add(chain.get(), link);
    }
    return chain;
}

class Walk {
public:
    Walk(const Subject & subject, unsigned seed) : subject(subject), random(seed) {}

    void step() {
        const int id = below(N_SEQUENCES), other = (id + 1 + below(N_SEQUENCES - 1)) % N_SEQUENCES;
        switch (below(16)) {
            case 0: cut_end(id); break;
            case 1: copy(id, other); break;
            case 2: if (subject.editable) cut_and_shift(id); break;
            case 3: saved_sequence = {save(id), sequences[id]}; break;
            case 4: restore_sequence(id); break;
            case 5: saved_whole = {save_whole(), sequences}; break;
            case 6: restore_whole(); break;
            case 7: forget(id); break;
            case 8: make_a_mistake(id); break;
            default: extend(id);
        }
        for (int each = 0; each < N_SEQUENCES; each++) {
            const Sequence & sequence = sequences[each];
            CHECK(llama_memory_seq_pos_max(memory, each) == (sequence.tokens.empty() ? -1 : sequence.end() - 1));
            if (subject.editable) CHECK(llama_memory_seq_pos_min(memory, each) == (sequence.tokens.empty() ? -1 : sequence.first));
        }
    }

    int n_compared = 0;

private:
    int below(int bound) { return random() % bound; }

    llama_context_ptr open(bool unified) const {
        return start(subject.model, [&](auto & params) {
            params.kv_unified = unified, params.n_ctx = unified ? N_CELLS : N_SEQUENCES * N_CELLS, params.n_ubatch = 32;
            params.n_threads = params.n_threads_batch = 1;
        });
    }

    // Whether this many more tokens are sure to fit, even if no cell is shared.
    bool has_room(int id, size_t count) const {
        for (int each = 0; each < N_SEQUENCES; each++) count += subject.unified || each == id ? sequences[each].tokens.size() : 0;
        return count <= N_CELLS;
    }

    void extend(int id) {
        Sequence & sequence = sequences[id];
        Tokens tokens(below(3) ? 1 + below(3) : 1 + below(120));
        for (llama_token & token : tokens) token = below(N_VOCAB);
        // A state has room for any number of tokens, but the context that checks it takes them in one batch.
        if (llama_model_is_recurrent(subject.model) && sequence.tokens.size() + tokens.size() > N_CELLS) return;
        const int status = decode_tokens(context.get(), id, sequence.end(), tokens);
        if (status != 0) {
            CHECK(status == 1 && !has_room(id, tokens.size()));
            return;
        }
        sequence.tokens.insert(sequence.tokens.end(), tokens.begin(), tokens.end());

        llama_memory_clear(llama_get_memory(fresh.get()), false);
        CHECK(decode_tokens(fresh.get(), 0, sequence.first, sequence.tokens) == 0);
        const Floats found = floats(llama_get_logits_ith(context.get(), -1), N_VOCAB), expected = floats(llama_get_logits_ith(fresh.get(), -1), N_VOCAB);
        CHECK(subject.editable ? near(found, expected, 0.01) : found == expected);
        n_compared++;
        sample(found);
    }

    // A sampler that is cloned at random, and reads the context, keeps step with one that is handed the logits.
    void sample(const Floats & logits) {
        if (below(4) == 0) sampler.reset(llama_sampler_clone(sampler.get()));
        if (below(16) == 0) llama_sampler_reset(sampler.get()), twin = new_sampler();
        std::vector<llama_token_data> candidates;
        for (llama_token token = 0; token < N_VOCAB; token++) candidates.push_back({token, logits[token], 0});
        llama_token_data_array array{candidates.data(), candidates.size(), -1, false};
        llama_sampler_apply(twin.get(), &array);
        llama_sampler_accept(twin.get(), array.data[array.selected].id);
        CHECK(llama_sampler_sample(sampler.get(), context.get(), -1) == array.data[array.selected].id);
    }

    void cut_end(int id) {
        Sequence & sequence = sequences[id];
        const size_t kept = below(sequence.tokens.size() + 1);
        if (!llama_memory_seq_rm(memory, id, sequence.first + kept, -1)) {
            // A recurrent state cannot be rolled back.
            return CHECK(kept > 0 && (llama_model_is_recurrent(subject.model) || llama_model_is_hybrid(subject.model)));
        }
        sequence.tokens.resize(kept);
        // A saved state has only the last SWA window. A caller who rolls back beyond that has to start again.
        const llama_pos window = llama_model_n_swa(subject.model), oldest = llama_memory_seq_pos_min(memory, id);
        if (window > 0 && (oldest < 0 || oldest > std::max(0, sequence.end() - window))) {
            CHECK(llama_memory_seq_rm(memory, id, -1, -1));
            sequence = {};
        }
    }

    void copy(int from, int to) {
        CHECK(llama_memory_seq_rm(memory, to, -1, -1));
        llama_memory_seq_cp(memory, from, to, -1, -1);
        sequences[from].shared = subject.unified;
        sequences[to] = sequences[from];
    }

    // Removes a run of tokens, and closes the gap or moves the start.
    void cut_and_shift(int id) {
        Sequence & sequence = sequences[id];
        if (sequence.shared || sequence.tokens.empty()) return;
        const int from = below(sequence.tokens.size()), count = below(sequence.tokens.size() - from), lift = below(2) * below(50);
        CHECK(llama_memory_seq_rm(memory, id, sequence.first + from, sequence.first + from + count));
        llama_memory_seq_add(memory, id, sequence.first + from + count, -1, -count);
        llama_memory_seq_add(memory, id, -1, -1, lift);
        sequence.tokens.erase(sequence.tokens.begin() + from, sequence.tokens.begin() + from + count);
        sequence.first += lift;
    }

    void forget(int id) {
        const int way = below(4);
        if (way == 0) llama_memory_clear(memory, below(2));
        if (way == 1) llama_memory_seq_keep(memory, id);
        if (way > 1) CHECK(llama_memory_seq_rm(memory, id, -1, -1));
        for (int each = 0; each < N_SEQUENCES; each++) {
            if (way == 0 || (way == 1) == (each != id)) sequences[each] = {};
        }
    }

    Bytes save(int id) {
        Bytes state(llama_state_seq_get_size(context.get(), id));
        CHECK(llama_state_seq_get_data(context.get(), state.data(), state.size(), id) == state.size());
        return state;
    }

    Bytes save_whole() {
        Bytes state(llama_state_get_size(context.get()));
        CHECK(llama_state_get_data(context.get(), state.data(), state.size()) == state.size());
        return state;
    }

    void restore_sequence(int id) {
        if (!saved_sequence) return;
        const auto & [state, sequence] = *saved_sequence;
        if (llama_state_seq_set_data(context.get(), state.data(), state.size(), id) == state.size()) {
            sequences[id] = {sequence.first, sequence.tokens};
        } else {
            CHECK(subject.unified && !has_room(id, sequence.tokens.size() - sequences[id].tokens.size()));
        }
    }

    void restore_whole() {
        if (!saved_whole) return;
        CHECK(llama_state_set_data(context.get(), saved_whole->first.data(), saved_whole->first.size()) == saved_whole->first.size());
        sequences = saved_whole->second;
    }

    // None of these may change anything.
    void make_a_mistake(int id) {
        const Sequence & sequence = sequences[id];
        if (!sequence.tokens.empty()) CHECK(decode_tokens(context.get(), id, sequence.end() + 1 + below(3), {1, 2}) == -1);
        Tokens unknown{1, N_VOCAB};
        CHECK(llama_decode(context.get(), llama_batch_get_one(unknown.data(), 2)) == -1);
        const Bytes state = save((id + 1) % N_SEQUENCES);
        CHECK(llama_state_seq_set_data(context.get(), state.data(), below(state.size()), id) == 0);
        llama_memory_seq_cp(memory, id, 1000, -1, -1);
        errors.clear();
    }

    const Subject subject;
    std::minstd_rand random;
    const llama_context_ptr context = open(subject.unified), fresh = open(false);
    const llama_memory_t memory = llama_get_memory(context.get());
    llama_sampler_ptr sampler = new_sampler(), twin = new_sampler();
    Sequences sequences;
    std::optional<std::pair<Bytes, Sequence>> saved_sequence;
    std::optional<std::pair<Bytes, Sequences>> saved_whole;
};

static void walk(const std::string & name, const Blueprint & blueprint, bool editable) {
    const llama_model_ptr model = load(blueprint.write(name));
    CHECK(model);
    const unsigned n_seeds = getenv("SEEDS") ? atoi(getenv("SEEDS")) : 2;
    for (unsigned seed = 1; seed <= n_seeds; seed++) {
        Walk walk({model.get(), seed % 2 == 0, editable}, seed);
        for (int step = 0; step < 250; step++) {
            try {
                walk.step();
            } catch (Failure & failure) {
                failure.what += " at step " + std::to_string(step) + " of seed " + std::to_string(seed);
                throw;
            }
        }
        CHECK(walk.n_compared > 30);
    }
}

int main(int argc, char ** argv) {
    Tests tests{{"edited", [] { walk("one-layer", {"llama", {{".block_count", 1}}}, true); }}};
    // Full attention, SWA, a recurrent state, and a hybrid.
    for (const std::string name : {"llama", "gemma3", "mamba", "lfm2"}) tests.emplace_back(name, [=] { walk(name, blueprints().at(name), false); });
    return run_tests(tests, argc, argv);
}
