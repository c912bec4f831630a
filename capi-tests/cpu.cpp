// The CPU backend as a whole: fusion, repacked weights, precision, and graphs that fail.
#include "support/check.h"

#include <ggml-cpp.h>
#include <ggml-cpu.h>

// Input tensors in buffers of their own, and a graph on them whose other tensors are allocated by ggml_gallocr.
struct Bench {
    ggml_backend_ptr cpu{ggml_backend_cpu_init()};
    ggml_context_ptr context{ggml_init({1 << 20, nullptr, true})};
    ggml_context * c = context.get();
    std::vector<ggml_backend_buffer_ptr> buffers;
    Random random{"cpu"};

    ggml_backend_buffer_type_t repacking() const {
        ggml_backend_dev_t device = ggml_backend_get_device(cpu.get());
        void * list = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device),
              "ggml_backend_dev_get_extra_bufts");
        return reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(list)(device)[0];
    }

    ggml_tensor * place(ggml_tensor * tensor, const void * bytes, bool is_repacked = false) {
        ggml_backend_buffer_type_t buft = is_repacked ? repacking() : ggml_backend_cpu_buffer_type();
        buffers.emplace_back(ggml_backend_buft_alloc_buffer(buft, ggml_backend_buft_get_alloc_size(buft, tensor)));
        ggml_backend_tensor_alloc(buffers.back().get(), tensor, ggml_backend_buffer_get_base(buffers.back().get()));
        ggml_backend_tensor_set(tensor, bytes, 0, ggml_nbytes(tensor));
        return tensor;
    }

    ggml_tensor * matrix(ggml_type type, int length, int rows, bool is_repacked = false) {
        Floats values(length * rows), bytes(values.size());
        std::generate(values.begin(), values.end(), std::ref(random));
        ggml_quantize_chunk(type, values.data(), bytes.data(), 0, rows, length, nullptr);
        return place(ggml_new_tensor_2d(c, type, length, rows), bytes.data(), is_repacked);
    }

    ggml_tensor * ids(const std::vector<int> & ids) {
        return place(ggml_new_tensor_1d(c, GGML_TYPE_I32, ids.size()), ids.data());
    }

    // Empty if the graph fails. A node that is an output is never fused with the next.
    Floats compute(ggml_tensor * result, bool keeps_every_node = false) {
        ggml_cgraph * graph = ggml_new_graph(c);
        ggml_build_forward_expand(graph, result);
        for (int at = 0; keeps_every_node && at < ggml_graph_n_nodes(graph); at++) {
            ggml_set_output(ggml_graph_node(graph, at));
        }
        const ggml_gallocr_ptr allocator(ggml_gallocr_new(ggml_backend_cpu_buffer_type()));
        CHECK(ggml_gallocr_alloc_graph(allocator.get(), graph));
        if (ggml_backend_graph_compute(cpu.get(), graph) != GGML_STATUS_SUCCESS) return {};
        Floats values(ggml_nelements(result));
        ggml_backend_tensor_get(result, values.data(), 0, ggml_nbytes(result));
        return values;
    }
};

static Floats layer(int n_tokens, bool is_repacked, bool keeps_every_node) {
    Bench bench;
    ggml_context * c = bench.c;
    ggml_tensor * input = ggml_scale(c, bench.matrix(GGML_TYPE_F32, 256, n_tokens), 2);
    input = ggml_mul(c, ggml_rms_norm(c, input, 1e-5f), bench.matrix(GGML_TYPE_F32, 256, 1));
    ggml_tensor * sum = input;
    for (ggml_type type : {GGML_TYPE_Q4_K, GGML_TYPE_Q8_0, GGML_TYPE_F16}) {
        sum = ggml_add(c, sum, ggml_tanh(c, ggml_mul_mat(c, bench.matrix(type, 256, 256, is_repacked), input)));
    }
    ggml_tensor * gate = ggml_mul_mat(c, bench.matrix(GGML_TYPE_Q4_0, 256, 150, is_repacked), sum);
    ggml_tensor * up = ggml_mul_mat(c, bench.matrix(GGML_TYPE_Q6_K, 256, 150, is_repacked), sum);
    return bench.compute(ggml_swiglu_split(c, gate, up), keeps_every_node);
}

static void fusing_and_repacking_change_no_bit() {
    for (int n_tokens : {1, 2, 9, 300}) {
        const Floats expected = layer(n_tokens, false, true);
        CHECK(!expected.empty() && layer(n_tokens, false, false) == expected && layer(n_tokens, true, false) == expected);
    }
}

static void set_and_read_in_pieces(ggml_type type, int length) {
    Bench bench;
    ggml_tensor * weights = bench.matrix(type, length, 53, true);
    std::vector<char> expected(ggml_nbytes(weights)), found(expected.size());
    std::generate(expected.begin(), expected.end(), [&] { return 100 * bench.random(); });
    for (size_t start = 0, length = 1; start < expected.size(); start += length, length *= 3) {
        ggml_backend_tensor_set(weights, &expected[start], start, std::min(length, expected.size() - start));
    }
    ggml_backend_tensor_get(weights, &found[0], 0, 1000);
    ggml_backend_tensor_get(weights, &found[1000], 1000, found.size() - 1000);
    CHECK(found == expected);
}

static void repacked_weights_are_set_and_read_in_any_pieces() {
    set_and_read_in_pieces(GGML_TYPE_Q5_0, 96);
    set_and_read_in_pieces(GGML_TYPE_IQ3_XXS, 512);
}

// IQ3_S is stored with its codebook expanded, so its rows do not lie where the strides say.
static void expanded_weights_serve_views_and_experts() {
    const auto use = [](bool is_repacked) {
        Bench bench;
        ggml_context * c = bench.c;
        ggml_tensor * weights = bench.matrix(GGML_TYPE_IQ3_S, 256, 80, is_repacked);
        ggml_tensor * rows = ggml_reshape_3d(c, ggml_get_rows(c, weights, bench.ids({79, 17})), 256, 2, 1);
        ggml_tensor * experts = ggml_view_3d(c, weights, 256, 32, 2, weights->nb[1], 32 * weights->nb[1], 16 * weights->nb[1]);
        return bench.compute(ggml_mul_mat_id(c, experts, rows, bench.ids({1, 0})));
    };
    CHECK(!use(false).empty() && use(true) == use(false));
}

// The table of states after a gated delta net on two sequences, and then the outputs.
static Floats delta_net(const std::vector<int> & from, const std::vector<int> & to, bool keeps_every_node, bool reads_states = false) {
    const int head_dim = 32, n_head = 2, n_tokens = 19, n_seqs = 2, state_len = head_dim * head_dim * n_head;
    Bench bench;
    ggml_context * c = bench.c;
    const auto operand = [&](int length) {
        ggml_tensor * values = bench.matrix(GGML_TYPE_F32, length, n_head * n_tokens * n_seqs);
        return ggml_reshape_4d(c, ggml_scale(c, values, 0.2f), length, n_head, n_tokens, n_seqs);
    };
    ggml_tensor * table = bench.matrix(GGML_TYPE_F32, state_len, 5);
    ggml_tensor * q = operand(head_dim), * k = operand(head_dim), * v = operand(head_dim), * gate = operand(1), * beta = operand(1);
    ggml_tensor * before = ggml_reshape_4d(c, ggml_get_rows(c, table, bench.ids(from)), head_dim, head_dim, n_head, n_seqs);
    ggml_tensor * result = ggml_gated_delta_net(c, q, k, v, gate, beta, before, to.size() / n_seqs);
    ggml_tensor * states = ggml_view_2d(c, result, state_len, to.size(), 4 * state_len, ggml_nbytes(v));
    ggml_tensor * stored = ggml_reshape_1d(c, ggml_set_rows(c, table, states, bench.ids(to)), 5 * state_len);
    ggml_tensor * read = ggml_view_1d(c, result, ggml_nelements(reads_states ? result : v), 0);
    return bench.compute(ggml_concat(c, stored, read, 0), keeps_every_node);
}

static void advancing_states_in_their_table_changes_no_bit() {
    using Rows = std::vector<int>;
    // In place, elsewhere, with snapshots, from a shared state, and swapped.
    for (const auto & [from, to] : std::vector<std::pair<Rows, Rows>>{
             {{0, 3}, {0, 3}}, {{0, 1}, {2, 4}}, {{1, 2}, {0, 2, 1, 3}}, {{0, 0}, {0, 1}}, {{0, 1}, {1, 0}}}) {
        for (const bool reads_states : {false, true}) {
            const Floats expected = delta_net(from, to, true, reads_states);
            CHECK(!expected.empty() && delta_net(from, to, false, reads_states) == expected);
        }
    }
    CHECK(delta_net({0, 1}, {0, 5}, false).empty());
}

static void repacked_weights_serve_any_operator() {
    const auto use = [](bool is_repacked) {
        Bench bench;
        ggml_context * c = bench.c;
        ggml_tensor * weights = bench.matrix(GGML_TYPE_F16, 64, 64, is_repacked);
        ggml_tensor * values = ggml_get_rows(c, weights, bench.ids({63, 0, 17}));
        values = ggml_mul_mat(c, ggml_view_2d(c, weights, 64, 32, weights->nb[1], 16 * weights->nb[1]), values);
        values = ggml_mul_mat(c, ggml_view_2d(c, weights, 32, 64, weights->nb[1], 2), values);
        return bench.compute(ggml_mul_mat(c, ggml_cont(c, ggml_transpose(c, weights)), values));
    };
    CHECK(!use(false).empty() && use(true) == use(false));
}

static void f32_precision_does_not_quantize_activations() {
    Bench bench;
    ggml_tensor * weights = bench.matrix(GGML_TYPE_Q4_K, 256, 40), * activations = bench.matrix(GGML_TYPE_F32, 256, 3);
    const Floats exact = bench.compute(ggml_mul_mat(bench.c, ggml_cast(bench.c, weights, GGML_TYPE_F32), activations));
    ggml_tensor * precise = ggml_mul_mat(bench.c, weights, activations);
    CHECK(ggml_prec_set_src(precise, GGML_PREC_F32, 1));
    CHECK(bench.compute(precise) == exact && bench.compute(ggml_mul_mat(bench.c, weights, activations)) != exact);
}

static void the_hadamard_hint_matches_mul_mat() {
    Bench bench;
    for (int length : {2, 64, 128}) {
        Floats entries(length * length);
        for (int at = 0; at < length * length; at++) {
            entries[at] = (__builtin_parity(at / length & at % length) ? -1 : 1) / std::sqrt(length);
        }
        ggml_tensor * matrix = bench.place(ggml_new_tensor_2d(bench.c, GGML_TYPE_F32, length, length), entries.data());
        ggml_tensor * activations = bench.matrix(GGML_TYPE_F32, length, 5), * hinted = ggml_mul_mat(bench.c, matrix, activations);
        ggml_mul_mat_set_hint(hinted, GGML_HINT_SRC0_IS_HADAMARD);
        CHECK(near(bench.compute(hinted), bench.compute(ggml_mul_mat(bench.c, matrix, activations)), 1e-6));
    }
}

static void an_index_out_of_range_fails_the_graph_alone() {
    Bench bench;
    ggml_tensor * table = bench.matrix(GGML_TYPE_F32, 8, 4);
    CHECK(bench.compute(ggml_get_rows(bench.c, table, bench.ids({1, 4}))).empty() && logged("index 4 is not below 4"));
    CHECK(bench.compute(ggml_get_rows(bench.c, table, bench.ids({1, 3}))).size() == 16);
}

static void the_abort_callback_stops_a_graph() {
    Bench bench;
    int calls = 0;
    ggml_backend_cpu_set_abort_callback(bench.cpu.get(),
          [](void * calls) { return ++*static_cast<int *>(calls) == 2; }, &calls);
    ggml_tensor * values = bench.matrix(GGML_TYPE_F32, 8, 4);
    for (int step = 0; step < 5; step++) values = ggml_tanh(bench.c, values);
    CHECK(bench.compute(values).empty() && calls == 2);
}

static void a_custom_operator_gets_each_task_once() {
    Bench bench;
    const ggml_custom1_op_t count = [](ggml_tensor * result, const ggml_tensor *, int task, int tasks, void *) {
        for (int at = task; at < ggml_nelements(result); at += tasks) static_cast<float *>(result->data)[at] += 1;
    };
    ggml_tensor * zeros = ggml_fill(bench.c, bench.matrix(GGML_TYPE_F32, 9, 1), 0);
    CHECK(bench.compute(ggml_map_custom1_inplace(bench.c, zeros, count, GGML_N_TASKS_MAX, nullptr)) == Floats(9, 1));
}

int main(int argc, char ** argv) {
    return run_tests({
        {"fusing and repacking change no bit", fusing_and_repacking_change_no_bit},
        {"repacked weights are set and read in any pieces", repacked_weights_are_set_and_read_in_any_pieces},
        {"expanded weights serve views and experts", expanded_weights_serve_views_and_experts},
        {"advancing states in their table changes no bit", advancing_states_in_their_table_changes_no_bit},
        {"repacked weights serve any operator", repacked_weights_serve_any_operator},
        {"F32 precision does not quantize activations", f32_precision_does_not_quantize_activations},
        {"the hadamard hint matches mul_mat", the_hadamard_hint_matches_mul_mat},
        {"an index out of range fails the graph alone", an_index_out_of_range_fails_the_graph_alone},
        {"the abort callback stops a graph", the_abort_callback_stops_a_graph},
        {"a custom operator gets each task once", a_custom_operator_gets_each_task_once},
    }, argc, argv);
}
