//! Weights that a file holds with a Hadamard transform folded in, which spreads outliers before they are quantized.
//!
//! Such a matrix is `W D H`. `D` flips some signs, `H` mixes each block of a row, and each is its own inverse. So the
//! product with `H D x` is `W x`, and a row `z` of such a table stands for `D H z`.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use ggml_client::{Tensor, TensorSpec, Type};

use crate::{ArchTraits, Constant, GraphBuilder, Keys, Site, Source, Weight, WeightSpec};

/// The matrices that may be folded.
const MATRICES: &str = "attn_q attn_k attn_v attn_qkv attn_gate attn_output ssm_out ffn_gate ffn_up ffn_down \
    ffn_gate_exps ffn_up_exps ffn_gate_up_exps ffn_down_exps ffn_gate_shexp ffn_up_shexp ffn_down_shexp";
const TABLE: &str = "token_embd.weight";
const OUTPUT: &str = "output.weight";
/// `H` for this size takes 256 MiB.
const MAX_BLOCK: usize = 8192;

/// The transform that one weight has folded in.
#[derive(Clone, Copy, Debug)]
pub struct Fold {
    hadamard: Weight,
    signs: Option<Weight>,
    /// The counts of key heads and of value heads, if the columns are grouped by key head and the input is not.
    regroup: Option<[usize; 2]>,
}

impl Fold {
    /// What the matrix must be applied to in place of `x`.
    pub(crate) fn input<'g>(self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let x = self.regroup.map_or(x, |[n_head_k, n_head]| {
            let by_head = x.reshape([x.dim(0) / n_head, n_head_k, n_head / n_head_k, x.n_elements() / x.dim(0)]);
            by_head.permute([0, 2, 1, 3]).reshape(x.shape())
        });
        self.flip(builder, x).hadamard(builder.weight(self.hadamard))
    }

    /// What rows of the table stand for.
    pub(crate) fn restore<'g>(self, builder: &GraphBuilder<'g>, rows: Tensor<'g>) -> Tensor<'g> {
        self.flip(builder, rows.hadamard(builder.weight(self.hadamard)))
    }

    fn flip<'g>(self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.signs.map_or(x, |signs| x * builder.weight(signs))
    }
}

fn key(name: &str) -> String {
    format!("prism.hadamard.{name}")
}

fn choice(keys: Keys<'_>, name: &str, known: &[&str]) -> Result<String> {
    let found: String = keys.get(&key(name))?;
    ensure!(known.contains(&found.as_str()), "'{}' cannot be '{found}'", key(name));
    Ok(found)
}

/// The signs for each width of input.
fn read_signs(keys: Keys<'_>) -> Result<HashMap<usize, Arc<[f32]>>> {
    let widths = keys.required_list::<usize>(&key("sign_widths"))?;
    let values = key("sign_values");
    let all = keys.required_list::<i32>(&values)?;
    ensure!(all.iter().all(|sign| [-1, 1].contains(sign)), "'{values}' may hold only 1 and -1");
    ensure!(widths.iter().sum::<usize>() == all.len(), "'{values}' is not as long as its widths together");
    let mut rest = all.into_iter().map(|sign| sign as f32);
    Ok(widths.into_iter().map(|width| (width, rest.by_ref().take(width).collect())).collect())
}

/// The names of the folded tensors.
fn read_names(source: &Source<'_>) -> Result<HashSet<String>> {
    let mut names: HashSet<String> = source.keys.required_list(&key("weight_names"))?.into_iter().collect();
    for name in &names {
        let kind = name.strip_suffix(".weight").and_then(|stem| stem.splitn(3, '.').nth(2));
        let is_matrix = name == OUTPUT || MATRICES.split(' ').any(|known| Some(known) == kind);
        ensure!(is_matrix, "the tensor '{name}' cannot have a Hadamard transform folded in");
        ensure!(source.synthetic || source.tensors.contains_key(name), "the folded tensor '{name}' is missing");
    }
    for name in source.keys.list::<String>(&key("inverse_weight_names"))?.unwrap_or_default() {
        ensure!(name == TABLE, "the tensor '{name}' cannot have a Hadamard transform folded in");
        names.insert(name);
    }
    let tied = names.contains(TABLE) && !source.tensors.contains_key(OUTPUT);
    let stated = source.keys.or(&key("tied_output"), false)?;
    ensure!(source.synthetic || stated == tied, "'{}' does not fit the file's tensors", key("tied_output"));
    Ok(names)
}

/// Finds the folded weights, and appends the constants that their transforms need.
pub(crate) fn declare(
    source: &Source<'_>,
    arch: ArchTraits,
    weights: &mut Vec<WeightSpec>,
) -> Result<HashMap<Weight, Fold>> {
    let keys = source.keys;
    match keys.optional::<usize>(&key("version"))? {
        None => return Ok(HashMap::new()),
        Some(1 | 2) => {}
        Some(other) => bail!("version {other} of folded Hadamard transforms is unknown"),
    }
    let architecture = keys.architecture;
    ensure!(arch.supports_folding, "a '{architecture}' model cannot have Hadamard transforms folded in");
    choice(keys, "transform", &["normalized-sylvester-walsh-hadamard"])?;
    choice(keys, "axis", &["input-last-dimension"])?;
    let has_signs = choice(keys, "sign_mode", &["identity", "explicit"])? == "explicit";
    let signs = has_signs.then(|| read_signs(keys)).transpose()?;
    let names = read_names(source)?;
    let block: usize = keys.get(&key("block_size"))?;
    ensure!(
        block.is_power_of_two() && block <= MAX_BLOCK,
        "'{}' is no power of two up to {MAX_BLOCK}",
        key("block_size")
    );
    let regroups = keys.or(&key("gdn_v_grouped"), false)?;

    let mut folds = HashMap::new();
    for at in 0..weights.len() {
        let WeightSpec { tensor: TensorSpec { name, shape: [width, ..], .. }, site, .. } = &weights[at];
        if !names.contains(name) {
            continue;
        }
        let width: usize = *width;
        let site: Site = *site;
        ensure!(width.is_multiple_of(block), "the rows of '{name}' are not whole blocks of {block}");
        let own = signs.as_ref().map(|all| all.get(&width).with_context(|| format!("there are no signs for '{name}'")));
        let own = own.transpose()?.cloned();
        let n_head = || anyhow::Ok([keys.get("ssm.group_count")?, keys.get("ssm.time_step_rank")?]);
        let regroup = (regroups && name.ends_with(".ssm_out.weight")).then(n_head).transpose()?;
        let mut constant = |name: String, shape: [usize; 2], values| {
            let tensor = TensorSpec::new(key(&name), Type::F32, shape);
            weights.push(WeightSpec { tensor, site, lazy: false, bound: None, constant: Some(values) });
            Weight(weights.len() - 1)
        };
        let hadamard = constant(block.to_string(), [block; 2], Constant::Hadamard);
        let signs = own.map(|own| constant(format!("signs.{width}"), [width, 1], Constant::Values(own)));
        folds.insert(Weight(at), Fold { hadamard, signs, regroup });
    }
    Ok(folds)
}
