//! Every pre-tokenizer, by name.

use super::stages::*;
use super::{Alphabet, PreFlags, PreTokenizer};

macro_rules! table {
    ($($names:literal => $alphabet:ident [$($stage:ident),+] $($flag:ident)*;)+) => {
        &[$(PreTokenizer {
            names: $names,
            stages: &[$($stage),+],
            alphabet: Alphabet::$alphabet,
            flags: PreFlags::empty()$(.union(PreFlags::$flag))*,
        }),+]
    };
}

pub static ALL: &[PreTokenizer] = table! {
    "default" => Bytes [punctuation_runs_but_backtick, gpt2, numbers, three_digits] CLEAN_SPACES;
    "falcon" => Bytes [punctuation_runs, gpt2, three_digits] CLEAN_SPACES;
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum modern-bert" => Bytes [gpt2] CLEAN_SPACES;
    "jina-es jina-de jina-v2-es jina-v2-de" => Bytes [gpt2] CLEAN_SPACES;
    "jina-v1-en jina-v2-code roberta-bpe" => Bytes [gpt2] CLEAN_SPACES ADD_SEP;
    "exaone4 trillion granite-docling" => Bytes [gpt2];
    "starcoder refact codeshell exaone minerva-7b" => Bytes [each_number, gpt2] CLEAN_SPACES;
    "smollm command-r mellum2" => Bytes [each_number, gpt2];
    "chameleon" => Bytes [chameleon_sentinels, chameleon_images, indentation, each_number, each_punctuation, gpt2] ADD_BOS;

    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano" => Bytes [llama3] IGNORE_MERGES ADD_BOS CLEAN_SPACES;
    "lfm2" => Bytes [llama3] IGNORE_MERGES ADD_BOS;
    "dbrx" => Bytes [llama3];
    "smaug-bpe" => Bytes [llama3] CLEAN_SPACES;
    "chatglm-bpe" => Bytes [llama3] NO_DEFAULT_BOS;
    "glm4 glm5" => Bytes [llama3] NO_DEFAULT_BOS IGNORE_MERGES;
    "jais-2" => Bytes [llama3, halving_spaces] CLEAN_SPACES;
    "minicpm5" => Bytes [three_numbers, llama3] IGNORE_MERGES;
    "k2-horizon" => Bytes [k2_horizon];
    "kimi-k2" => Bytes [kimi_k2];

    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge hunyuan solar-open grok-2" => Bytes [qwen2];
    "bailingmoe bailingmoe2 llada-moe" => Bytes [qwen2];
    "stablelm2 megrez" => Bytes [qwen2] CLEAN_SPACES;
    "laguna" => Bytes [newlines, qwen2];
    "qwen35" => Bytes [qwen35];
    "seed-coder" => Bytes [seed_coder];
    "ufakzeka" => Bytes [ufakzeka];
    "exaone-moe" => Bytes [exaone_moe] CLEAN_SPACES;

    "tekken pixtral" => Bytes [tekken] IGNORE_MERGES ADD_BOS;
    "tekken-num3" => Bytes [tekken_whole_numbers, after_thousands] IGNORE_MERGES ADD_BOS;
    "nemotron-3.5-embed" => Bytes [tekken] IGNORE_MERGES ADD_BOS CLEAN_SPACES ESCAPED_BRACKETS;
    "gpt-4o llama4 kanana2 talkie minimax-m2" => Bytes [gpt4o];
    "inkling2" => Bytes [gpt4o] IGNORE_MERGES NO_DEFAULT_BOS;
    "granite-embed-multi-97m" => Bytes [gpt4o] IGNORE_MERGES;
    "tiny_aya cohere2moe" => Bytes [after_thousands, aya];
    "youtu" => Bytes [youtu_scripts, youtu] IGNORE_MERGES;
    "flint" => Bytes [three_numbers, han_and_kana, flint] ROLE_TOKENS_ARE_EOG;

    "deepseek-llm" => Bytes [each_line_break, deepseek_letters, deepseek_signs, trailing_space, deepseek_scripts, numbers];
    "deepseek-coder" => Bytes [each_line_break, spaced_letters, spaced_punctuation, deepseek_scripts, each_number];
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm" => Bytes [three_numbers, han_and_kana, deepseek3];
    "spark2_5" => Bytes [three_numbers, han_and_kana, spark, each_number];
    "afmoe" => Bytes [after_thousands, asian_scripts, deepseek3];

    "bloom gpt3-finnish" => Bytes [bloom] CLEAN_SPACES;
    "poro-chat" => Bytes [bloom];
    "viking" => Bytes [bloom, each_number];
    "superbpe" => Bytes [numbers, before_thousands];
    "zonos3" => Bytes [zonos];

    "gemma4 granite-embed-multi-311m" => EscapedSpaces [newlines] IGNORE_MERGES_OF_NEWLINES FORCE_BOS;
    "mmbert" => EscapedSpaces [newlines, before_escaped_spaces] MARKED_LINES IGNORE_MERGES_OF_NEWLINES CLEAN_SPACES;
    "sarvam-moe" => EscapedSpaces [newlines];
    "domyn-small" => EscapedSpaces [newlines] CLEAN_SPACES;
    "whitespace" => Characters [white_space] KEEPS_CASE CLEAN_SPACES;
    "soprano" => Folded [each_number, soprano] CLEAN_SPACES;
};
