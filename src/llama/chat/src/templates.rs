//! The format of each template.

use crate::Template;
use crate::When::{self, *};

const SYSTEM: When = Role("system");
const USER: When = Role("user");
const ASSISTANT: When = Role("assistant");
const TOOL: When = Role("tool");
const TOOL_CALL: When = Role("assistant_tool_call");

macro_rules! templates {
    ($($name:literal { $($when:expr => $pattern:literal),+ $(,)? })+) => {
        &[$(Template { name: $name, patterns: &[$(($when, $pattern)),+] }),+]
    };
}

pub static LISTED: &[Template] = templates! {
    c"bailing" {
        USER => "<role>HUMAN</role>{text}", Other => "<role>{ROLE}</role>{text}", GenerationPrompt => "<role>ASSISTANT</role>",
    }
    c"bailing-think" {
        USER => "<role>HUMAN</role>{text}", Other => "<role>{ROLE}</role>{text}",
        GenerationPrompt => "<role>ASSISTANT</role><think>",
    }
    c"bailing2" {
        NoSystem => "<role>SYSTEM</role>detailed thinking off<|role_end|>",
        USER => "<role>HUMAN</role>{text}<|role_end|>", Other => "<role>{ROLE}</role>{text}<|role_end|>",
        GenerationPrompt => "<role>ASSISTANT</role>",
    }
    c"chatglm3" { Start => "[gMASK]sop", Other => "<|{role}|>\n {text}", GenerationPrompt => "<|assistant|>" }
    c"chatglm4" { Start => "[gMASK]<sop>", Other => "<|{role}|>\n{text}", GenerationPrompt => "<|assistant|>\n" }
    c"chatml" { Other => "<|im_start|>{role}\n{text}<|im_end|>\n", GenerationPrompt => "<|im_start|>assistant\n" }
    c"command-r" {
        SYSTEM => "<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>{trimmed}<|END_OF_TURN_TOKEN|>",
        USER => "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>{trimmed}<|END_OF_TURN_TOKEN|>",
        ASSISTANT => "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>{trimmed}<|END_OF_TURN_TOKEN|>",
        GenerationPrompt => "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>",
    }
    c"deepseek" {
        SYSTEM => "{text}", USER => "### Instruction:\n{text}\n", ASSISTANT => "### Response:\n{text}\n<|EOT|>\n",
        GenerationPrompt => "### Response:\n",
    }
    c"deepseek-ocr" { Other => "{text}" }
    c"deepseek2" {
        SYSTEM => "{text}\n\n", USER => "User: {text}\n\n", ASSISTANT => "Assistant: {text}<｜end▁of▁sentence｜>",
        GenerationPrompt => "Assistant:",
    }
    c"deepseek3" {
        SYSTEM => "{text}\n\n", USER => "<｜User｜>{text}", ASSISTANT => "<｜Assistant｜>{text}<｜end▁of▁sentence｜>",
        GenerationPrompt => "<｜Assistant｜>",
    }
    c"exaone-moe" {
        SYSTEM => "<|{role}|>\n{trimmed}<|endofturn|>\n", USER => "<|{role}|>\n{trimmed}<|endofturn|>\n",
        ASSISTANT => "<|{role}|>\n{trimmed}<|endofturn|>\n", TOOL => "<|{role}|>\n{trimmed}<|endofturn|>\n",
        GenerationPrompt => "<|assistant|>\n",
    }
    c"exaone3" {
        SYSTEM => "[|{role}|]{trimmed}[|endofturn|]\n", USER => "[|user|]{trimmed}\n",
        ASSISTANT => "[|{role}|]{trimmed}[|endofturn|]\n", GenerationPrompt => "[|assistant|]",
    }
    c"exaone4" {
        SYSTEM => "[|{role}|]{trimmed}[|endofturn|]\n", USER => "[|user|]{trimmed}\n",
        ASSISTANT => "[|{role}|]{trimmed}[|endofturn|]\n", TOOL => "[|{role}|]{trimmed}[|endofturn|]\n",
        GenerationPrompt => "[|assistant|]",
    }
    c"falcon3" { Other => "<|{role}|>\n{text}\n", GenerationPrompt => "<|assistant|>\n" }
    c"gemma" {
        SYSTEM => "{hold trimmed}", ASSISTANT => "<start_of_turn>model\n{trimmed}<end_of_turn>\n",
        Role("model") => "<start_of_turn>model\n{trimmed}<end_of_turn>\n",
        Other => "<start_of_turn>{role}\n{held}{trimmed}<end_of_turn>\n", GenerationPrompt => "<start_of_turn>model\n",
    }
    c"gigachat" {
        Start => "<s>", FirstSystem => "{text}<|message_sep|>",
        USER => "user<|role_sep|>{text}<|message_sep|>available functions<|role_sep|>[]<|message_sep|>",
        ASSISTANT => "assistant<|role_sep|>{text}<|message_sep|>", GenerationPrompt => "assistant<|role_sep|>",
    }
    c"glmedge" { Other => "<|{role}|>\n{text}", GenerationPrompt => "<|assistant|>" }
    c"gpt-oss" {
        ASSISTANT => "<|start|>assistant<|message|>{text}<|return|>",
        Other => "<|start|>{role}<|message|>{text}<|end|>", GenerationPrompt => "<|start|>assistant",
    }
    c"granite" {
        TOOL_CALL => "<|start_of_role|>{role}<|end_of_role|><|tool_call|>{text}<|end_of_text|>\n",
        Other => "<|start_of_role|>{role}<|end_of_role|>{text}<|end_of_text|>\n",
        GenerationPrompt => "<|start_of_role|>assistant<|end_of_role|>",
    }
    c"granite-4.0" {
        TOOL_CALL => "<|start_of_role|>assistant<|end_of_role|><|tool_call|>{text}<|end_of_text|>\n",
        Other => "<|start_of_role|>{role}<|end_of_role|>{text}<|end_of_text|>\n",
        GenerationPrompt => "<|start_of_role|>assistant<|end_of_role|>",
    }
    c"granite-4.1" {
        TOOL_CALL => "<|start_of_role|>assistant<|end_of_role|><|tool_call|>{text}<|end_of_text|>\n",
        Other => "<|start_of_role|>{role}<|end_of_role|>{text}<|end_of_text|>\n",
        GenerationPrompt => "<|start_of_role|>assistant<|end_of_role|>",
    }
    c"grok-2" {
        SYSTEM => "System: {trimmed}<|separator|>\n\n", USER => "Human: {trimmed}<|separator|>\n\n",
        ASSISTANT => "Assistant: {text}<|separator|>\n\n", GenerationPrompt => "Assistant:",
    }
    c"hunyuan-dense" {
        FirstSystem => "{text}<｜hy_place▁holder▁no▁3｜>", USER => "<｜hy_User｜>{text}<｜hy_Assistant｜>",
        ASSISTANT => "<｜hy_Assistant｜>{text}<｜hy_place▁holder▁no▁2｜>",
    }
    c"hunyuan-moe" {
        SYSTEM => "<|startoftext|>{text}<|extra_4|>", ASSISTANT => "{text}<|eos|>",
        Other => "<|startoftext|>{text}<|extra_0|>",
    }
    c"hunyuan-vl" {
        Start => "<｜hy_begin▁of▁sentence｜>", FirstSystem => "{text}<｜hy_place▁holder▁no▁3｜>",
        USER => "{text}<｜hy_User｜>", ASSISTANT => "{text}<｜hy_Assistant｜>",
    }
    c"kimi-k2" {
        SYSTEM => "<|im_{role}|>{role}<|im_middle|>{text}<|im_end|>",
        USER => "<|im_{role}|>{role}<|im_middle|>{text}<|im_end|>",
        ASSISTANT => "<|im_{role}|>{role}<|im_middle|>{text}<|im_end|>",
        TOOL => "<|im_system|>tool<|im_middle|>{text}<|im_end|>", Other => "{text}<|im_end|>",
        GenerationPrompt => "<|im_assistant|>assistant<|im_middle|>",
    }
    c"llama2" {
        Start => "[INST] ", NextRound => "[INST] ", SYSTEM => "{text}\n", USER => "{text} [/INST]",
        Other => "{text}</s>",
    }
    c"llama2-sys" {
        Start => "[INST] ", NextRound => "[INST] ", SYSTEM => "<<SYS>>\n{text}\n<</SYS>>\n\n",
        USER => "{text} [/INST]", Other => "{text}</s>",
    }
    c"llama2-sys-bos" {
        Start => "[INST] ", NextRound => "<s>[INST] ", SYSTEM => "<<SYS>>\n{text}\n<</SYS>>\n\n",
        USER => "{text} [/INST]", Other => "{text}</s>",
    }
    c"llama2-sys-strip" {
        Start => "[INST] ", NextRound => "[INST] ", SYSTEM => "<<SYS>>\n{trimmed}\n<</SYS>>\n\n",
        USER => "{trimmed} [/INST]", Other => "{trimmed}</s>",
    }
    c"llama3" {
        Other => "<|start_header_id|>{role}<|end_header_id|>\n\n{trimmed}<|eot_id|>",
        GenerationPrompt => "<|start_header_id|>assistant<|end_header_id|>\n\n",
    }
    c"llama4" {
        Other => "<|header_start|>{role}<|header_end|>\n\n{trimmed}<|eot|>",
        GenerationPrompt => "<|header_start|>assistant<|header_end|>\n\n",
    }
    c"megrez" {
        Other => "<|role_start|>{role}<|role_end|>{text}<|turn_end|>",
        GenerationPrompt => "<|role_start|>assistant<|role_end|>",
    }
    c"minicpm" { USER => "<用户>{trimmed}<AI>", Other => "{trimmed}" }
    c"mistral-v1" {
        Start => " [INST] ", NextRound => " [INST] ", SYSTEM => "{text}\n\n", USER => "{text} [/INST]",
        Other => " {text}</s>",
    }
    c"mistral-v3" {
        Start => "[INST] ", NextRound => "[INST] ", SYSTEM => "{text}\n\n", USER => "{text}[/INST]",
        Other => " {trimmed}</s>",
    }
    c"mistral-v3-tekken" {
        Start => "[INST]", NextRound => "[INST]", SYSTEM => "{text}\n\n", USER => "{text}[/INST]",
        Other => "{text}</s>",
    }
    c"mistral-v7" {
        SYSTEM => "[SYSTEM_PROMPT] {text}[/SYSTEM_PROMPT]", USER => "[INST] {text}[/INST]", Other => " {text}</s>",
    }
    c"mistral-v7-tekken" {
        SYSTEM => "[SYSTEM_PROMPT]{text}[/SYSTEM_PROMPT]", USER => "[INST]{text}[/INST]", Other => "{text}</s>",
    }
    c"monarch" { Between => "<s>", Other => "{role}\n{text}</s>\n", GenerationPrompt => "<s>assistant\n" }
    c"openchat" {
        SYSTEM => "{text}<|end_of_turn|>", Other => "GPT4 Correct {Role}: {text}<|end_of_turn|>",
        GenerationPrompt => "GPT4 Correct Assistant:",
    }
    c"orion" { SYSTEM => "{hold}", USER => "Human: {held}{text}\n\nAssistant: </s>", Other => "{text}</s>" }
    c"pangu-embedded" {
        NoSystem => "[unused9]系统：[unused10]", SYSTEM => "[unused9]系统：{text}[unused10]",
        USER => "[unused9]用户：{text}[unused10]", ASSISTANT => "[unused9]助手：{text}[unused10]",
        TOOL => "[unused9]工具：{text}[unused10]", Role("function") => "[unused9]方法：{text}[unused10]",
        GenerationPrompt => "[unused9]助手：",
    }
    c"phi3" { Other => "<|{role}|>\n{text}<|end|>\n", GenerationPrompt => "<|assistant|>\n" }
    c"phi4" { Other => "<|im_start|>{role}<|im_sep|>{text}<|im_end|>", GenerationPrompt => "<|im_start|>assistant<|im_sep|>" }
    c"rwkv-world" {
        SYSTEM => "{Role}: {trimmed}\n\n", USER => "{Role}: {trimmed}\n\n", ASSISTANT => "{Role}: {trimmed}\n\n",
        EndsWithUser => "Assistant:",
    }
    c"seed_oss" {
        ASSISTANT => "<seed:bos>assistant\n{trimmed}<seed:eos>", Other => "<seed:bos>{role}\n{text}<seed:eos>",
        GenerationPrompt => "<seed:bos>assistant\n",
    }
    c"smolvlm" {
        Start => "<|im_start|>", SYSTEM => "{text}\n\n", USER => "User: {text}<end_of_utterance>\n",
        Other => "Assistant: {text}<end_of_utterance>\n", GenerationPrompt => "Assistant:",
    }
    c"solar-open" { Other => "<|begin|>{role}<|content|>{text}<|end|>", GenerationPrompt => "<|begin|>assistant" }
    c"vicuna" {
        SYSTEM => "{text}\n\n", USER => "USER: {text}\n", ASSISTANT => "ASSISTANT: {text}</s>\n",
        GenerationPrompt => "ASSISTANT:",
    }
    c"vicuna-orca" {
        SYSTEM => "SYSTEM: {text}\n", USER => "USER: {text}\n", ASSISTANT => "ASSISTANT: {text}</s>\n",
        GenerationPrompt => "ASSISTANT:",
    }
    c"yandex" {
        USER => " Пользователь: {text}\n\n", ASSISTANT => " Ассистент: {text}\n\n", GenerationPrompt => " Ассистент:[SEP]",
    }
    c"zephyr" { Other => "<|{role}|>\n{text}<|endoftext|>\n", GenerationPrompt => "<|assistant|>\n" }
};

/// These are recognised, but llama.cpp's list of names lacks them.
pub static UNLISTED: &[Template] = templates! {
    c"dots1" {
        SYSTEM => "<|system|>{text}<|endofsystem|>", USER => "<|userprompt|>{text}<|endofuserprompt|>",
        Other => "<|response|>{text}<|endofresponse|>", GenerationPrompt => "<|response|>",
    }
};
