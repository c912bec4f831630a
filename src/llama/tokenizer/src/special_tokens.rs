//! The ids of the special tokens: BOS, EOS, EOT, FIM and the like. Many files do not give them, so well-known texts
//! count too.

use crate::metadata::Metadata;
use crate::tokens::Tokens;
use crate::{Attributes, Error, Token};

/// The id of each special token that the vocabulary has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SpecialTokens {
    /// Beginning of sequence.
    pub bos: Option<Token>,
    /// End of sequence.
    pub eos: Option<Token>,
    /// End of turn.
    pub eot: Option<Token>,
    /// End of message.
    pub eom: Option<Token>,
    pub unk: Option<Token>,
    pub sep: Option<Token>,
    pub pad: Option<Token>,
    pub mask: Option<Token>,
    pub newline: Option<Token>,
    pub fim_pre: Option<Token>,
    pub fim_suf: Option<Token>,
    pub fim_mid: Option<Token>,
    pub fim_pad: Option<Token>,
    pub fim_rep: Option<Token>,
    pub fim_sep: Option<Token>,
    /// The EOG (end of generation) tokens, in ascending order.
    pub eog: Vec<Token>,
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

fn listed_tokens(metadata: Metadata, key: &str, tokens: &Tokens) -> Result<Option<Vec<Token>>, Error> {
    let is_token = |&id: &Token| usize::try_from(id).is_ok_and(|id| id < tokens.len());
    metadata.read(key, "an array of token ids", |value| {
        value.as_slice::<Token>().filter(|ids| ids.iter().all(is_token)).map(<[Token]>::to_vec)
    })
}

impl SpecialTokens {
    /// Replaces the defaults with what the file says, and corrects the attributes of the tokens concerned.
    pub(crate) fn load(&mut self, metadata: Metadata, tokens: &mut Tokens, more_eog: &str) -> Result<(), Error> {
        // A special token, the names of its keys (the last one present counts), and its token texts.
        let table: [(_, &[&str], _); _] = [
            (&mut self.bos, &["bos"], ""),
            (&mut self.eos, &["eos"], ""),
            (&mut self.eot, &["eot"], EOT_TEXTS),
            (&mut self.eom, &["eom"], "<|eom_id|>"),
            (&mut self.unk, &["unknown"], ""),
            (&mut self.sep, &["seperator"], ""),
            (&mut self.pad, &["padding"], ""),
            (&mut self.mask, &["mask"], ""),
            (&mut self.fim_pre, &["fim_pre", "prefix"], FIM_PREFIX),
            (&mut self.fim_suf, &["fim_suf", "suffix"], FIM_SUFFIX),
            (&mut self.fim_mid, &["fim_mid", "middle"], FIM_MIDDLE),
            (&mut self.fim_pad, &["fim_pad"], FIM_PADDING),
            (&mut self.fim_rep, &["fim_rep"], FIM_REPOSITORY),
            (&mut self.fim_sep, &["fim_sep"], FIM_SEPARATOR),
        ];
        let ids = 0..tokens.len() as i64;
        for (slot, names, texts) in table {
            slot.take_if(|default| !ids.contains(&i64::from(*default)));
            for name in names {
                match metadata.integer(&format!("{name}_token_id"))? {
                    Some(id) if ids.contains(&id) => *slot = Some(id as Token),
                    Some(id) => log::warn!("ignoring {name} token {id}, which is not in the vocabulary"),
                    None => {}
                }
            }
            if let (None, Some(&token)) = (*slot, find_all(tokens, texts).first()) {
                *slot = Some(token);
                tokens.attributes[token as usize] |= Attributes::CONTROL;
            }
        }
        for token in tokens.with(Attributes::CONTROL).collect::<Vec<_>>() {
            if memchr::memmem::find(tokens.text(token), b"unused").is_some() {
                tokens.attributes[token as usize] |= Attributes::UNUSED;
            }
        }
        self.find_eog_tokens(tokens, more_eog);
        self.eog.extend(listed_tokens(metadata, "guanaco.eog_token_ids", tokens)?.unwrap_or_default());
        self.eog.sort_unstable();
        self.eog.dedup();

        let lstrip = listed_tokens(metadata, "guanaco.lstrip_token_ids", tokens)?;
        let rstrip = listed_tokens(metadata, "guanaco.rstrip_token_ids", tokens)?;
        if lstrip.is_none() && rstrip.is_none() {
            guess_strip_attributes(metadata, tokens);
        }
        for (marked, side) in [(lstrip, Attributes::LSTRIP), (rstrip, Attributes::RSTRIP)] {
            for token in marked.unwrap_or_default() {
                tokens.attributes[token as usize] |= side;
            }
        }
        Ok(())
    }

    fn find_eog_tokens(&mut self, tokens: &mut Tokens, more: &str) {
        let mut eog = [EOT_TEXTS, OTHER_EOG_TEXTS, more].map(|texts| find_all(tokens, texts)).concat();
        for &token in &eog {
            tokens.attributes[token as usize] |= Attributes::CONTROL;
        }
        for token in find_all(tokens, ALWAYS_SHOWN) {
            tokens.attributes[token as usize] = Attributes::USER_DEFINED;
        }
        let by_id = [self.eos, self.eot, self.eom, self.fim_pad, self.fim_rep, self.fim_sep];
        eog.extend(by_id.into_iter().flatten());
        eog.sort_unstable();
        eog.dedup();

        let any_is_eog = |texts| find_all(tokens, texts).iter().any(|token| eog.contains(token));
        // In Harmony and its kin, <|end|> closes one of an answer's several messages.
        let is_harmony = any_is_eog("<|call|> <|calls|>") && any_is_eog("<|return|> <|flush|>");
        // Some vocabularies have </s> as the HTML tag.
        let has_html = any_is_eog("<|tool_response> <|plamo:eos|>") || tokens.find("<rfl:parameter name=\"").is_some();
        let exceptions = [(is_harmony, "<|end|>", Attributes::USER_DEFINED), (has_html, "</s>", Attributes::NORMAL)];
        for (applies, text, attributes) in exceptions {
            if applies && let Some(token) = tokens.find(text) {
                eog.retain(|&other| other != token);
                tokens.attributes[token as usize] = attributes;
            }
        }
        self.eog = eog;
    }
}

/// llama.cpp has no key for the lstrip and rstrip attributes, so they are derived from the model's name.
fn guess_strip_attributes(metadata: Metadata, tokens: &mut Tokens) {
    let mentions = |text: &str, names: &[&str]| names.iter().any(|name| text.contains(name));
    let name = metadata.general("name").to_ascii_lowercase();
    let pre = metadata.string("pre").ok().flatten().unwrap_or_default();
    let (marked, side) = if mentions(pre, &["jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert"])
        || mentions(metadata.general("architecture"), &["nomic-bert-moe", "jina-bert-v3"])
    {
        (find_all(tokens, "<mask>"), Attributes::LSTRIP)
    } else if mentions(&name, &["phi-3", "phi3"]) {
        let spared = find_all(tokens, "<unk> <s> <|endoftext|>");
        (tokens.with(Attributes::SPECIAL).filter(|token| !spared.contains(token)).collect(), Attributes::RSTRIP)
    } else if name.contains("modern-bert") {
        (find_all(tokens, "[MASK]"), Attributes::LSTRIP)
    } else {
        return;
    };
    for token in marked {
        tokens.attributes[token as usize] |= side;
    }
}
