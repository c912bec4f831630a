//! The ids of the special tokens: BOS, EOS, EOT, FIM and the like. Many files do not give them, so well-known texts
//! count too.

use crate::metadata::Metadata;
use crate::tokens::Tokens;
use crate::{Attributes, Error, Token};

/// The id of each special token that the vocabulary has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roles {
    /// Beginning of sequence.
    pub bos: Option<Token>,
    /// End of sequence.
    pub eos: Option<Token>,
    /// End of turn.
    pub eot: Option<Token>,
    /// End of message.
    pub eom: Option<Token>,
    pub unknown: Option<Token>,
    pub separator: Option<Token>,
    pub padding: Option<Token>,
    pub mask: Option<Token>,
    pub newline: Option<Token>,
    pub fim_prefix: Option<Token>,
    pub fim_suffix: Option<Token>,
    pub fim_middle: Option<Token>,
    pub fim_padding: Option<Token>,
    pub fim_repository: Option<Token>,
    pub fim_separator: Option<Token>,
    /// The EOG (end of generation) tokens, in ascending order.
    pub endings: Vec<Token>,
}

// Lists of token texts, divided by spaces.
const EOT_TEXTS: &str = "<|eot_id|> <|im_end|> <|end|> <end_of_turn> <EOT> _<EOT> [EOT] <end_of_utterance> \
    <｜end▁of▁sentence｜> <|endoftext|> <|end_of_text|>";
const OTHER_EOG_TEXTS: &str = "<|eom_id|> <|eot|> <|return|> <|call|> <|calls|> <|flush|> </s> [EOS] <eos> <turn|> \
    <|tool_response> [e~[ <|ifm|im_end|>";
const FIM_PREFIX: &str = "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> \
    <|prefix|> <|plamo:fim_prefix|>";
const FIM_SUFFIX: &str = "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> \
    <|suffix|> <|plamo:fim_suffix|>";
const FIM_MIDDLE: &str = "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> \
    <|middle|> <|plamo:fim_middle|>";
const FIM_PADDING: &str = "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]";
const FIM_REPOSITORY: &str = "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>";
const FIM_SEPARATOR: &str = "<|file_sep|> <|plamo:file_separator|>";
/// Parsers of the Harmony format need to see these in the output.
const ALWAYS_SHOWN: &str = "<|channel|> <|message|> <|start|> <|constrain|>";

fn find_all(tokens: &Tokens, texts: &str) -> Vec<Token> {
    texts.split(' ').filter_map(|text| tokens.find(text)).collect()
}

impl Roles {
    /// Replaces the defaults with what the file says, and corrects the attributes of the tokens concerned.
    pub(crate) fn load(&mut self, metadata: Metadata, tokens: &mut Tokens, more_eog: &str) -> Result<(), Error> {
        // A special token, the names of its keys (the last one present counts), and its token texts.
        let roles: [(_, &[&str], _); _] = [
            (&mut self.bos, &["bos"], ""),
            (&mut self.eos, &["eos"], ""),
            (&mut self.eot, &["eot"], EOT_TEXTS),
            (&mut self.eom, &["eom"], "<|eom_id|>"),
            (&mut self.unknown, &["unknown"], ""),
            (&mut self.separator, &["seperator"], ""),
            (&mut self.padding, &["padding"], ""),
            (&mut self.mask, &["mask"], ""),
            (&mut self.fim_prefix, &["fim_pre", "prefix"], FIM_PREFIX),
            (&mut self.fim_suffix, &["fim_suf", "suffix"], FIM_SUFFIX),
            (&mut self.fim_middle, &["fim_mid", "middle"], FIM_MIDDLE),
            (&mut self.fim_padding, &["fim_pad"], FIM_PADDING),
            (&mut self.fim_repository, &["fim_rep"], FIM_REPOSITORY),
            (&mut self.fim_separator, &["fim_sep"], FIM_SEPARATOR),
        ];
        let ids = 0..tokens.len() as i64;
        for (role, names, texts) in roles {
            role.take_if(|default| !ids.contains(&i64::from(*default)));
            for name in names {
                match metadata.integer(&format!("{name}_token_id"))? {
                    Some(id) if ids.contains(&id) => *role = Some(id as Token),
                    Some(id) => log::warn!("ignoring {name} token {id}, which is not in the vocabulary"),
                    None => {}
                }
            }
            if let (None, Some(&token)) = (*role, find_all(tokens, texts).first()) {
                *role = Some(token);
                tokens.attributes[token as usize] |= Attributes::CONTROL;
            }
        }
        for token in tokens.with(Attributes::CONTROL).collect::<Vec<_>>() {
            if memchr::memmem::find(tokens.text(token), b"unused").is_some() {
                tokens.attributes[token as usize] |= Attributes::UNUSED;
            }
        }
        self.find_eog_tokens(tokens, more_eog);
        set_strip_attributes(metadata, tokens);
        Ok(())
    }

    fn find_eog_tokens(&mut self, tokens: &mut Tokens, more: &str) {
        let mut endings = [EOT_TEXTS, OTHER_EOG_TEXTS, more].map(|texts| find_all(tokens, texts)).concat();
        for &token in &endings {
            tokens.attributes[token as usize] |= Attributes::CONTROL;
        }
        for token in find_all(tokens, ALWAYS_SHOWN) {
            tokens.attributes[token as usize] = Attributes::USER_DEFINED;
        }
        let by_role = [self.eos, self.eot, self.eom, self.fim_padding, self.fim_repository, self.fim_separator];
        endings.extend(by_role.into_iter().flatten());
        endings.sort_unstable();
        endings.dedup();

        let any_is_eog = |texts| find_all(tokens, texts).iter().any(|token| endings.contains(token));
        // In Harmony and its kin, <|end|> closes one of an answer's several messages.
        let is_harmony = any_is_eog("<|call|> <|calls|>") && any_is_eog("<|return|> <|flush|>");
        // Some vocabularies have </s> as the HTML tag.
        let has_html = any_is_eog("<|tool_response> <|plamo:eos|>") || tokens.find("<rfl:parameter name=\"").is_some();
        let exceptions = [(is_harmony, "<|end|>", Attributes::USER_DEFINED), (has_html, "</s>", Attributes::NORMAL)];
        for (applies, text, attributes) in exceptions {
            if applies && let Some(token) = tokens.find(text) {
                endings.retain(|&ending| ending != token);
                tokens.attributes[token as usize] = attributes;
            }
        }
        self.endings = endings;
    }
}

/// GGUF has no field for the lstrip and rstrip attributes, so they are derived from the model's name.
fn set_strip_attributes(metadata: Metadata, tokens: &mut Tokens) {
    let mentions = |text: &str, names: &[&str]| names.iter().any(|name| text.contains(name));
    let name = metadata.general("name").to_ascii_lowercase();
    let pre = metadata.string("pre").ok().flatten().unwrap_or_default();
    let (marked, side) = if mentions(pre, &["jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert"])
        || mentions(metadata.general("architecture"), &["nomic-bert-moe", "jina-bert-v3"])
    {
        (find_all(tokens, "<mask>"), Attributes::STRIP_LEFT)
    } else if mentions(&name, &["phi-3", "phi3"]) {
        let spared = find_all(tokens, "<unk> <s> <|endoftext|>");
        (tokens.with(Attributes::SPECIAL).filter(|token| !spared.contains(token)).collect(), Attributes::STRIP_RIGHT)
    } else if name.contains("modern-bert") {
        (find_all(tokens, "[MASK]"), Attributes::STRIP_LEFT)
    } else {
        return;
    };
    for token in marked {
        tokens.attributes[token as usize] |= side;
    }
}
