//! Gives a checkpoint's tensors the names and the order of elements that GGUF has for them.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use ggml_abi::ggml_type;
use ggml_gguf::{Header, Value};
use llama_quantize::{Shape, Source};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::architectures::{Architecture, Derived};

const EMBEDDING: &str = "token_embd.weight";
const OUTPUT: &str = "output.weight";

/// What happens to a tensor on its way.
#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    Keep,
    /// It is not needed, or is a copy of another.
    Drop,
    /// Within each head, the two halves become neighbours in pairs. The key is that of the number of heads.
    PairRotaryHalves(&'static str),
    Transpose,
    /// This half of the rows of each expert.
    Half(usize),
    /// It is one expert's part of a tensor.
    Expert,
}

/// A checkpoint's name, GGUF's, and the change. Both lack `.weight` or `.bias`, and have `#` for each number.
pub type Rule = (&'static str, &'static str, Change);

/// Tensors of one shape that are joined, each with its number.
type Parts<'a> = BTreeMap<usize, TensorView<'a>>;

/// The name as rules write it, the numbers in it, and its ending.
fn parse(name: &str) -> (String, Vec<usize>, &str) {
    let mut words: Vec<&str> = name.split('.').collect();
    if let Some(&("model" | "transformer" | "bert")) = words.first() {
        words.remove(0);
    }
    let ending = match words.last() {
        Some(&("weight" | "gamma")) => "weight",
        Some(&("bias" | "beta")) => "bias",
        _ => "",
    };
    words.truncate(words.len() - usize::from(!ending.is_empty()));
    let numbers = words.iter().filter_map(|word| word.parse().ok()).collect();
    (words.join("."), numbers, ending)
}

/// Whether a name fits a pattern, in which `#` is any number and a final `*` is anything.
fn fits(pattern: &str, name: &str) -> bool {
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
    let mut targets = BTreeMap::<String, (Change, Parts)>::new();
    for (name, view) in tensors {
        let (stem, numbers, ending) = parse(&name);
        // Where several lists have a rule for a name, the first list counts.
        let in_list = |list: &&[Rule]| Vec::from_iter(list.iter().copied().filter(|rule| fits(rule.0, &stem)));
        let Some(rules) = architecture.tensors.iter().map(in_list).find(|rules| !rules.is_empty()) else {
            bail!("the tensor '{name}' has no place in the architecture {}", architecture.name);
        };
        for (_, target, change) in rules.into_iter().filter(|rule| rule.2 != Change::Drop) {
            let target = format!("{}.{ending}", target.replace('#', &numbers.first().unwrap_or(&0).to_string()));
            let part = numbers.last().copied().filter(|_| change == Change::Expert).unwrap_or(0);
            targets.entry(target).or_insert((change, Parts::new())).1.insert(part, view.clone());
        }
    }
    if is_tied
        && !targets.contains_key(EMBEDDING)
        && let Some(output) = targets.remove(OUTPUT)
    {
        targets.insert(EMBEDDING.into(), output);
    }
    let count = |key: &str| header.get(format!("{}.{key}", architecture.name)).and_then(Value::to_integer::<usize>);
    check_complete(&targets, count("block_count").unwrap_or(0), count("embedding_length").unwrap_or(0))?;
    let convert = |(name, (change, parts)): (String, _)| {
        source(name.clone(), change, parts, &count).with_context(|| format!("tensor '{name}'"))
    };
    targets.into_iter().map(convert).collect()
}

/// Catches a config.json that belongs to another model, and a checkpoint that lacks a file.
fn check_complete(targets: &BTreeMap<String, (Change, Parts)>, n_layers: usize, width: usize) -> Result<()> {
    let embedding = targets.get(EMBEDDING).context("the weights have no token embedding")?;
    let found = embedding.1.values().find_map(|view| view.shape().last().copied()).unwrap_or(0);
    ensure!(found == width, "config.json gives a width of {width}, but the weights have {found}");
    let is_dense_layer =
        |name: &&String| name.trim_start_matches("enc.").starts_with("blk.") && name.ends_with("ffn_down.weight");
    let found = targets.keys().filter(|name| is_dense_layer(name) || name.ends_with("ffn_down_exps.weight")).count();
    ensure!(found == n_layers, "config.json gives {n_layers} layers, but the weights have {found}");
    Ok(())
}

/// How many tokens the weights have a row for.
pub fn n_tokens(tensors: &[Source]) -> Result<usize> {
    let n_rows = |name| tensors.iter().find(|tensor| tensor.shape.name == name).map(|tensor| tensor.shape.ne[1]);
    let n_embedded = n_rows(EMBEDDING).context("the weights have no token embedding")?;
    let n_predicted = n_rows(OUTPUT).unwrap_or(n_embedded);
    ensure!(n_predicted == n_embedded, "the token embedding has {n_embedded} rows, but lm_head has {n_predicted}");
    Ok(n_embedded)
}

pub fn has_output(tensors: &[Source]) -> bool {
    tensors.iter().any(|tensor| tensor.shape.name == OUTPUT)
}

fn source<'a>(
    name: String,
    change: Change,
    parts: Parts<'a>,
    count: &dyn Fn(&str) -> Option<usize>,
) -> Result<Source<'a>> {
    let first = parts.values().next().context("it has no parts")?;
    let stored_as = match first.dtype() {
        Dtype::F32 => ggml_type::F32,
        Dtype::F16 => ggml_type::F16,
        Dtype::BF16 => ggml_type::BF16,
        other => bail!("it is stored as {other:?}, and only F32, F16 and BF16 can be converted"),
    };
    let shape = first.shape();
    ensure!((1..=3).contains(&shape.len()) && !shape.contains(&0), "it cannot have the shape {shape:?}");
    let mut ne = [1; 4];
    ne.iter_mut().zip(shape.iter().rev()).for_each(|(len, &given)| *len = given);
    let (bytes, size) = (first.data(), stored_as.block_bytes());

    let data: Box<dyn Fn() -> Cow<'a, [u8]>> = match change {
        Change::PairRotaryHalves(key) => {
            let (n_heads, n_rows) = (count(key).unwrap_or(1), shape[0]);
            ensure!(n_rows.is_multiple_of(2 * n_heads), "its {n_rows} rows do not make {n_heads} heads");
            Box::new(move || {
                bytes.chunks(bytes.len() / n_heads).flat_map(|head| transposed(head, 2, bytes.len() / n_rows)).collect()
            })
        }
        Change::Transpose if shape.len() == 2 => {
            ne.swap(0, 1);
            Box::new(move || transposed(bytes, ne[0], size).into())
        }
        Change::Half(half) => {
            ensure!(ne[1].is_multiple_of(2), "its {} rows have no halves", ne[1]);
            ne[1] /= 2;
            Box::new(move || Vec::from_iter(bytes.chunks(ne[0] * ne[1] * size).skip(half).step_by(2)).concat().into())
        }
        Change::Expert => {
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

pub fn vector<'a>((name, values): Derived) -> Source<'a> {
    let shape = Shape { name: name.into(), ty: ggml_type::F32, ne: [values.len(), 1, 1, 1] };
    let data = move || Ok(values.iter().flat_map(|value| value.to_le_bytes()).collect());
    Source { shape, stored_as: ggml_type::F32, file: 0, data: Box::new(data) }
}

/// Swaps the rows and columns of a matrix whose cells have `cell` bytes.
fn transposed(matrix: &[u8], n_rows: usize, cell: usize) -> Vec<u8> {
    let row_bytes = matrix.len() / n_rows;
    let mut out = Vec::with_capacity(matrix.len());
    for column in (0..row_bytes).step_by(cell) {
        matrix.chunks(row_bytes).for_each(|row| out.extend_from_slice(&row[column..column + cell]));
    }
    out
}
