//! SentencePiece's own file: a `ModelProto` of its sentencepiece_model.proto.

use anyhow::{Result, bail, ensure};
use quick_protobuf::BytesReader;

use super::{Token, Vocabulary, kind};

enum Field<'a> {
    Integer(u64),
    Float(f32),
    Bytes(&'a [u8]),
}

/// The fields of one protobuf message, with their field numbers.
fn fields(message: &[u8]) -> Result<Vec<(u32, Field<'_>)>> {
    let mut reader = BytesReader::from_bytes(message);
    let mut fields = Vec::new();
    while !reader.is_eof() {
        let tag = reader.next_tag(message)?;
        let field = match tag & 7 {
            0 => Field::Integer(reader.read_varint64(message)?),
            2 => Field::Bytes(reader.read_bytes(message)?),
            5 => Field::Float(reader.read_float(message)?),
            other => bail!("it has a field of wire type {other}"),
        };
        fields.push((tag >> 3, field));
    }
    Ok(fields)
}

fn piece(message: &[u8]) -> Result<Token> {
    let mut token = Token { text: String::new(), score: 0.0, kind: kind::NORMAL };
    for field in fields(message)? {
        match field {
            (1, Field::Bytes(text)) => token.text = str::from_utf8(text)?.into(),
            (2, Field::Float(score)) => token.score = score,
            // A user-defined piece is matched as an added token only if the tokenizer's JSON files list it too.
            (3, Field::Integer(kind)) if kind != kind::USER_DEFINED as u64 => token.kind = kind.try_into()?,
            _ => {}
        }
    }
    Ok(token)
}

pub fn read(file: &[u8]) -> Result<Vocabulary> {
    const PIECE: u32 = 1;
    const TRAINER: u32 = 2;
    const NORMALIZER: u32 = 3;
    let mut vocabulary = Vocabulary::default();
    let mut is_bpe = false;
    vocabulary.set("pre", "default");
    vocabulary.set("add_space_prefix", true);
    vocabulary.set("remove_extra_whitespaces", true);
    for (section, field) in fields(file)? {
        let Field::Bytes(message) = field else { continue };
        if section == PIECE {
            vocabulary.tokens.insert(vocabulary.tokens.len(), piece(message)?);
        } else if let TRAINER | NORMALIZER = section {
            for (number, field) in fields(message)? {
                match (section, number, field) {
                    (TRAINER, 3, Field::Integer(2)) => is_bpe = true,
                    (TRAINER, 3, Field::Integer(3..)) => bail!("it is neither a unigram nor a BPE model"),
                    (TRAINER, 24, Field::Integer(1)) => bail!("it has treat_whitespace_as_suffix"),
                    (NORMALIZER, 5, Field::Integer(0)) => bail!("it does not have escape_whitespaces"),
                    (NORMALIZER, 2, Field::Bytes(map @ [_, ..])) => {
                        vocabulary.set("precompiled_charsmap", map.to_vec())
                    }
                    (NORMALIZER, 3, Field::Integer(flag)) => vocabulary.set("add_space_prefix", flag != 0),
                    (NORMALIZER, 4, Field::Integer(flag)) => vocabulary.set("remove_extra_whitespaces", flag != 0),
                    _ => {}
                }
            }
        }
    }
    ensure!(!vocabulary.tokens.is_empty(), "it has no pieces");
    if is_bpe {
        vocabulary.model = "llama";
    } else {
        vocabulary.set_unigram();
    }
    Ok(vocabulary)
}
