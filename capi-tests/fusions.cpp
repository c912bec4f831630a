// The graphs that libllama gives a GPU have the runs of nodes that llama.cpp 1.0.0's GPU backends fuse, and stay on the
// device. Those backends match operators one by one, views included.
#include "support/architectures.h"

#include "support/devices.h"

using Nodes = std::vector<ggml_tensor>;

// The nodes of one ubatch, on a simulated GPU.
static Nodes nodes_of(const Blueprint & blueprint, const std::vector<Run> & runs, bool is_unified = true) {
    static int n_models = 0;
    const auto model = load_on({test_devices()[0]}, blueprint.write("model " + std::to_string(n_models++)));
    Nodes nodes;
    const auto context = start(model.get(), [&](auto & params) {
        params.kv_unified = is_unified;
        params.cb_eval_user_data = &nodes;
        params.cb_eval = [](ggml_tensor * node, bool is_asked, void * nodes) {
            if (is_asked) static_cast<Nodes *>(nodes)->push_back(*node);
            return !is_asked;
        };
    });
    CHECK(process(context, runs) == 0);
    return nodes;
}

static void expect_runs(const Blueprint & blueprint, const std::vector<std::string> & wanted) {
    for (const int n_tokens : {1, 12}) {
        std::string operators = " ";
        for (const ggml_tensor & node : nodes_of(blueprint, {{0, 0, n_tokens}})) operators += ggml_op_name(node.op) + std::string(" ");
        for (const std::string & run : wanted) {
            if (operators.find(" " + run + " ") == operators.npos) throw Failure{"no " + run + " in" + operators};
        }
    }
}

static Blueprint blueprint(const std::string & name, const Settings & settings = {}, const std::string & without = "bias$") {
    Blueprint found = blueprints().at(name);
    found.settings = found.settings + settings;
    found.without += "|" + without;
    return found;
}

const std::string NORMALIZED = " RESHAPE SUM_ROWS CLAMP DIV RESHAPE";

static void dense_models() {
    // With one KV head the keys already have the shape of the KV cache's rows.
    for (const int n_head_kv : {1, 2}) {
        const Settings heads{{".attention.head_count_kv", n_head_kv}};
        expect_runs(blueprint("llama", heads), {"RMS_NORM MUL", "ROPE VIEW SET_ROWS", "MUL_MAT MUL_MAT GLU", "MUL_MAT ADD"});
        expect_runs(blueprint("qwen3", heads), {"RMS_NORM MUL ROPE VIEW SET_ROWS"});
    }
    expect_runs(blueprint("gpt2", {}, "^$"), {"NORM MUL ADD"});
    expect_runs(blueprint("gemma2"), {"RMS_NORM MUL ADD", "SCALE UNARY SCALE"});
}

static void biases() {
    expect_runs(blueprint("qwen2", {}, "^$"), {"MUL_MAT ADD MUL_MAT ADD MUL_MAT ADD"});
    expect_runs(blueprint("gpt-oss", {}, "^$"), {"MUL_MAT_ID ADD_ID MUL_MAT_ID ADD_ID GLU"});
}

static void experts() {
    const std::string softmax = "SOFT_MAX RESHAPE ARGSORT VIEW GET_ROWS";
    expect_runs(blueprint("qwen3moe"), {softmax + NORMALIZED, "MUL_MAT_ID MUL_MAT_ID GLU", "MUL VIEW VIEW ADD"});
    expect_runs(blueprint("deepseek2", {{".expert_gating_func", 1}, {".expert_weights_norm", false}}), {softmax + " SCALE"});
    expect_runs(blueprint("deepseek2", {}, "^$"), {"UNARY RESHAPE ADD ARGSORT VIEW GET_ROWS" + NORMALIZED + " SCALE"});
    expect_runs(blueprint("gpt-oss", {}, "^$"), {"ARGSORT VIEW GET_ROWS RESHAPE SOFT_MAX RESHAPE"});
    const Settings groups{{".expert_count", 12}, {".expert_group_count", 4}, {".expert_group_used_count", 2}};
    expect_runs(blueprint("deepseek2", groups, "^$"), {
        "UNARY RESHAPE ADD RESHAPE RESHAPE ARGSORT VIEW GET_ROWS RESHAPE SUM_ROWS RESHAPE ARGSORT VIEW GET_ROWS FILL SET_ROWS "
        "RESHAPE ARGSORT VIEW GET_ROWS" + NORMALIZED,
    });
}

static void recurrent_models() {
    expect_runs(blueprint("mamba2", {}, "^$"), {"SSM_CONV ADD UNARY"});
    expect_runs(blueprint("qwen35", {}, "conv1d.bias"), {"SSM_CONV UNARY", "RMS_NORM SCALE"});
}

// Of llama.cpp's backends only CUDA and Metal take the row lists of ggml_flash_attn_ext_rows.
static void attention_stays_on_a_device_without_row_lists() {
    const auto count_lists = [](bool is_unified) {
        int n_attention = 0, n_lists = 0;
        // Neither the cells of a unified KV cache nor the KV-cache streams 0 and 2 are contiguous.
        for (const ggml_tensor & node : nodes_of(blueprint("llama"), {{0, 0, 4}, {2, 0, 4, 1}}, is_unified)) {
            if (node.op != GGML_OP_FLASH_ATTN_EXT) continue;
            n_attention++;
            n_lists += node.src[5] != nullptr;
        }
        CHECK(n_attention > 0);
        return n_lists;
    };
    CHECK(count_lists(true) > 0 && count_lists(false) > 0);

    // `supports_op` is the tenth function of a device.
    using Supports = bool (*)(ggml_backend_dev_t, const ggml_tensor *);
    Supports & supports_op = reinterpret_cast<Supports *>(test_devices()[0])[9];
    const Supports original = supports_op;
    supports_op = [](ggml_backend_dev_t, const ggml_tensor * node) { return node->op != GGML_OP_FLASH_ATTN_EXT || !node->src[5]; };
    const int n_lists = count_lists(true) + count_lists(false);
    supports_op = original;
    CHECK(n_lists == 0);
}

int main(int argc, char ** argv) {
    return run_tests({
        {"dense models", dense_models},
        {"biases", biases},
        {"experts", experts},
        {"recurrent models", recurrent_models},
        {"row lists", attention_stays_on_a_device_without_row_lists},
    }, argc, argv);
}
