//! Every pre-tokenizer, by name.

use super::stages::*;
use super::{Alphabet, PreTokenizer, Trait};

macro_rules! table {
    ($($names:literal => $alphabet:ident [$($stage:ident),+] $($flag:ident)*;)+) => {
        &[$(PreTokenizer {
            names: $names,
            stages: &[$($stage),+],
            alphabet: Alphabet::$alphabet,
            traits: Trait::empty()$(.union(Trait::$flag))*,
        }),+]
    };
}

pub static ALL: &[PreTokenizer] = table! {
    "default" => Bytes [punctuation_runs_but_backtick, gpt2, numbers, three_digits] TIDY;
    "falcon" => Bytes [punctuation_runs, gpt2, three_digits] TIDY;
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum modern-bert" => Bytes [gpt2] TIDY;
    "jina-es jina-de jina-v2-es jina-v2-de" => Bytes [gpt2] TIDY;
    "jina-v1-en jina-v2-code roberta-bpe" => Bytes [gpt2] TIDY SEPARATOR;
    "exaone4 trillion granite-docling" => Bytes [gpt2];
    "starcoder refact codeshell exaone minerva-7b" => Bytes [each_number, gpt2] TIDY;
    "smollm command-r mellum2" => Bytes [each_number, gpt2];
    "chameleon" => Bytes [chameleon_sentinels, chameleon_images, indentation, each_number, each_punctuation, gpt2] BOS;

    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano" => Bytes [llama3] WHOLE_WORDS BOS TIDY;
    "lfm2" => Bytes [llama3] WHOLE_WORDS BOS;
    "dbrx" => Bytes [llama3];
    "smaug-bpe" => Bytes [llama3] TIDY;
    "chatglm-bpe" => Bytes [llama3] NO_DEFAULT_BOS;
    "glm4 glm5" => Bytes [llama3] NO_DEFAULT_BOS WHOLE_WORDS;
    "jais-2" => Bytes [llama3, halving_spaces] TIDY;
    "minicpm5" => Bytes [three_numbers, llama3] WHOLE_WORDS;
    "k2-horizon" => Bytes [k2_horizon];
    "kimi-k2" => Bytes [kimi_k2];

    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge hunyuan solar-open grok-2" => Bytes [qwen2];
    "bailingmoe bailingmoe2 llada-moe" => Bytes [qwen2];
    "stablelm2 megrez" => Bytes [qwen2] TIDY;
    "laguna" => Bytes [newlines, qwen2];
    "qwen35" => Bytes [qwen35];
    "seed-coder" => Bytes [seed_coder];
    "ufakzeka" => Bytes [ufakzeka];
    "exaone-moe" => Bytes [exaone_moe] TIDY;

    "tekken pixtral" => Bytes [tekken] WHOLE_WORDS BOS;
    "tekken-num3" => Bytes [tekken_whole_numbers, after_thousands] WHOLE_WORDS BOS;
    "nemotron-3.5-embed" => Bytes [tekken] WHOLE_WORDS BOS TIDY ESCAPED_BRACKETS;
    "gpt-4o llama4 kanana2 talkie minimax-m2" => Bytes [gpt4o];
    "inkling2" => Bytes [gpt4o] WHOLE_WORDS NO_DEFAULT_BOS;
    "granite-embed-multi-97m" => Bytes [gpt4o] WHOLE_WORDS;
    "tiny_aya cohere2moe" => Bytes [after_thousands, aya];
    "youtu" => Bytes [youtu_scripts, youtu] WHOLE_WORDS;
    "flint" => Bytes [three_numbers, han_and_kana, flint] SPEAKERS_END_TURNS;

    "deepseek-llm" => Bytes [each_line_break, deepseek_letters, deepseek_signs, trailing_space, deepseek_scripts, numbers];
    "deepseek-coder" => Bytes [each_line_break, spaced_letters, spaced_punctuation, deepseek_scripts, each_number];
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm" => Bytes [three_numbers, han_and_kana, deepseek3];
    "spark2_5" => Bytes [three_numbers, han_and_kana, spark, each_number];
    "afmoe" => Bytes [after_thousands, asian_scripts, deepseek3];

    "bloom gpt3-finnish" => Bytes [bloom] TIDY;
    "poro-chat" => Bytes [bloom];
    "viking" => Bytes [bloom, each_number];
    "superbpe" => Bytes [numbers, before_thousands];
    "zonos3" => Bytes [zonos];

    "gemma4 granite-embed-multi-311m" => MarkedSpaces [newlines] WHOLE_NEWLINES ALWAYS_BOS;
    "mmbert" => MarkedSpaces [newlines, before_space_marks] MARKED_LINES WHOLE_NEWLINES TIDY;
    "sarvam-moe" => MarkedSpaces [newlines];
    "domyn-small" => MarkedSpaces [newlines] TIDY;
    "whitespace" => Characters [white_space] KEEPS_CASE TIDY;
    "soprano" => Folded [each_number, soprano] TIDY;
};
