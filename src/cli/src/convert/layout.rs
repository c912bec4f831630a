//! Maps a checkpoint's tensors to GGUF's tensor names and element order.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use ggml_abi::ggml_type;
use ggml_gguf::{Header, Value};
use llama_quantize::{Shape, Source};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::Unsupported;
use super::architectures::Architecture;
use super::edit::Grid;
use crate::output::note;

pub const EMBEDDING: &str = "token_embd.weight";
pub const OUTPUT: &str = "output.weight";

/// The names under which a model with a head holds its base model.
const PREFIXES: &[&str] = &["model", "language_model", "transformer", "gpt_neox", "bert", "roberta"];

/// How a tensor's data is rearranged in conversion.
#[derive(Clone, Copy, PartialEq)]
pub enum Transform {
    Keep,
    /// It is not needed, or is a copy of another.
    Drop,
    /// It belongs to this part of the model, which is not converted.
    LeaveOut(&'static str),
    Transpose,
    /// Drops the middle dimension of a depthwise convolution, which is 1.
    Squeeze,
    /// Takes this half of each expert's rows, from a fused gate and up projection.
    FusedHalf(usize),
    /// It is one expert's matrix, to be stacked with the others.
    Expert,
}

/// Maps one tensor name. Both names have `#` for each layer or expert index. If the checkpoint's name ends with
/// `.weight` or `.bias`, both lack that.
#[derive(Clone, Copy)]
pub struct Rule {
    /// The name in the checkpoint.
    pattern: &'static str,
    /// The name in GGUF.
    pub target: &'static str,
    transform: Transform,
}

pub const fn rule(pattern: &'static str, target: &'static str, transform: Transform) -> Rule {
    Rule { pattern, target, transform }
}

/// What one GGUF tensor is made from.
struct Target<'a> {
    transform: Transform,
    /// The checkpoint's tensors by expert index, or a single one at 0.
    parts: BTreeMap<usize, TensorView<'a>>,
}

struct ParsedName {
    /// Without the model's prefix and the suffix, as rules write it.
    stem: String,
    /// The layer and expert indices in it.
    indices: Vec<usize>,
    /// `.weight`, `.bias`, or empty.
    suffix: &'static str,
}

fn parse(name: &str) -> ParsedName {
    let mut words: Vec<&str> = name.split('.').collect();
    while words.first().is_some_and(|word| PREFIXES.contains(word)) {
        words.remove(0);
    }
    let suffix = match words.last() {
        Some(&("weight" | "gamma")) => ".weight",
        Some(&("bias" | "beta")) => ".bias",
        _ => "",
    };
    if !suffix.is_empty() {
        words.pop();
    }
    let indices = words.iter().filter_map(|word| word.parse().ok()).collect();
    ParsedName { stem: words.join("."), indices, suffix }
}

/// Whether a name matches a pattern, in which `#` is any number and a final `*` is anything.
pub fn matches_pattern(pattern: &str, name: &str) -> bool {
    let mut words = name.split('.');
    let is_like =
        |part: &str| words.next().is_some_and(|word| word == part || part == "#" && word.parse::<usize>().is_ok());
    pattern.trim_end_matches(".*").split('.').all(is_like) && (pattern.ends_with('*') || words.next().is_none())
}

/// `is_tied` says that the token embedding and the output matrix are one, which may be stored under either name.
pub fn arrange<'a>(
    architecture: &Architecture,
    header: &Header,
    is_tied: bool,
    tensors: BTreeMap<String, TensorView<'a>>,
) -> Result<Vec<Source<'a>>> {
    let mut targets = BTreeMap::<String, Target>::new();
    let mut left_out = BTreeSet::new();
    for (name, view) in tensors {
        let ParsedName { stem, indices, suffix } = parse(&name);
        // Where several lists have a rule for a name, the first list wins.
        let in_list =
            |list: &&[Rule]| Vec::from_iter(list.iter().copied().filter(|rule| matches_pattern(rule.pattern, &stem)));
        let Some(rules) = architecture.tensors.iter().map(in_list).find(|rules| !rules.is_empty()) else {
            bail!(Unsupported(format!("the tensor '{name}' has no place in the architecture {}", architecture.name)));
        };
        for Rule { target, transform, .. } in rules.into_iter().filter(|rule| rule.transform != Transform::Drop) {
            if let Transform::LeaveOut(part) = transform {
                left_out.insert(part);
                continue;
            }
            let target = format!("{}{suffix}", target.replace('#', &indices.first().unwrap_or(&0).to_string()));
            let part = if transform == Transform::Expert { indices.last().copied().unwrap_or(0) } else { 0 };
            let target = targets.entry(target).or_insert(Target { transform, parts: BTreeMap::new() });
            ensure!(target.transform == transform, "the tensor '{name}' is there both fused and not");
            target.parts.insert(part, view.clone());
        }
    }
    for part in left_out {
        note!("the {part} is left out");
    }
    if is_tied
        && !targets.contains_key(EMBEDDING)
        && let Some(output) = targets.remove(OUTPUT)
    {
        targets.insert(EMBEDDING.into(), output);
    }
    let count = |key: &str| header.get(format!("{}.{key}", architecture.name)).and_then(Value::to_integer::<usize>);
    check_complete(&targets, count("block_count").unwrap_or(0), count("embedding_length").unwrap_or(0))?;
    let convert =
        |(name, target): (String, _)| source(name.clone(), target, &count).with_context(|| format!("tensor '{name}'"));
    targets.into_iter().map(convert).collect()
}

/// Catches a config.json that belongs to another model, and a checkpoint that lacks a file.
fn check_complete(targets: &BTreeMap<String, Target>, n_layer: usize, n_embd: usize) -> Result<()> {
    let embedding = targets.get(EMBEDDING).context("the weights have no token embedding")?;
    let found = embedding.parts.values().find_map(|view| view.shape().last().copied()).unwrap_or(0);
    ensure!(found == n_embd, "config.json gives an embedding size of {n_embd}, but the weights have {found}");
    let is_dense_layer =
        |name: &&String| name.trim_start_matches("enc.").starts_with("blk.") && name.ends_with("ffn_down.weight");
    let found = targets.keys().filter(|name| is_dense_layer(name) || name.ends_with("ffn_down_exps.weight")).count();
    ensure!(found == n_layer, "config.json gives {n_layer} layers, but the weights have {found}");
    Ok(())
}

/// The vocabulary size: the rows of the token embedding, which the output matrix must match.
pub fn n_vocab(tensors: &[Source]) -> Result<usize> {
    let n_rows = |name| find(tensors, name).map(|tensor| tensor.shape.ne[1]);
    let n_embedded = n_rows(EMBEDDING).context("the weights have no token embedding")?;
    let n_predicted = n_rows(OUTPUT).unwrap_or(n_embedded);
    ensure!(n_predicted == n_embedded, "the token embedding has {n_embedded} rows, but lm_head has {n_predicted}");
    Ok(n_embedded)
}

pub fn find<'t, 'a>(tensors: &'t [Source<'a>], name: &str) -> Option<&'t Source<'a>> {
    tensors.iter().find(|tensor| tensor.shape.name == name)
}

fn source<'a>(
    name: String,
    Target { transform, parts }: Target<'a>,
    count: &dyn Fn(&str) -> Option<usize>,
) -> Result<Source<'a>> {
    let first = parts.values().next().context("it has no parts")?;
    let stored_as = match first.dtype() {
        Dtype::F32 => ggml_type::F32,
        Dtype::F16 => ggml_type::F16,
        Dtype::BF16 => ggml_type::BF16,
        other => bail!(Unsupported(format!("it is stored as {other:?}, and only F32, F16 and BF16 can be converted"))),
    };
    let shape = first.shape();
    ensure!((1..=3).contains(&shape.len()) && !shape.contains(&0), "it cannot have the shape {shape:?}");
    let mut ne = [1; 4];
    for (dim, &len) in shape.iter().rev().enumerate() {
        ne[dim] = len;
    }
    let bytes = first.data();
    let element_size = stored_as.block_bytes();

    let data: Box<dyn Fn() -> Cow<'a, [u8]>> = match transform {
        Transform::Transpose if shape.len() == 2 => {
            ne.swap(0, 1);
            Box::new(move || {
                let mut transposed = Vec::with_capacity(bytes.len());
                Grid { n_outer: ne[0], n_inner: ne[1] }.transpose(bytes, &mut transposed);
                transposed.into()
            })
        }
        Transform::Squeeze if ne[1] == 1 => {
            ne.swap(1, 2);
            Box::new(move || bytes.into())
        }
        Transform::FusedHalf(half) => {
            ensure!(ne[1].is_multiple_of(2), "its {} rows cannot be split in two", ne[1]);
            ne[1] /= 2;
            Box::new(move || {
                Vec::from_iter(bytes.chunks(ne[0] * ne[1] * element_size).skip(half).step_by(2)).concat().into()
            })
        }
        Transform::Expert => {
            ne[2] = count("expert_count").unwrap_or(0);
            ensure!(parts.keys().copied().eq(0..ne[2]), "it has {} of {} experts", parts.len(), ne[2]);
            let is_alike = |view: &TensorView| (view.dtype(), view.shape()) == (first.dtype(), shape);
            ensure!(shape.len() == 2 && parts.values().all(is_alike), "its experts are not matrices of one shape");
            let experts: Vec<_> = parts.values().map(TensorView::data).collect();
            Box::new(move || experts.concat().into())
        }
        _ => Box::new(move || bytes.into()),
    };
    Ok(Source { shape: Shape { name, ty: ggml_type::F32, ne }, stored_as, file: 0, data: Box::new(move || Ok(data())) })
}

/// A tensor that the checkpoint does not have.
pub fn derived<'a>(name: &str, stored_as: ggml_type, n_rows: usize, bytes: Vec<u8>) -> Source<'a> {
    let ne = [bytes.len() / stored_as.block_bytes() / n_rows, n_rows, 1, 1];
    let shape = Shape { name: name.into(), ty: ggml_type::F32, ne };
    Source { shape, stored_as, file: 0, data: Box::new(move || Ok(bytes.clone().into())) }
}
