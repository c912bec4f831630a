// An app of another release, whose structs are in release.h. It prints what libllama has made of its settings.
#include <stdio.h>
#include <stdlib.h>

#include "release.h"

struct llama_model_params llama_model_default_params(void);
struct llama_context_params llama_context_default_params(void);
void * llama_load_model_from_file(const char * path, struct llama_model_params params);
void * llama_new_context_with_model(void * model, struct llama_context_params params);
const char * llama_print_system_info(void);
int llama_n_ctx(void * context), llama_n_threads_batch(void * context), llama_pooling_type(void * context);
void * ggml_backend_load(const char * path);
void ggml_graph_plan(void);

struct token { int id; float logit, p; };
struct tokens { struct token * data; size_t size; int64_t selected; _Bool sorted; };
void llama_sampler_accept(void * sampler, int token), llama_sampler_apply(void * sampler, struct tokens * tokens);
#ifdef PENALTIES_TAKE_N_VOCAB
void * llama_sampler_init_penalties(int n_vocab, int last_n, float repeat, float frequency, float presence);
#define PENALTIES(...) llama_sampler_init_penalties(259, __VA_ARGS__)
#else
void * llama_sampler_init_penalties(int last_n, float repeat, float frequency, float presence);
#define PENALTIES llama_sampler_init_penalties
#endif

#ifdef __x86_64__
// The same function, with the hidden pointer to its result spelled out.
void perf_context_into(void * result, void * context) __asm__("llama_perf_context");
#endif

int main(int argc, char ** argv) {
#ifdef CHANGED_IMPORT
    ggml_graph_plan();
#endif
    struct llama_model_params model_params = llama_model_default_params();
    model_params.n_gpu_layers = 0;
    void * model = llama_load_model_from_file(argv[1], model_params);
    struct llama_context_params params = llama_context_default_params();
    if (!model || !model_params.use_extra_bufts || params.n_batch != 2048 || !params.offload_kqv) return 2;
    params.n_ctx = 768;
    params.n_threads_batch = 3;
    params.pooling_type = 3;
    params.cb_eval = getenv("MOCK_CB_EVAL") ? (uint64_t) abort : 0;
    void * context = llama_new_context_with_model(model, params);
    if (!context) return 3;

#ifdef __x86_64__
    struct { struct llama_perf_context_data data; uint64_t after; } perf = {.after = 7};
    perf_context_into(&perf.data, context);
    if (perf.after != 7) return 4;
#endif

    // Only the last token is penalized.
    void * penalties = PENALTIES(1, 2.0f, 0.0f, 0.0f);
    llama_sampler_accept(penalties, 0);
    llama_sampler_accept(penalties, 1);
    struct token tokens[] = {{0, 8.0f, 0}, {1, 8.0f, 0}};
    llama_sampler_apply(penalties, &(struct tokens){tokens, 2, -1, 0});

    if (argc > 2 && ggml_backend_load(argv[2])) return 5;
    printf("%.7s %d %d %d %g %g\n", llama_print_system_info(), llama_n_ctx(context), llama_n_threads_batch(context),
           llama_pooling_type(context), tokens[0].logit, tokens[1].logit);
}
