// Editing, saving and restoring a context's KV cache.
#include "support/runs.h"

const Recorded RECORDED = {
#include "recorded/memory.inc"
};

using Bytes = std::vector<uint8_t>;

// Runs a test with each layout of the KV cache.
static void each_layout(llama_model * model, std::function<void(std::function<llama_context_ptr()>)> test) {
    for (int layout = 0; layout < 6; layout++) {
        test([&] {
            return start(model, [&](auto & params) {
                params.kv_unified = layout % 2;
                if (layout / 2 == 1) params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
                if (layout / 2 == 2) params.type_k = params.type_v = GGML_TYPE_Q8_0;
            });
        });
    }
}

static Bytes saved(const llama_context_ptr & context, llama_seq_id sequence, llama_state_seq_flags flags = 0) {
    Bytes state(llama_state_seq_get_size_ext(context.get(), sequence, flags));
    CHECK(llama_state_seq_get_data_ext(context.get(), state.data(), state.size(), sequence, flags) == state.size());
    return state;
}

static bool restore(const llama_context_ptr & context, const Bytes & state, llama_seq_id sequence, llama_state_seq_flags flags = 0) {
    return llama_state_seq_set_data_ext(context.get(), state.data(), state.size(), sequence, flags) == state.size();
}

static void copying_and_keeping() {
    each_layout(plain_model(), [](auto make) {
        const auto context = make();
        llama_memory_t memory = llama_get_memory(context.get());
        decode(context, {{0, 0, 20}, {2, 0, 7, 1}});
        llama_memory_seq_cp(memory, 0, 1, 0, 12);
        CHECK(llama_memory_seq_rm(memory, 0, 12, -1) && last_position(context, 1) == 11);
        const Floats original = decode(context, {{0, 12, 16, 2}});
        llama_memory_seq_keep(memory, 1);
        CHECK(last_position(context, 0) == -1 && last_position(context, 2) == -1);
        CHECK(near(decode(context, {{1, 12, 16, 2}}), original));
    });
}

static void shifting() {
    for (llama_model * model : {plain_model(), window_model()}) {
        const std::string name = model == plain_model() ? "shifted" : "shifted with SWA";
        const auto after_shift = [](const llama_context_ptr & context) {
            decode(context, {{1, 0, 40}, {0, 0, 3}});
            CHECK(llama_memory_seq_rm(llama_get_memory(context.get()), 1, 4, 20));
            llama_memory_seq_add(llama_get_memory(context.get()), 1, 20, -1, -16);
            return decode(context, {{1, 24, 30}});
        };
        const Floats expected = after_shift(start(model));
        expect_recorded(RECORDED, name, expected);
        each_layout(model, [&](auto make) { CHECK(near(after_shift(make()), expected, 0.03)); });
    }
}

// In the first layer a key depends on its token and position alone, so a shifted key must equal one computed in place.
static void dividing() {
    const auto model = load(Blueprint{"llama", {{".block_count", 1}}}.write("one-layer"));
    const auto divided = start(model.get()), direct = start(model.get());
    decode(divided, {{0, 0, 12}});
    llama_memory_seq_div(llama_get_memory(divided.get()), 0, -1, -1, 0);
    CHECK(logged("divided by 0"));
    llama_memory_seq_div(llama_get_memory(divided.get()), 0, -1, -1, 3);
    std::vector<llama_token> tokens;
    std::vector<llama_pos> positions;
    for (llama_pos at = 0; at < 12; at++) tokens.push_back(token_at(at)), positions.push_back(at / 3);
    CHECK(llama_decode(direct.get(), {12, tokens.data(), nullptr, positions.data(), nullptr, nullptr, nullptr}) == 0);
    CHECK(near(decode(divided, {{0, 4, 8}}), decode(direct, {{0, 4, 8}})));
}

static void restoring_a_sequence() {
    for (llama_model * model : {plain_model(), window_model()}) {
        each_layout(model, [](auto make) {
            const auto context = make();
            for (llama_pos at = 0; at < 30; at += 10) decode(context, {{0, at, at + 10}, {1, at, at + 10, 1}});
            // A pending K-shift must be part of the state.
            llama_memory_seq_add(llama_get_memory(context.get()), 1, -1, -1, 5);
            const Bytes on_host = saved(context, 1), on_device = saved(context, 1, LLAMA_STATE_SEQ_FLAGS_ON_DEVICE);
            const Floats expected = decode(context, {{1, 35, 38}});
            CHECK(on_device.size() < on_host.size() / 4);
            CHECK(restore(context, on_host, 0) && near(decode(context, {{0, 35, 38}}), expected));
            CHECK(restore(context, on_device, 2, LLAMA_STATE_SEQ_FLAGS_ON_DEVICE) && near(decode(context, {{2, 35, 38}}), expected));
        });
    }
}

static void a_partial_state_rolls_back_the_swa_cache() {
    const auto context = start(window_model(), [](auto & params) {
        params.n_ctx = 1024, params.n_seq_max = 1, params.n_ubatch = 32, params.swa_full = false;
    });
    decode(context, {{0, 0, 100}});
    const Bytes checkpoint = saved(context, 0, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    const Floats expected = decode(context, {{0, 100, 300}});
    decode(context, {{0, 300, 500}});
    CHECK(llama_memory_seq_pos_min(llama_get_memory(context.get()), 0) > 100);
    CHECK(restore(context, checkpoint, 0, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) && last_position(context, 0) == 99);
    CHECK(llama_memory_seq_rm(llama_get_memory(context.get()), 0, 100, -1) && near(decode(context, {{0, 100, 300}}), expected));
}

static void state_files() {
    each_layout(window_model(), [](auto make) {
        const auto writer = make(), reader = make();
        decode(writer, {{2, 0, 30}, {0, 0, 9, 1}});
        const llama_token tokens[] = {7, 8, 9};
        CHECK(llama_state_save_file(writer.get(), "whole", tokens, 3));
        llama_token back[3] = {};
        size_t count = 0;
        CHECK(!llama_state_load_file(reader.get(), "whole", back, 2, &count) && logged("room for 2"));
        CHECK(!llama_state_seq_load_file(reader.get(), "whole", 0, back, 3, &count) && logged("not a sequence's state"));
        CHECK(llama_state_load_file(reader.get(), "whole", back, 3, &count) && count == 3 && back[2] == 9);
        CHECK(near(decode(reader, {{2, 30, 33}, {0, 9, 10}}), decode(writer, {{2, 30, 33}})));
        CHECK(!llama_state_save_file(writer.get(), "no/such/folder", tokens, 3) && logged("cannot write"));
    });
}

static void a_damaged_state_changes_nothing() {
    const auto context = start(window_model(), [](auto & params) { params.kv_unified = true; });
    decode(context, {{0, 0, 3}, {1, 0, 9, 1}});
    const Bytes state = saved(context, 0), before = saved(context, -1);
    for (size_t size = 0; size < state.size(); size += 1 + size / 16) {
        CHECK(llama_state_seq_set_data(context.get(), state.data(), size, 1) == 0 && saved(context, -1) == before);
    }
    for (size_t at = 0; at < 100; at++) {
        Bytes damaged = state;
        damaged[at] ^= 0x80;
        CHECK(restore(context, damaged, 1) ? restore(context, before, -1) : saved(context, -1) == before);
    }
    errors.clear();
    CHECK(!restore(context, state, 1, LLAMA_STATE_SEQ_FLAGS_ON_DEVICE) && logged("kept no data"));
    Bytes small(state.size() - 1);
    CHECK(llama_state_seq_get_data(context.get(), small.data(), small.size(), 0) == 0 && logged("does not fit"));
}

// A retry would rotate again the keys of the layers that were done.
static void a_failed_shift_is_not_continued() {
    bool sabotage = false;
    const auto context = start(plain_model(), [&](auto & params) {
        params.cb_eval_user_data = &sabotage;
        params.cb_eval = [](ggml_tensor * node, bool asks, void * sabotage) {
            const bool strikes = node->op == GGML_OP_SET_ROWS && *static_cast<bool *>(sabotage);
            if (strikes && !asks) *static_cast<int32_t *>(node->src[1]->data) = 1 << 20;
            return strikes;
        };
    });
    const llama_memory_t memory = llama_get_memory(context.get());
    const Floats expected = decode(context, {{0, 0, 12}, {1, 0, 4}});
    CHECK(llama_memory_seq_rm(memory, 0, 4, 6));
    llama_memory_seq_add(memory, 0, 6, -1, -2);
    sabotage = true;
    CHECK(process(context, {{0, 10, 11}}) == -3);
    sabotage = false;
    errors.clear();
    CHECK(process(context, {{0, 10, 11}}) == -1 && logged("K-shift"));
    CHECK(llama_state_get_size(context.get()) == 0 && logged("K-shift"));
    CHECK(llama_memory_seq_rm(memory, 0, 4, -1));
    for (llama_seq_id sequence : {1, 0}) CHECK(near(decode(context, {{sequence, 4, 12}}), floats(&expected[4 * N_VOCAB], 8 * N_VOCAB)));
}

int main(int argc, char ** argv) {
    return run_tests({
        {"K-shift", shifting},
        {"copying and keeping", copying_and_keeping},
        {"dividing", dividing},
        {"restoring a sequence", restoring_a_sequence},
        {"a partial state rolls back the SWA cache", a_partial_state_rolls_back_the_swa_cache},
        {"state files", state_files},
        {"a damaged state changes nothing", a_damaged_state_changes_nothing},
        {"a failed K-shift", a_failed_shift_is_not_continued},
    }, argc, argv);
}
