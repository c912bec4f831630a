// Streams a model's answer to one prompt.
//
//     cc generate.c -I DIST/include -L DIST/lib -lllama -lggml -o generate
//     ./generate MODEL.gguf [PROMPT]
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ANSWER = 256 };

static void require(bool condition, const char * complaint) {
    if (condition) return;
    fprintf(stderr, "generate: %s\n", complaint);
    exit(1);
}

static void log_problems(enum ggml_log_level level, const char * text, void * stream) {
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) fputs(text, stream);
}

// The prompt as the user's turn of a chat, or as it is if the model has no template that the library knows.
static char * format_prompt(const struct llama_model * model, const char * prompt) {
    const char * template = llama_model_chat_template(model, NULL);
    const llama_chat_message turn = {"user", prompt};
    const int length = template ? llama_chat_apply_template(template, &turn, 1, true, NULL, 0) : -1;
    char * text = calloc(length < 0 ? strlen(prompt) + 1 : (size_t) length + 1, 1);
    require(text, "out of memory");
    if (length < 0) return strcpy(text, prompt);
    llama_chat_apply_template(template, &turn, 1, true, text, length);
    return text;
}

int main(int argc, char ** argv) {
    require(argc == 2 || argc == 3, "usage: generate MODEL.gguf [PROMPT]");
    llama_log_set(log_problems, stderr);
    llama_backend_init();
    struct llama_model * model = llama_model_load_from_file(argv[1], llama_model_default_params());
    require(model, "cannot load the model");
    const struct llama_vocab * vocab = llama_model_get_vocab(model);

    // Without a buffer, llama_tokenize returns minus the number of tokens.
    char * text = format_prompt(model, argc == 3 ? argv[2] : "Why do llamas hum?");
    const int n_prompt = -llama_tokenize(vocab, text, strlen(text), NULL, 0, true, true);
    require(n_prompt > 0, "the prompt has no tokens");
    llama_token * prompt = malloc(n_prompt * sizeof *prompt);
    require(prompt, "out of memory");
    llama_tokenize(vocab, text, strlen(text), prompt, n_prompt, true, true);

    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = n_prompt + MAX_ANSWER;
    params.no_perf = false;
    struct llama_context * context = llama_init_from_model(model, params);
    require(context, "cannot make a context");
    struct llama_sampler * sampler = llama_sampler_init_greedy();

    llama_token token;
    llama_batch batch = llama_batch_get_one(prompt, n_prompt);
    for (int count = 0; count < MAX_ANSWER; count++) {
        require(llama_decode(context, batch) == 0, "cannot decode");
        token = llama_sampler_sample(sampler, context, -1);
        if (token == LLAMA_TOKEN_NULL || llama_vocab_is_eog(vocab, token)) break;
        char piece[1024];
        const int length = llama_token_to_piece(vocab, token, piece, sizeof piece, 0, false);
        fwrite(piece, 1, length > 0 ? length : 0, stdout);
        fflush(stdout);
        batch = llama_batch_get_one(&token, 1);
    }

    const struct llama_perf_context_data perf = llama_perf_context(context);
    printf("\n\n");
    if (perf.t_p_eval_ms > 0) printf("prompt: %d tokens, %.1f tokens/s\n", perf.n_p_eval, 1e3 * perf.n_p_eval / perf.t_p_eval_ms);
    if (perf.t_eval_ms > 0) printf("answer: %d tokens, %.1f tokens/s\n", perf.n_eval, 1e3 * perf.n_eval / perf.t_eval_ms);

    llama_sampler_free(sampler);
    llama_free(context);
    llama_model_free(model);
    free(prompt);
    free(text);
}
