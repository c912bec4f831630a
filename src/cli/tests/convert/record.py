"""Writes recorded.json: what transformers computes for small seeded models. `outputs.rs` holds conversions against it.

Run it after adding a case, with torch and transformers 5 installed. The tests themselves need neither.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

N_RECORDED = 16
# These are in support.rs's tokenizers.
CLS, SEP, YES, NO = 1, 2, 262, 260
TEXT = [3 + i * 37 % 250 for i in range(40)]
PAIR = [CLS, *TEXT[:15], SEP, *TEXT[15:], SEP]

SIZES = {
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 16}
EXPERTS = DECODER | {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3, "residual_multiplier": 0.5, "logits_scaling": 2}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = DECODER | {"sliding_window": 8, "query_pre_attn_scalar": 24}
PHI = SIZES | {"num_key_value_heads": 1, "pad_token_id": 0, "eos_token_id": 0}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 4.0, 6.0, 8.0]}
QWEN35 = DECODER | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_theta": 500, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
VISION = {"hidden_size": 8, "intermediate_size": 8}
T5 = {"vocab_size": 272, "d_model": 32, "d_ff": 48, "d_kv": 4, "num_heads": 2, "num_layers": 2}


def case(kind, config, output="logits", fused=False):
    """`output` is "logits", "scores", "answer", or a pooling mode of Sentence Transformers."""
    return {"config": {"architectures": [kind]} | config, "output": output, "fused": fused}


CASES = {
    "llama": case("LlamaForCausalLM", DECODER),
    "llama_tied_with_biases": case(
        "LlamaForCausalLM", DECODER | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}
    ),
    "llama_base_class": case("LlamaModel", DECODER, "lasttoken"),
    "rope_linear": case("LlamaForCausalLM", DECODER | {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "rope_llama3": case("LlamaForCausalLM", DECODER | {"rope_theta": 500, "rope_scaling": LLAMA3}),
    "rope_theta_in_rope_scaling": case("LlamaForCausalLM", DECODER | {"rope_scaling": YARN | {"rope_theta": 50}}),
    "rope_yarn_beside_rope_parameters": case(
        "LlamaForCausalLM",
        DECODER | {"rope_scaling": YARN, "rope_parameters": {"rope_type": "default", "rope_theta": 10000}},
    ),
    "rope_yarn_with_its_own_ramp": case(
        "LlamaForCausalLM", DECODER | {"rope_parameters": YARN | {"beta_fast": 4, "beta_slow": 0.1, "truncate": False}}
    ),
    "rope_yarn_with_its_own_magnitude": case(
        "Qwen2ForCausalLM", DECODER | {"rope_scaling": YARN | {"attention_factor": 0.8}}
    ),
    "mistral": case("MistralForCausalLM", DECODER),
    "mixtral_with_its_defaults": case("MixtralForCausalLM", EXPERTS),
    "mixtral_fused": case("MixtralForCausalLM", EXPERTS, fused=True),
    "granite": case("GraniteForCausalLM", DECODER | GRANITE),
    "granite_moe": case("GraniteMoeForCausalLM", EXPERTS | GRANITE),
    "granite_moe_fused": case("GraniteMoeForCausalLM", EXPERTS | GRANITE, fused=True),
    "qwen2_bidirectional_embeddings": case("Qwen2ForCausalLM", DECODER | {"is_causal": False}, "mean"),
    "qwen3": case("Qwen3ForCausalLM", DECODER),
    "qwen3_embeddings": case("Qwen3ForCausalLM", DECODER, "lasttoken"),
    "qwen3_reranker": case("Qwen3ForCausalLM", DECODER | {"_name_or_path": "Qwen/Qwen3-Reranker-0.6B"}, "answer"),
    "qwen3_classifier": case("Qwen3ForSequenceClassification", DECODER | {"num_labels": 1}, "answer"),
    "qwen3_moe": case("Qwen3MoeForCausalLM", DECODER | QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe_fused": case("Qwen3MoeForCausalLM", DECODER | QWEN_EXPERTS | {"norm_topk_prob": True}, fused=True),
    "qwen35": case("Qwen3_5ForCausalLM", QWEN35),
    "qwen35_with_vision": case(
        "Qwen3_5ForConditionalGeneration",
        {"text_config": QWEN35, "vision_config": VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 32}},
    ),
    "qwen35_moe": case(
        "Qwen3_5MoeForCausalLM", QWEN35 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 24}, fused=True
    ),
    "gemma3": case(
        "Gemma3ForCausalLM",
        GEMMA | {"sliding_window_pattern": 2, "rope_local_base_freq": 50, "final_logit_softcapping": 2.0},
    ),
    "gemma3_with_vision": case(
        "Gemma3ForConditionalGeneration",
        {
            "text_config": GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8}},
            "vision_config": VISION | {"num_hidden_layers": 1, "num_attention_heads": 1},
        },
    ),
    "gemma3_with_rope_theta_by_layer_type": case(
        "Gemma3ForCausalLM",
        GEMMA
        | {
            "layer_types": ["full_attention", "sliding_attention"],
            "rope_parameters": {
                "full_attention": {"rope_type": "default", "rope_theta": 300},
                "sliding_attention": {"rope_type": "default", "rope_theta": 20},
            },
        },
    ),
    "phi3": case("Phi3ForCausalLM", PHI),
    "phi3_longrope_short": case(
        "Phi3ForCausalLM",
        PHI | {"partial_rotary_factor": 0.5, "rope_scaling": LONGROPE, "original_max_position_embeddings": 256},
    ),
    "phi3_longrope_long": case(
        "Phi3ForCausalLM",
        PHI | {"partial_rotary_factor": 0.5, "rope_scaling": LONGROPE, "original_max_position_embeddings": 16},
    ),
    "gpt2": case("GPT2LMHeadModel", {"vocab_size": 272, "n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 64}),
    "gpt_neox": case("GPTNeoXForCausalLM", SIZES),
    "gpt_neox_sequential": case(
        "GPTNeoXForCausalLM", SIZES | {"use_parallel_residual": False, "rotary_pct": 0.5, "rotary_emb_base": 50}
    ),
    "bert": case("BertModel", SIZES, "mean"),
    "bert_reranker": case("BertForSequenceClassification", SIZES | {"id2label": {"0": "LABEL_0"}}, "scores"),
    "xlm_roberta": case("XLMRobertaModel", SIZES | {"type_vocab_size": 1}, "cls"),
    "xlm_roberta_classifier": case(
        "XLMRobertaForSequenceClassification", SIZES | {"type_vocab_size": 1, "num_labels": 3}, "scores"
    ),
    "t5": case("T5ForConditionalGeneration", T5),
    "t5_gated": case(
        "T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu", "scale_decoder_outputs": False}
    ),
    "t5_encoder": case("T5EncoderModel", T5, "mean"),
}


def seeded(name, shape):
    """The same as `seeded` in support.rs."""
    x = np.arange(np.prod(shape), dtype=np.uint32) + np.uint32(zlib.adler32(name.encode()) * 7919 % 2**32)
    for _ in range(2):
        x = (x ^ (x >> 16)) * np.uint32(0x45D9F3B)
    values = (x >> 16).astype(np.float32) / 65536 * 0.6 - 0.3
    is_norm = len(shape) == 1 and name.endswith("weight")
    return (values + is_norm).astype(np.float32).reshape(shape)


def make(folder, config, fused):
    """Returns a seeded model, loaded from this config.json as it is, and the shapes in its checkpoint."""
    kind = getattr(transformers, config["architectures"][0])
    kind(kind.config_class(**json.loads(json.dumps(config)))).save_pretrained(folder, save_original_format=not fused)
    shapes = {name: list(tensor.shape) for name, tensor in sorted(load_file(folder / "model.safetensors").items())}
    save_file({name: seeded(name, shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"model_type": kind.config_class.model_type}))
    return kind.from_pretrained(folder), shapes


def compute(model, output):
    tokens = PAIR if output == "scores" and model.config.model_type == "bert" else TEXT
    ids = torch.tensor([tokens])
    if output == "logits":
        more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        return tokens, model(ids, **more).logits[0, -1]
    if output == "scores":
        is_second = [SEP in tokens[:at] for at in range(len(tokens))]
        return tokens, model(ids, token_type_ids=torch.tensor([is_second]).long()).logits[0]
    if output == "answer":
        logits = model(ids).logits[0]
        yes = (logits[0] if logits.dim() == 1 else logits[-1, YES] - logits[-1, NO]).sigmoid()
        return tokens, torch.stack([yes, 1 - yes])
    rows = (model if isinstance(model, transformers.T5EncoderModel) else model.base_model)(ids).last_hidden_state[0]
    return tokens, {"mean": rows.mean(0), "cls": rows[0], "lasttoken": rows[-1]}[output]


def main():
    # Cases share checkpoints and inputs, which are listed once.
    checkpoints = []
    inputs = []
    cases = []
    for name, given in CASES.items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            model, shapes = make(Path(folder), given["config"], given["fused"])
            tokens, values = compute(model, given["output"])
        for listed, entry in [(checkpoints, shapes), (inputs, tokens)]:
            if entry not in listed:
                listed.append(entry)
        cases.append(
            {
                "name": name,
                "config": given["config"],
                "checkpoint": checkpoints.index(shapes),
                "input": inputs.index(tokens),
                "output": given["output"],
                "expected": [float(f"{value:.5g}") for value in values[:N_RECORDED]],
            }
        )
    parts = [f'"transformers": "{transformers.__version__}"']
    for key, entries in [("cases", cases), ("inputs", inputs), ("checkpoints", checkpoints)]:
        lines = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries)
        parts.append(f'"{key}": [\n{lines}\n]')
    Path(__file__).with_name("recorded.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    main()
