"""Continues a text, with nothing but ctypes.

pip install .
python examples/generate.py MODEL.gguf "Once upon a time"
"""

import os
import sys
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_float,
    c_int32,
    c_size_t,
    c_uint32,
    c_void_p,
    create_string_buffer,
)
from typing import Any

import guanaco

MAX_ANSWER = 64


def fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


# These three are passed by value, so they repeat llama.h field for field.
class ModelParams(Structure):
    _fields_ = fields(
        (c_void_p, "devices tensor_buft_overrides"),
        (c_int32, "n_gpu_layers split_mode load_mode lazy_mode main_gpu"),
        (c_void_p, "tensor_split progress_callback progress_callback_user_data kv_overrides"),
        (c_bool, "vocab_only check_tensors use_extra_bufts no_host no_alloc load_mtp"),
    )


class ContextParams(Structure):
    _fields_ = fields(
        (c_uint32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_outputs_max n_outputs_max_per_seq"),
        (c_int32, "n_threads n_threads_batch ctx_type rope_scaling_type pooling_type attention_type flash_attn_type"),
        (c_float, "rope_freq_base rope_freq_scale yarn_ext_factor yarn_attn_factor yarn_beta_fast yarn_beta_slow"),
        (c_uint32, "yarn_orig_ctx"),
        (c_void_p, "cb_eval cb_eval_user_data"),
        (c_int32, "type_k type_v"),
        (c_size_t, "moe_cache_size"),
        (c_float, "moe_cache_cpu_share"),
        (c_void_p, "abort_callback abort_callback_data"),
        (c_bool, "embeddings offload_kqv no_perf op_offload swa_full kv_unified"),
        (c_void_p, "samplers"),
        (c_size_t, "n_samplers"),
        (c_void_p, "ctx_other"),
    )


class Batch(Structure):
    _fields_ = fields((c_int32, "n_tokens"), (c_void_p, "token embd pos n_seq_id seq_id logits"))


llama = guanaco.load()
for name, (result, *arguments) in dict[str, list[Any]](
    llama_model_default_params=[ModelParams],
    llama_model_load_from_file=[c_void_p, c_char_p, ModelParams],
    llama_model_get_vocab=[c_void_p, c_void_p],
    llama_context_default_params=[ContextParams],
    llama_init_from_model=[c_void_p, c_void_p, ContextParams],
    llama_tokenize=[c_int32, c_void_p, c_char_p, c_int32, POINTER(c_int32), c_int32, c_bool, c_bool],
    llama_token_to_piece=[c_int32, c_void_p, c_int32, c_char_p, c_int32, c_int32, c_bool],
    llama_vocab_is_eog=[c_bool, c_void_p, c_int32],
    llama_batch_get_one=[Batch, POINTER(c_int32), c_int32],
    llama_decode=[c_int32, c_void_p, Batch],
    llama_sampler_init_greedy=[c_void_p],
    llama_sampler_sample=[c_int32, c_void_p, c_void_p, c_int32],
    llama_sampler_free=[None, c_void_p],
    llama_free=[None, c_void_p],
    llama_model_free=[None, c_void_p],
).items():
    getattr(llama, name).restype, getattr(llama, name).argtypes = result, arguments


def generate(path: bytes, prompt: bytes) -> None:
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
    if not model:
        sys.exit("cannot load the model")
    vocab = llama.llama_model_get_vocab(model)

    # Without a buffer, llama_tokenize returns minus the number of tokens.
    count = -llama.llama_tokenize(vocab, prompt, len(prompt), None, 0, True, False)
    if not 0 < count < 2**31:
        sys.exit("the prompt has no tokens")
    tokens = (c_int32 * count)()
    llama.llama_tokenize(vocab, prompt, len(prompt), tokens, count, True, False)

    params = llama.llama_context_default_params()
    params.n_ctx = params.n_batch = count + MAX_ANSWER
    context = llama.llama_init_from_model(model, params)
    sampler = llama.llama_sampler_init_greedy()
    piece = create_string_buffer(1024)
    for _ in range(MAX_ANSWER):
        if llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(tokens))):
            sys.exit("cannot decode")
        token = llama.llama_sampler_sample(sampler, context, -1)
        if llama.llama_vocab_is_eog(vocab, token):
            break
        length = llama.llama_token_to_piece(vocab, token, piece, len(piece), 0, False)
        # A token may end inside a character, so write bytes.
        sys.stdout.buffer.write(piece.raw[: max(length, 0)])
        sys.stdout.flush()
        tokens = (c_int32 * 1)(token)
    print()

    llama.llama_sampler_free(sampler)
    llama.llama_free(context)
    llama.llama_model_free(model)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: generate.py MODEL.gguf PROMPT")
    generate(os.fsencode(sys.argv[1]), os.fsencode(sys.argv[2]))
