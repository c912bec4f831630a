// The C functions that 1.0.0 no longer has, in terms of those that it has.

#include <cxxabi.h>

#include <cstdint>
#include <exception>

#include "engine.h"

extern "C" {

void llama_free_model(llama_model * model) { llama_model_free(model); }
int32_t llama_n_ctx_train(const llama_model * model) { return llama_model_n_ctx_train(model); }
int32_t llama_n_embd(const llama_model * model) { return llama_model_n_embd(model); }
int32_t llama_n_layer(const llama_model * model) { return llama_model_n_layer(model); }
int32_t llama_n_head(const llama_model * model) { return llama_model_n_head(model); }

int32_t llama_n_vocab(const llama_vocab * vocab) { return llama_vocab_n_tokens(vocab); }
bool llama_add_bos_token(const llama_vocab * vocab) { return llama_vocab_get_add_bos(vocab); }
bool llama_add_eos_token(const llama_vocab * vocab) { return llama_vocab_get_add_eos(vocab); }
const char * llama_token_get_text(const llama_vocab * vocab, llama_token token) { return llama_vocab_get_text(vocab, token); }
float llama_token_get_score(const llama_vocab * vocab, llama_token token) { return llama_vocab_get_score(vocab, token); }
llama_token_attr llama_token_get_attr(const llama_vocab * vocab, llama_token token) { return llama_vocab_get_attr(vocab, token); }
bool llama_token_is_eog(const llama_vocab * vocab, llama_token token) { return llama_vocab_is_eog(vocab, token); }
bool llama_token_is_control(const llama_vocab * vocab, llama_token token) { return llama_vocab_is_control(vocab, token); }
llama_token llama_token_bos(const llama_vocab * vocab) { return llama_vocab_bos(vocab); }
llama_token llama_token_cls(const llama_vocab * vocab) { return llama_vocab_bos(vocab); }
llama_token llama_vocab_cls(const llama_vocab * vocab) { return llama_vocab_bos(vocab); }
llama_token llama_token_eos(const llama_vocab * vocab) { return llama_vocab_eos(vocab); }
llama_token llama_token_eot(const llama_vocab * vocab) { return llama_vocab_eot(vocab); }
llama_token llama_token_sep(const llama_vocab * vocab) { return llama_vocab_sep(vocab); }
llama_token llama_token_nl(const llama_vocab * vocab) { return llama_vocab_nl(vocab); }
llama_token llama_token_pad(const llama_vocab * vocab) { return llama_vocab_pad(vocab); }
llama_token llama_token_fim_pre(const llama_vocab * vocab) { return llama_vocab_fim_pre(vocab); }
llama_token llama_token_fim_suf(const llama_vocab * vocab) { return llama_vocab_fim_suf(vocab); }
llama_token llama_token_fim_mid(const llama_vocab * vocab) { return llama_vocab_fim_mid(vocab); }
llama_token llama_token_fim_pad(const llama_vocab * vocab) { return llama_vocab_fim_pad(vocab); }
llama_token llama_token_fim_rep(const llama_vocab * vocab) { return llama_vocab_fim_rep(vocab); }
llama_token llama_token_fim_sep(const llama_vocab * vocab) { return llama_vocab_fim_sep(vocab); }

int32_t llama_apply_adapter_cvec(llama_context * context, const float * data, size_t len, int32_t n_embd, int32_t first, int32_t last) {
    return llama_set_adapter_cvec(context, data, len, n_embd, first, last);
}

// It made a throwaway batch use every expert, to page their weights in. No result depends on it.
void llama_set_warmup(llama_context *, bool) {}

// These two were given no size, and trusted the caller's buffer.
size_t llama_copy_state_data(llama_context * context, uint8_t * to) {
    return llama_state_get_data(context, to, llama_state_get_size(context));
}
size_t llama_set_state_data(llama_context * context, const uint8_t * from) {
    return llama_state_set_data(context, from, PTRDIFF_MAX - reinterpret_cast<uintptr_t>(from));
}
size_t llama_get_state_size(llama_context * context) { return llama_state_get_size(context); }
bool llama_load_session_file(llama_context * context, const char * path, llama_token * tokens, size_t capacity, size_t * n_tokens) {
    return llama_state_load_file(context, path, tokens, capacity, n_tokens);
}
bool llama_save_session_file(llama_context * context, const char * path, const llama_token * tokens, size_t n_tokens) {
    return llama_state_save_file(context, path, tokens, n_tokens);
}

llama_memory_t llama_get_kv_self(llama_context * context) { return llama_get_memory(context); }
void llama_kv_self_clear(llama_context * context) { llama_memory_clear(llama_get_memory(context), true); }
bool llama_kv_self_can_shift(const llama_context * context) { return llama_memory_can_shift(llama_get_memory(context)); }
bool llama_kv_self_seq_rm(llama_context * context, llama_seq_id seq_id, llama_pos p0, llama_pos p1) {
    return llama_memory_seq_rm(llama_get_memory(context), seq_id, p0, p1);
}
void llama_kv_self_seq_cp(llama_context * context, llama_seq_id from, llama_seq_id to, llama_pos p0, llama_pos p1) {
    llama_memory_seq_cp(llama_get_memory(context), from, to, p0, p1);
}
void llama_kv_self_seq_keep(llama_context * context, llama_seq_id seq_id) {
    llama_memory_seq_keep(llama_get_memory(context), seq_id);
}
void llama_kv_self_seq_add(llama_context * context, llama_seq_id seq_id, llama_pos p0, llama_pos p1, llama_pos delta) {
    llama_memory_seq_add(llama_get_memory(context), seq_id, p0, p1, delta);
}
void llama_kv_self_seq_div(llama_context * context, llama_seq_id seq_id, llama_pos p0, llama_pos p1, int divisor) {
    llama_memory_seq_div(llama_get_memory(context), seq_id, p0, p1, divisor);
}
llama_pos llama_kv_self_seq_pos_min(llama_context * context, llama_seq_id seq_id) {
    return llama_memory_seq_pos_min(llama_get_memory(context), seq_id);
}
llama_pos llama_kv_self_seq_pos_max(llama_context * context, llama_seq_id seq_id) {
    return llama_memory_seq_pos_max(llama_get_memory(context), seq_id);
}
int32_t llama_kv_self_n_tokens(llama_context * context) {
    int32_t n_tokens = 0;
    for (uint32_t seq_id = 0; seq_id < llama_n_seq_max(context); seq_id++) {
        const llama_pos first = llama_kv_self_seq_pos_min(context, seq_id);
        if (first >= 0) n_tokens += llama_kv_self_seq_pos_max(context, seq_id) - first + 1;
    }
    return n_tokens;
}
int32_t llama_kv_self_used_cells(llama_context * context) { return llama_kv_self_n_tokens(context); }
// The KV cache needs no defragmenting, and the next batch applies any K-shift.
void llama_kv_self_defrag(llama_context *) {}
void llama_kv_self_update(llama_context *) {}

// A manylinux build links this part of a newer libstdc++ into libggml, and the package's other libraries take it from there.
[[noreturn]] void guanaco_call_terminate(void * exception) noexcept asm("__cxa_call_terminate");
void guanaco_call_terminate(void * exception) noexcept {
    if (exception) __cxxabiv1::__cxa_begin_catch(exception);
    std::terminate();
}

int ggml_cpu_has_nnpa() { return 0; }
double ggml_type_sizef(ggml_type type) { return double(ggml_type_size(type)) / ggml_blck_size(type); }
ggml_tensor * ggml_add1(ggml_context * context, ggml_tensor * a, ggml_tensor * b) { return ggml_add(context, a, b); }
ggml_tensor * ggml_add1_inplace(ggml_context * context, ggml_tensor * a, ggml_tensor * b) { return ggml_add_inplace(context, a, b); }
void ggml_mul_mat_set_prec(ggml_tensor * node, ggml_prec prec) { ggml_prec_set_acc(node, prec); }
void ggml_flash_attn_ext_set_prec(ggml_tensor * node, ggml_prec prec) { ggml_prec_set_acc(node, prec); }
ggml_tensor * ggml_upscale_ext(ggml_context * context, ggml_tensor * a, int ne0, int ne1, int ne2, int ne3, ggml_scale_mode mode) {
    return ggml_interpolate(context, a, ne0, ne1, ne2, ne3, mode);
}
ggml_tensor * ggml_rope_custom(ggml_context * context, ggml_tensor * a, ggml_tensor * positions, int n_dims, int mode,
                               int n_ctx_orig, float base, float scale, float ext, float attn, float fast, float slow) {
    return ggml_rope_ext(context, a, positions, nullptr, n_dims, mode, n_ctx_orig, base, scale, ext, attn, fast, slow);
}
ggml_tensor * ggml_rope_custom_inplace(ggml_context * context, ggml_tensor * a, ggml_tensor * positions, int n_dims, int mode,
                                       int n_ctx_orig, float base, float scale, float ext, float attn, float fast, float slow) {
    return ggml_rope_ext_inplace(context, a, positions, nullptr, n_dims, mode, n_ctx_orig, base, scale, ext, attn, fast, slow);
}

}
