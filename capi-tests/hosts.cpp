// Calls from awkward places: a small stack, a thread that is ending, and a process that is exiting.
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "support/runs.h"
#include "support/vocabularies.h"

static float sum_by_ggml() {
    const ggml_context_ptr context(ggml_init({1 << 20, nullptr, false}));
    ggml_tensor * ones = ggml_set_f32(ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, 256, 256), 1);
    ggml_tensor * sum = ggml_add(context.get(), ones, ones);
    ggml_cgraph * graph = ggml_new_graph(context.get());
    ggml_build_forward_expand(graph, sum);
    CHECK(ggml_graph_compute_with_ctx(context.get(), graph, 2) == GGML_STATUS_SUCCESS);
    return ggml_get_f32_1d(sum, 0);
}

// Uses each part of the libraries that has threads, tables that are made on first use, or recursion.
static Floats use_everything(int n_layers) {
    Floats results{sum_by_ggml()};
    for (const char * family : {"gpt2", "llama", "bert", "t5", "plamo2"}) {
        write_gguf("vocabulary.gguf", vocabulary(family), {});
        llama_model_params params = llama_model_default_params();
        params.vocab_only = true;
        const auto model = load("vocabulary.gguf", params);
        const llama_vocab * vocab = llama_model_get_vocab(model.get());
        results.push_back(llama_tokenize(vocab, "ab a<think>", 11, nullptr, 0, true, true));
        const char * trigger = "(a)(?!b)";
        const llama_sampler_ptr grammar(llama_sampler_init_grammar_lazy_patterns(vocab, "root ::= .*", "root", &trigger, 1, nullptr, 0));
        CHECK(grammar);
        llama_sampler_accept(grammar.get(), 5);
    }

    const std::string path = Blueprint{"llama", {{".block_count", n_layers}, {".embedding_length", 32}, {".feed_forward_length", 32}}}.write(std::to_string(n_layers) + "-layers");
    llama_model_quantize_params quantizing = llama_model_quantize_default_params();
    quantizing.ftype = LLAMA_FTYPE_MOSTLY_Q4_0, quantizing.nthread = 2;
    CHECK(llama_model_quantize(path.c_str(), "quantized.gguf", &quantizing) == 0);
    std::string pattern = R"(blk\.(0)";
    for (int layer = 1; layer < n_layers; layer++) pattern += "|" + std::to_string(layer);
    pattern += R"()\.ffn_up)";
    const llama_model_tensor_buft_override overrides[] = {{pattern.c_str(), ggml_backend_cpu_buffer_type()}, {}};
    llama_model_params loading = llama_model_default_params();
    loading.tensor_buft_overrides = overrides;
    const auto model = load("quantized.gguf", loading);
    const auto context = start(model.get(), [](auto & params) { params.n_ctx = 256, params.n_seq_max = 1, params.n_ubatch = 32; });
    results = results + decode(context, {{0, 0, 17}});
    results = results + decode(context, {{0, 17, 18}});
    CHECK(llama_state_save_file(context.get(), "state", nullptr, 0));
    CHECK(!load("missing.gguf") && logged("missing.gguf"));
    return results;
}

static const Floats & expected() {
    static const Floats results = use_everything(2);
    return results;
}

static bool works() {
    try {
        return use_everything(2) == expected();
    } catch (const Failure & failure) {
        fprintf(stderr, "%s\n", failure.what.c_str());
        return false;
    }
}

// Threads have 128 KiB with musl, and often little more in a server.
static void on_a_small_stack() {
    expected();
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    CHECK(pthread_attr_setstacksize(&attributes, 128 << 10) == 0);
    // The deepest model that loads has the longest chain of nodes.
    const auto work = [](void * worked) { return *static_cast<bool *>(worked) = works() && !use_everything(512).empty(), worked; };
    bool worked = false;
    pthread_t thread;
    CHECK(pthread_create(&thread, &attributes, work, &worked) == 0);
    pthread_join(thread, nullptr);
    pthread_attr_destroy(&attributes);
    CHECK(worked);
}

static int n_worked;

struct WorksWhenDestroyed {
    ~WorksWhenDestroyed() { n_worked += works(); }
};

static void while_a_thread_ends() {
    expected();
    n_worked = 0;
    pthread_key_t key;
    CHECK(pthread_key_create(&key, [](void *) { n_worked += works(); }) == 0);
    std::thread([key] {
        // It is made before the libraries' thread-locals, and so destroyed after them.
        thread_local WorksWhenDestroyed last;
        pthread_setspecific(key, &last);
        n_worked += works();
    }).join();
    pthread_key_delete(key);
    CHECK(n_worked == 3);
}

static void while_the_process_exits() {
    expected();
    const pid_t child = fork();
    if (child == 0) {
        n_worked = 0;
        atexit([] { _exit(n_worked == 3 ? 0 : 1); });
        static WorksWhenDestroyed destroyed_at_exit;
        static const llama_model_ptr model = load(Blueprint().write("plain"));
        static const llama_context_ptr context = start(model.get());
        static const Floats logits = decode(context, {{0, 0, 24}});
        atexit([] { n_worked += decode(context, {{1, 0, 24}}) == logits; });
        n_worked += works();
        exit(1);
    }
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(int argc, char ** argv) {
    return run_tests({
        {"on a small stack", on_a_small_stack},
        {"while a thread ends", while_a_thread_ends},
        {"while the process exits", while_the_process_exits},
    }, argc, argv);
}
