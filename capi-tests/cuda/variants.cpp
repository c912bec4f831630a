// Every variant of CUDA's tuned kernels, and every type and fusion that they take, against the CPU.
#include "../support/device_graphs.h"
#include "../support/mock_cuda.h"

#include <regex>
#include <set>

struct Case {
    std::string name;
    double tolerance;
    Build build;
    // Without one, the test runs each that the tuner has.
    std::string variant = "";
    // Results with the same tag start with the same bits: those of one token.
    std::string tag = "";
    // With few cores, small operands already give a group several tiles.
    std::string variables = "MOCK_CUDA_CORES=2";
};

static std::vector<Case> all_cases;
// No variant has this name, so each problem gets its first.
const std::string FIRST = "first";

static std::string of_tokens(int n_tokens) {
    return ", " + std::to_string(n_tokens) + " tokens";
}

static void add_mul_mat() {
    for (const int n_tokens : {1, 5, 12, 32, 70}) {
        const int len = n_tokens <= 32 ? 1280 : 768;
        const Build build = [=] { return OP(mul_mat, any({len, 150}, GGML_TYPE_Q4_K), any({len, n_tokens})); };
        all_cases.push_back({"mul_mat" + of_tokens(n_tokens), INT8_ERROR, build, "", n_tokens <= 32 ? "mul_mat" : ""});
    }
    all_cases.push_back({"mul_mat, 2 rows for each of 20 tokens", INT8_ERROR, [] {
        return OP(mul_mat, any({1280, 150}, GGML_TYPE_Q4_K), any({1280, 2, 20}));
    }, FIRST, "mul_mat"});
    for (const ggml_type type : {GGML_TYPE_Q5_K, GGML_TYPE_Q6_K, GGML_TYPE_Q4_0, GGML_TYPE_Q8_0, GGML_TYPE_IQ4_XS, GGML_TYPE_MXFP4,
                                 GGML_TYPE_F16, GGML_TYPE_BF16}) {
        // Rows end within a span, and do not all start on 16 bytes.
        const int len = ggml_blck_size(type) == 256 ? 768 : 576;
        const double tolerance = type == GGML_TYPE_F16 ? F16_ERROR : INT8_ERROR;
        for (const int n_tokens : {1, 33}) {
            const Build build = [=] { return OP(mul_mat, any({len, 21}, type), any({len, n_tokens})); };
            all_cases.push_back({std::string("type ") + ggml_type_name(type) + of_tokens(n_tokens), tolerance, build, FIRST});
        }
    }
    all_cases.push_back({"mul_mat beyond the range of f16", INT8_ERROR, [] {
        return OP(mul_mat, any({576, 21}, GGML_TYPE_Q8_0), OP(scale, any({576}), 1e6f));
    }, FIRST});
    all_cases.push_back({"mul_mat with little shared memory", INT8_ERROR, [] {
        return OP(mul_mat, any({768, 21}, GGML_TYPE_Q6_K), any({768, 33, 2}));
    }, "prefill-128rows-128columns", "", "MOCK_CUDA_CAPABILITY=86"});
}

// `apart` asks for what passes between the operators, so that nothing is fused.
static ggml_tensor * kept(ggml_tensor * tensor, bool apart) {
    if (apart) ggml_set_output(tensor);
    return tensor;
}

// A row for each token: its queries, and what the KV cache has of it.
static ggml_tensor * projections(int n_embd, int n_tokens, int rope_mode, bool apart) {
    const int head_dim = 32, n_cells = 50;
    ggml_tensor * norm_weight = any({n_embd});
    ggml_tensor * weights[] = {any({n_embd, 2 * head_dim}, GGML_TYPE_Q4_K), any({n_embd, head_dim}, GGML_TYPE_Q4_K), any({n_embd, head_dim}, GGML_TYPE_Q6_K)};
    ggml_tensor * bias = any({head_dim});
    ggml_tensor * caches[] = {any({head_dim, n_cells}, GGML_TYPE_F16), any({head_dim, n_cells}, GGML_TYPE_F16)};
    std::vector<int> order(n_tokens);
    for (int token = 0; token < n_tokens; token++) order[token] = (7 * token + 3) % n_cells;
    ggml_tensor * cells = listed(order);
    ggml_tensor * x = kept(OP(mul, OP(rms_norm, any({n_embd, n_tokens}), 1e-5f), norm_weight), apart);
    const auto rotated = [&](ggml_tensor * rows) {
        ggml_tensor * heads = OP(reshape_3d, kept(rows, apart), head_dim, rows->ne[0] / head_dim, n_tokens);
        return OP(reshape_2d, kept(OP(rope, heads, cells, 24, rope_mode), apart), rows->ne[0], n_tokens);
    };
    ggml_tensor * q = rotated(OP(mul_mat, weights[0], x));
    ggml_tensor * k = OP(set_rows, caches[0], rotated(OP(add, OP(mul_mat, weights[1], x), bias)), cells);
    ggml_tensor * v = OP(set_rows, caches[1], kept(OP(mul_mat, weights[2], x), apart), cells);
    return OP(concat, q, OP(get_rows, OP(concat, k, v, 0), cells), 0);
}

static ggml_tensor * feed_forward(int n_tokens, bool apart) {
    ggml_tensor * gate = any({256, 256}, GGML_TYPE_Q4_K), * up = any({256, 256}, GGML_TYPE_Q4_K), * down = any({256, 256}, GGML_TYPE_Q6_K);
    ggml_tensor * norm_weight = filled(GGML_TYPE_F32, {256}, [](float value) { return 0.02f * value; }), * residual = OP(neg, any({256, n_tokens}));
    ggml_tensor * x = kept(OP(mul, OP(rms_norm, residual, 1e-5f), norm_weight), apart);
    ggml_tensor * hidden = OP(swiglu_split, kept(OP(mul_mat, gate, x), apart), kept(OP(mul_mat, up, x), apart));
    return OP(add, kept(OP(mul_mat, down, hidden), apart), residual);
}

// One expert takes every token, and some of the ids are out of range.
static ggml_tensor * experts(int n_tokens) {
    const auto weights = [](Shape shape) { return any(shape, GGML_TYPE_MXFP4); };
    ggml_tensor * gate = weights({64, 64, 3}), * up = weights({64, 64, 3}), * down = weights({64, 40, 3}), * biases = any({40, 3});
    ggml_tensor * x = any({64, 1, n_tokens});
    std::vector<int> choices;
    for (int token = 0; token < n_tokens; token++) choices.insert(choices.end(), {1, token % 7 == 2 ? -1 : token % 2 * 2});
    ggml_tensor * ids = listed(choices, n_tokens);
    ggml_tensor * hidden = OP(swiglu_split, OP(mul_mat_id, gate, x, ids), OP(mul_mat_id, up, x, ids));
    return OP(add_id, OP(mul_mat_id, down, hidden, ids), biases, ids);
}

static void add_fusions() {
    const int neox = GGML_ROPE_TYPE_NEOX, normal = GGML_ROPE_TYPE_NORMAL;
    all_cases.insert(all_cases.end(), {
        {"projections of 1 token", INT8_ERROR, [] { return projections(2304, 1, neox, false); }, FIRST, "projections"},
        {"projections of 1 token apart", INT8_ERROR, [] { return projections(2304, 1, neox, true); }, FIRST, "projections"},
        {"projections of 3 tokens", INT8_ERROR, [] { return projections(2304, 3, neox, false); }, FIRST, "projections"},
        {"projections of 40 tokens", INT8_ERROR, [] { return projections(768, 40, normal, false); }, "prefill-128rows-128columns"},
        {"projections by cuBLASLt", INT8_ERROR, [] { return projections(256, 40, normal, false); }, "cuBLASLt"},
        {"feed-forward of 1 token", 2 * INT8_ERROR, [] { return feed_forward(1, false); }, FIRST, "feed-forward"},
        {"feed-forward of 1 token apart", 2 * INT8_ERROR, [] { return feed_forward(1, true); }, FIRST, "feed-forward"},
        {"feed-forward of 40 tokens", 2 * INT8_ERROR, [] { return feed_forward(40, false); }, "prefill-128rows-128columns"},
        {"feed-forward by cuBLASLt", 2 * INT8_ERROR, [] { return feed_forward(40, false); }, "cuBLASLt"},
        {"experts of 1 token", 2 * INT8_ERROR, [] { return experts(1); }, FIRST, "experts"},
        {"experts of 3 tokens", 2 * INT8_ERROR, [] { return experts(3); }, FIRST, "experts"},
        {"experts of 70 tokens", 2 * INT8_ERROR, [] { return experts(70); }, FIRST},
    });
}

struct Attention {
    int n_tokens, n_kv, head_dim_k, head_dim_v = head_dim_k;
    ggml_type type = GGML_TYPE_F16;
    float max_bias = 0, soft_cap = 0;

    // The mask is causal. It hides whole tiles and single cells, and has some biases.
    ggml_tensor * operator()() const {
        ggml_tensor * k = any({head_dim_k, n_kv, 1}, type), * v = any({head_dim_v, n_kv, 1}, type);
        int index = 0;
        ggml_tensor * mask = filled(GGML_TYPE_F16, {n_kv, n_tokens}, [&](float value) {
            const int token = index / n_kv, cell = index++ % n_kv;
            if (cell + n_tokens > n_kv + token || cell == 3 || (cell >= 120 && cell < n_kv - 170)) return -INFINITY;
            return cell >= 8 && cell < 30 ? value : 0;
        });
        ggml_tensor * result = OP(flash_attn_ext, any({head_dim_k, n_tokens, 3}), k, v, mask, 0.1f, max_bias, soft_cap);
        if (soft_cap != 0) ggml_flash_attn_ext_add_sinks(result, any({3}));
        return result;
    }
};

static ggml_tensor * gated_delta_net(int head_dim, int n_tokens, int n_seqs) {
    ggml_tensor * q = any({head_dim, 1, n_tokens, n_seqs}), * k = OP(l2_norm, any({head_dim, 1, n_tokens, n_seqs}), 0.f);
    ggml_tensor * gate = filled(GGML_TYPE_F32, {1, 2, n_tokens, n_seqs}, [](float value) { return value < -0.97f ? -500 : 0.1f * (value - 1); });
    // The values lie beyond the range of f16.
    ggml_tensor * v = OP(scale, any({head_dim, 2, n_tokens, n_seqs}), 1e6f), * state = OP(scale, any({head_dim, head_dim, 2, n_seqs}), 1e6f);
    return OP(gated_delta_net, q, k, v, gate, positive({1, 2, n_tokens, n_seqs}), state, 1);
}

static void add_attention() {
    all_cases.insert(all_cases.end(), {
        {"attention in decode", F16_ERROR, Attention{6, 600, 128}},
        {"attention in prefill", F16_ERROR, Attention{45, 400, 128}},
        {"attention in decode with long heads", F16_ERROR, Attention{1, 70, 256}},
        {"attention in prefill with long heads", F16_ERROR, Attention{33, 4300, 256}, "", "", "MOCK_CUDA_CORES=1"},
        {"attention with ALiBi, a soft cap and sinks", F16_ERROR, Attention{33, 75, 80, 48, GGML_TYPE_F16, 8, 2}, FIRST},
        {"attention on a quantized KV cache", INT8_ERROR, Attention{2, 300, 64, 64, GGML_TYPE_Q8_0}, FIRST},
        {"gated delta net", F16_ERROR, [] { return gated_delta_net(128, 35, 1); }},
        {"gated delta net of two sequences", F16_ERROR, [] { return gated_delta_net(32, 48, 2); }, FIRST},
    });
}

static int launches_of_shared_rivals() {
    // Each is in the first comment of one shared kernel.
    int count = 0;
    for (const char * words : {"A team walks ROWS rows", "computes TILE rows", "Flash attention for decode:", "Flash attention for prefill", "SSM_SCAN, GATED"}) {
        count += launches_with(words);
    }
    return count;
}

// What a child process does. It prints the log, which has the tuner's table, and a hash of the first row.
static int run(const Case & test) try {
    print_log();
    const std::string seed = test.tag.empty() ? test.name : test.tag;
    int64_t first_row = 0;
    const Floats expected = compute(seed, [&] {
        ggml_tensor * result = test.build();
        return first_row = result->ne[0], result;
    }, false);
    CHECK(near(expected, compute(seed, test.build, true), test.tolerance));
    // The tuner has had its turn, so these launches are the graph's.
    const int shared_before = launches_of_shared_rivals(), tuned_before = launches_with(TUNED);
    const Floats found = compute(seed, test.build, true);
    CHECK(near(expected, found, test.tolerance));
    CHECK(launches_of_shared_rivals() == shared_before && launches_with(TUNED) > tuned_before);
    printf("bits %zx\n", std::hash<std::string_view>()({reinterpret_cast<const char *>(found.data()), 4 * size_t(first_row)}));
    return 0;
} catch (const Failure & failure) {
    return puts(failure.what.c_str()), 1;
}

static std::set<std::string> matches(const std::string & text, const char * pattern) {
    const std::regex regex(pattern);
    return {std::sregex_token_iterator(text.begin(), text.end(), regex, 1), {}};
}

static void test_case(size_t index) {
    static std::map<std::string, std::set<std::string>> bits_by_tag;
    const Case & test = all_cases[index];
    const auto run_under = [&](const std::string & variable) {
        const std::string output = output_under(test.variables + " " + variable, "--run " + std::to_string(index));
        if (contains(output, "WARNING")) throw Failure{variable + ": " + output};
        if (!test.tag.empty()) {
            bits_by_tag[test.tag].merge(matches(output, "bits (\\w+)"));
            if (bits_by_tag[test.tag].size() != 1) throw Failure{variable + " gives a token other bits"};
        }
        return output;
    };
    std::set<std::string> variants = {test.variant};
    if (test.variant.empty()) {
        variants = matches(run_under("GUANACO_GPU_TUNE=1"), "\n  [ *] (\\S+)");
        CHECK(variants.erase("shared") && variants.size() > 1);
    }
    for (const std::string & variant : variants) run_under("GUANACO_GPU_VARIANT=" + variant);
}

int main(int argc, char ** argv) {
    add_mul_mat();
    add_fusions();
    add_attention();
    if (argc > 2 && argv[1] == std::string("--run")) return run(all_cases.at(atoi(argv[2])));
    Tests tests;
    for (size_t index = 0; index < all_cases.size(); index++) tests.push_back({"tuned " + all_cases[index].name, [=] { test_case(index); }});
    return run_tests(tests, argc, argv);
}
