//! The matrices that are never quantized: they are tiny, or fragile, or read by operators that take only floats.

/// Parts of names, divided by spaces. `^` marks the start of a name.
const ALWAYS_EXEMPT: &str = "_norm.weight ^position_embd.weight ^token_types.weight attn_rel_b.weight \
    ffn_gate_inp.weight ffn_gate_tid2eid.weight engram_gate.weight altup laurel per_layer_model_proj \
    indexer.k_proj.weight indexer.q_proj.weight \
    ssm_conv1d shortconv.conv.weight conv2d_spatial.weight conv_dw ^a.conv1d. \
    time_mix_first.weight time_mix_lerp_fused.weight time_mix_decay_w1.weight time_mix_decay_w2.weight \
    time_mix_w0.weight time_mix_w1.weight time_mix_w2.weight time_mix_v0.weight time_mix_v1.weight time_mix_v2.weight \
    time_mix_a0.weight time_mix_a1.weight time_mix_a2.weight time_mix_g1.weight time_mix_g2.weight \
    .position_embd .rel_pos .patch_embd .patch_merger sam.pos_embd sam.neck. sam.net_ \
    ^a.gen.wav.quant. a.rvq.codebook mm.a.code_embd";

fn exempt_in(architecture: &str) -> &'static str {
    match architecture {
        "glm5-next" => {
            "hc_ indexer.attn_q_b indexer.attn_k indexer.proj indexer_compressor_gate indexer_compressor_ape \
            ssm_f_a.weight ssm_f_b.weight ssm_g_a.weight ssm_g_b.weight ssm_beta.weight \
            attn_kv_a_mqa.weight attn_k_b.weight attn_v_b.weight"
        }
        "inkling2" | "inkling2_loop" => "_conv.weight _clip.weight _res_query.weight attn_rel_bias.weight .loop_",
        "kimi-k31" => "indexer.attn_q_b indexer.attn_k indexer.proj",
        "limite" => "attn_gate.weight attn_ve_gate.weight mudd_",
        "metis16" => "^depth_mem_ ^cont_ stream_embd attn_pass_lora ffn_exp_embd hc_",
        "vllm-decision2" => "^decision.",
        "xing4_0" => "hc_",
        "zaya1" => "ffn_router_ cca_conv_grp",
        _ => "",
    }
}

pub fn is_exempt(architecture: &str, name: &str) -> bool {
    let mut parts = ALWAYS_EXEMPT.split_whitespace().chain(exempt_in(architecture).split_whitespace());
    !name.ends_with("weight")
        || parts.any(|part| part.strip_prefix('^').map_or(name.contains(part), |start| name.starts_with(start)))
}
