// From plain C: NULL objects and values out of range give an error or a default, and no crash.
#undef NDEBUG
#include <assert.h>
#include <llama.h>
#include <string.h>

static void count_errors(enum ggml_log_level level, const char * text, void * count) {
    *(int *) count += level == GGML_LOG_LEVEL_ERROR && strncmp(text, "llama_", 6) == 0;
}

int main(void) {
    int n_errors = 0;
    llama_log_set(count_errors, &n_errors);
    llama_backend_init();

    assert(!llama_model_load_from_file(NULL, llama_model_default_params()) && n_errors == 1);
    assert(!llama_model_load_from_file_ptr(NULL, llama_model_default_params()));
    assert(!llama_model_load_from_splits(NULL, 2, llama_model_default_params()));
    assert(!llama_model_init_from_user(NULL, NULL, NULL, llama_model_default_params()));
    assert(!llama_init_from_model(NULL, llama_context_default_params()));
    assert(!llama_adapter_lora_init(NULL, "absent.gguf") && !llama_batch_ext_init(NULL));
    assert(llama_model_n_embd(NULL) == 0 && !llama_model_get_vocab(NULL) && !llama_model_chat_template(NULL, NULL));
    llama_model_free(NULL);
    llama_free(NULL);
    llama_adapter_lora_free(NULL);
    llama_batch_ext_free(NULL);

    llama_token token = 0;
    assert(llama_decode(NULL, llama_batch_get_one(&token, 1)) == -1 && llama_process(NULL, 7, NULL) == -1);
    assert(!llama_get_logits(NULL) && !llama_get_embeddings_ith(NULL, 0) && llama_n_ctx(NULL) == 0);
    assert(llama_get_sampled_token_ith(NULL, 0) == LLAMA_TOKEN_NULL && llama_state_get_size(NULL) == 0);
    assert(llama_memory_seq_pos_max(llama_get_memory(NULL), 0) == -1 && llama_memory_seq_rm(NULL, 0, -1, -1));
    assert(!llama_batch_init(-1, 0, 1).pos && !llama_batch_init(INT32_MAX, INT32_MAX, 1).embd);

    char text[32] = "old";
    assert(llama_model_meta_val_str(NULL, "general.name", text, sizeof text) == -1 && text[0] == '\0');
    assert(!llama_model_meta_key_str(99) && strcmp(llama_load_mode_name(99), "unknown") == 0);
    assert(llama_load_mode_from_str("fast") == LLAMA_LOAD_MODE_AUTO);
    assert(llama_split_path(text, sizeof text, "%s", 1, 4) == 22 && strcmp(text, "%s-00002-of-00004.gguf") == 0);
    assert(llama_split_prefix(text, sizeof text, "x-00002-of-00004.gguf", 1, 4) == 1 && strcmp(text, "x") == 0);
    assert(llama_split_prefix(text, sizeof text, "x-00002-of-00004.gguf", 0, 4) == 0 && llama_split_path(text, 8, "x", 0, 1) == 0);
    return 0;
}
