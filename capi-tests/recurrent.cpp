// The recurrent state of recurrent and hybrid models.
#include "support/architectures.h"
#include "support/devices.h"

// From llama.cpp's llama-ext.h, which it does not install.
std::vector<ggml_tensor *> llama_memory_get_tensors(llama_memory_t memory);

using Bytes = std::vector<uint8_t>;

static Bytes save(const llama_context_ptr & context, llama_seq_id sequence, llama_state_seq_flags flags = 0) {
    Bytes state(llama_state_seq_get_size_ext(context.get(), sequence, flags));
    CHECK(llama_state_seq_get_data_ext(context.get(), state.data(), state.size(), sequence, flags) == state.size());
    return state;
}

static bool restore(const llama_context_ptr & context, const Bytes & state, llama_seq_id sequence, llama_state_seq_flags flags = 0) {
    return llama_state_seq_set_data_ext(context.get(), state.data(), state.size(), sequence, flags) == state.size();
}

// The logits of positions 10 to 13, with nothing else going on.
static Floats alone(llama_model * model) {
    const auto context = start(model);
    decode(context, {{0, 0, 10}});
    return decode(context, {{0, 10, 14}});
}

static void batches(llama_model * model) {
    const auto context = start(model, [](auto & params) { params.n_ubatch = 8; });
    decode(context, {{2, 0, 3, 1}, {1, 0, 7}, {0, 0, 3, 2}});
    for (llama_pos at = 7; at < 10; at++) decode(context, {{2, at - 4, at - 3, 1}, {1, at, at + 1}});
    CHECK(near(decode(context, {{1, 10, 14}, {0, 3, 7, 2}}), alone(model)));
}

static void removal(llama_model * model) {
    const auto context = start(model);
    const llama_memory_t memory = llama_get_memory(context.get());
    decode(context, {{0, 0, 10, 1}});
    CHECK(llama_memory_seq_pos_min(memory, 0) == 9 && llama_memory_seq_rm(memory, 0, 10, -1));
    CHECK(!llama_memory_seq_rm(memory, 0, 5, -1) && last_position(context, 0) == 9);
    CHECK(llama_memory_seq_rm(memory, 0, -1, -1) && last_position(context, 0) == -1);
    decode(context, {{0, 0, 10}});
    CHECK(near(decode(context, {{0, 10, 14}}), alone(model)));
}

static void copies(llama_model * model) {
    const auto context = start(model);
    decode(context, {{0, 0, 10}});
    llama_memory_seq_cp(llama_get_memory(context.get()), 0, 2, -1, -1);
    decode(context, {{0, 10, 12, 1}});
    CHECK(near(decode(context, {{2, 10, 14}}), alone(model)));
}

static void shared_prompt(llama_model * model) {
    const auto context = start(model, [](auto & params) { params.kv_unified = true; });
    llama_batch batch = llama_batch_init(15, 0, 2);
    for (int & at = batch.n_tokens; at < 15; at++) {
        batch.pos[at] = at - (at > 10), batch.token[at] = token_at(batch.pos[at], at == 10), batch.logits[at] = at > 10;
        batch.n_seq_id[at] = at < 10 ? 2 : 1, batch.seq_id[at][0] = at > 10, batch.seq_id[at][1] = 1;
    }
    const int status = llama_decode(context.get(), batch);
    llama_batch_free(batch);
    CHECK(status == 0 && near(floats(llama_get_logits(context.get()), 4 * N_VOCAB), alone(model)));
}

static void states(llama_model * model) {
    const auto context = start(model);
    decode(context, {{1, 0, 10}});
    const Bytes whole = save(context, 1), checkpoint = save(context, 1, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    decode(context, {{1, 10, 20, 1}});
    CHECK(restore(context, checkpoint, 1, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY));
    CHECK(llama_memory_seq_rm(llama_get_memory(context.get()), 1, 10, -1) && restore(context, whole, 2));
    CHECK(!restore(context, Bytes(whole.begin(), whole.end() - 1), 2) && logged("cut off"));
    for (llama_seq_id sequence : {1, 2}) CHECK(near(decode(context, {{sequence, 10, 14}}), alone(model)));
}

static void stale_states(llama_model * model) {
    const auto context = start(model);
    int n_spoilt = 0;
    for (ggml_tensor * tensor : llama_memory_get_tensors(llama_get_memory(context.get()))) {
        if (!std::regex_search(tensor->name, std::regex("^cache_[rsp]_l|_state_"))) continue;
        ggml_backend_tensor_memset(tensor, 0xff, 0, ggml_nbytes(tensor));
        n_spoilt++;
    }
    decode(context, {{0, 0, 10}});
    CHECK(n_spoilt > 0 && near(decode(context, {{0, 10, 14}}), alone(model)));
}

// A draft of four tokens is verified, and the last three are rolled back.
static void rollback(llama_model * model) {
    const auto context = start(model, [](auto & params) { params.n_rs_seq = 3; });
    const llama_memory_t memory = llama_get_memory(context.get());
    CHECK(llama_n_rs_seq(context.get()) == 3);
    decode(context, {{1, 0, 9}, {0, 0, 6, 1}});
    decode(context, {{1, 9, 10}, {1, 10, 13, 2}, {0, 6, 10, 1}});
    CHECK(!llama_memory_seq_rm(memory, 1, 9, -1) && llama_memory_seq_rm(memory, 1, 10, -1) && last_position(context, 1) == 9);
    CHECK(restore(context, save(context, 1), 2));
    for (llama_seq_id sequence : {1, 2}) CHECK(near(decode(context, {{sequence, 10, 14}}), alone(model)));
}

// An abort callback that stops the graph after `left` calls.
struct Countdown {
    int left = -1, n_asked = 0;

    static bool ask(void * data) {
        Countdown & self = *static_cast<Countdown *>(data);
        self.n_asked++;
        return self.left-- == 0;
    }
};

// Each step is aborted after its first node, its last and some between, then compared with a context that never was.
static void aborts(llama_model * model, bool from_the_start) {
    Countdown countdown;
    const auto undisturbed = start(model, [](auto & params) { params.n_rs_seq = 2; });
    const auto context = start(model, [&](auto & params) {
        params.n_rs_seq = 2;
        if (from_the_start) params.abort_callback = Countdown::ask, params.abort_callback_data = &countdown;
    });
    for (const auto * each : {&undisturbed, &context}) decode(*each, {{0, 0, 10}, {1, 0, 7, 1}});
    Countdown counter;
    llama_set_abort_callback(context.get(), Countdown::ask, &countdown);
    const std::vector<Run> steps[] = {{{0, 10, 11}}, {{1, 7, 16, 1}, {0, 11, 12}, {2, 0, 3, 2}}, {{2, 3, 6, 2}, {0, 12, 15}, {1, 16, 17, 1}}};
    for (const auto & runs : steps) {
        const auto counted = start(model, [](auto & params) { params.n_rs_seq = 2; });
        for (llama_seq_id sequence : {0, 1, 2}) CHECK(restore(counted, save(undisturbed, sequence), sequence));
        llama_set_abort_callback(counted.get(), Countdown::ask, &(counter = {}));
        decode(counted, runs);
        for (int sixth = 0; sixth <= 6; sixth++) {
            countdown.left = (counter.n_asked - 1) * sixth / 6;
            CHECK(process(context, runs) == 2);
            for (const Run & run : runs) CHECK(last_position(context, run.sequence) == run.from - 1);
        }
        CHECK(decode(context, runs) == decode(undisturbed, runs));
    }
    // Rollback, copying and decoding without the callback all find the state in its current slot.
    llama_set_abort_callback(context.get(), nullptr, nullptr);
    for (const auto * each : {&undisturbed, &context}) {
        if (llama_n_rs_seq(each->get()) > 0) CHECK(llama_memory_seq_rm(llama_get_memory(each->get()), 0, 14, -1));
        CHECK(llama_memory_seq_rm(llama_get_memory(each->get()), 1, -1, -1));
        llama_memory_seq_cp(llama_get_memory(each->get()), 0, 1, -1, -1);
    }
    const llama_pos next = last_position(undisturbed, 0) + 1;
    for (llama_seq_id sequence : {0, 1}) CHECK(decode(context, {{sequence, next, next + 2}}) == decode(undisturbed, {{sequence, next, next + 2}}));
}

// A graph fails near its end, on an index that is out of range, when the states have been overwritten.
static void lost_states(llama_model * model) {
    bool sabotage = false;
    const auto context = start(model, [&](auto & params) {
        params.cb_eval_user_data = &sabotage;
        params.cb_eval = [](ggml_tensor * node, bool, void * sabotage) {
            const bool picks_outputs = node->op == GGML_OP_GET_ROWS && strcmp(node->src[1]->name, "inp_out_ids") == 0;
            if (picks_outputs && *static_cast<bool *>(sabotage)) *static_cast<int32_t *>(node->src[1]->data) = 1 << 20;
            return false;
        };
    });
    const llama_memory_t memory = llama_get_memory(context.get());
    decode(context, {{0, 0, 10}, {1, 0, 10}});
    const Bytes good = save(context, 0), checkpoint = save(context, 0, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    const auto fail = [&] {
        sabotage = true;
        CHECK(process(context, {{0, 10, 14, 1}}) == -3);
        sabotage = false;
        errors.clear();
        CHECK(process(context, {{0, 10, 14}}) == -1 && logged("sequence 0 lost its recurrent state"));
    };
    fail();
    CHECK(llama_state_seq_get_size(context.get(), 0) == 0 && logged("lost"));
    CHECK(!llama_state_save_file(context.get(), "lost", nullptr, 0) && logged("lost") && !std::filesystem::exists("lost"));
    llama_memory_seq_cp(memory, 0, 2, -1, -1);
    CHECK(logged("lost") && process(context, {{2, 10, 14}}) == -1 && logged("sequence 2 lost"));
    CHECK(!llama_memory_seq_rm(memory, 2, 10, -1) && llama_memory_seq_rm(memory, 2, -1, -1));
    decode(context, {{2, 0, 10}});
    CHECK(restore(context, checkpoint, 0, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY));
    const Floats expected = alone(model);
    for (llama_seq_id sequence : {0, 1, 2}) CHECK(decode(context, {{sequence, 10, 14}}) == expected);
    CHECK(restore(context, good, 0));
    fail();
    CHECK(restore(context, good, 0) && decode(context, {{0, 10, 14}}) == expected);
}

int main(int argc, char ** argv) {
    const std::map<std::string, void (*)(llama_model *)> cases{
        {"batches", batches}, {"removal", removal}, {"copies", copies}, {"shared prompt", shared_prompt}, {"states", states},
        {"stale", stale_states}, {"lost", lost_states}, {"aborts", [](llama_model * model) { aborts(model, true); }},
        {"aborts by a later callback", [](llama_model * model) { aborts(model, false); }},
    };
    Tests tests;
    const auto add = [&](const std::string & name, const std::string & what, void (*test)(llama_model *)) {
        tests.emplace_back(name + ": " + what, [=] { test(load(blueprints().at(name).write(name)).get()); });
    };
    for (const char * name : {"mamba", "mamba2", "rwkv6", "rwkv7", "qwen35", "lfm3", "kimi-linear", "minimax-01", "inkling2", "zaya1", "metis16"}) {
        for (const auto & [what, test] : cases) add(name, what, test);
    }
    for (const char * name : {"glm5-next", "qwen4exp", "kimi-k31", "deepseek4", "deepseek41"}) {
        for (const char * what : {"batches", "copies", "states", "stale", "lost", "aborts", "aborts by a later callback"}) add(name, what, cases.at(what));
    }
    for (const char * name : {"qwen35", "qwen4exp", "nemotron_h", "lfm2", "kimi-k3", "glm5-next", "inkling2", "deepseek4", "deepseek41"}) {
        add(name, "rollback", rollback);
    }
    // The CPU has the experts, so it stops graphs that the devices have begun.
    for (const std::string name : {"qwen35moe", "deepseek4"}) {
        for (const auto mode : {LLAMA_SPLIT_MODE_LAYER, LLAMA_SPLIT_MODE_TENSOR}) {
            tests.emplace_back(name + ": aborts on devices, split mode " + std::to_string(mode), [=] {
                const auto split = [&](llama_model_params & params) { keep_experts_on_host(params), params.split_mode = mode; };
                aborts(load_on(test_devices(), blueprints().at(name).write(name), split).get(), false);
            });
        }
    }
    return run_tests(tests, argc, argv);
}
