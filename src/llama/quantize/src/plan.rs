//! The files that quantizing will make, and the writing of them.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use ggml_abi::{GGML_QNT_VERSION, ggml_type as T};
use ggml_gguf::{Header, Text, Value, Writer};

use crate::encode::Conversion;
use crate::recipe::layer_in;
use crate::rules::Category;
use crate::{Ftype, Model, Recipe, Shape};

/// More than this at a time is no faster.
const MAX_CHUNK_BYTES: usize = 16 << 20;

/// An importance matrix (imatrix): for each tensor's name, how much an error costs in each column of each of its
/// matrices.
pub type Imatrix<'a> = HashMap<&'a str, &'a [f32]>;

/// A tensor of the model that is read.
pub struct Source<'a> {
    pub shape: Shape,
    /// The type of the bytes that `data` gives.
    pub stored_as: T,
    /// Which of the output files it goes to.
    pub file: usize,
    pub data: Box<dyn Fn() -> Result<Cow<'a, [u8]>> + 'a>,
}

#[derive(Default)]
pub struct Options<'a> {
    pub imatrix: Option<Imatrix<'a>>,
    pub allow_requantize: bool,
    /// Layers to leave out. The later ones move up.
    pub pruned_layers: BTreeSet<usize>,
    /// Metadata to set last of all.
    pub metadata: Vec<(Text, Value)>,
}

struct Step<'a> {
    source: Source<'a>,
    ty: T,
    imatrix: Option<&'a [f32]>,
}

pub struct Plan<'a> {
    headers: Vec<Header>,
    steps: Vec<Step<'a>>,
    /// Why the files cannot be written, though their sizes are known.
    deferred_error: Option<String>,
}

impl Step<'_> {
    /// Drops an imatrix that is of no use, and fails for one that cannot be meant for this tensor.
    fn check(&mut self, ftype: Option<Ftype>, options: &Options) -> Result<()> {
        let from = self.source.stored_as;
        let to = self.ty;
        let Shape { name, ne, .. } = &self.source.shape;
        if from == to {
            return Ok(());
        }
        ensure!(ggml_quant::can_decode(from) && ggml_quant::can_encode(to), "{from} cannot be turned into {to}");
        ensure!(options.allow_requantize || !from.is_quantized(), "it is {from}, and requantizing is not allowed");
        let category = Category::of(name);
        let expected = ne[0] * ne[2] * ne[3];
        if let Some(wrong_size) = self.imatrix.take_if(|values| values.len() != expected) {
            ensure!(
                category == Category::TokenEmbd,
                "its importance matrix has {} values, not {expected}",
                wrong_size.len()
            );
        }
        let is_finite = self.imatrix.into_iter().flatten().all(|value| value.is_finite());
        ensure!(is_finite, "its importance matrix holds an infinity or a NaN");
        let needs_imatrix = matches!(to, T::IQ1_S | T::IQ1_M | T::IQ2_XXS | T::IQ2_XS | T::IQ2_S | T::IQ3_XXS)
            || to == T::Q2_K && ftype == Some(Ftype::Q2_K_S);
        if needs_imatrix && self.imatrix.is_none() && !matches!(category, Category::TokenEmbd | Category::Output) {
            bail!("{to} is too coarse without an importance matrix");
        }
        Ok(())
    }
}

/// A tensor's name once layers are pruned, unless it goes with them.
fn renumbered(name: &str, pruned: &BTreeSet<usize>) -> Option<String> {
    let mut name = name.to_owned();
    if !pruned.is_empty()
        && let Some((layer, digits)) = layer_in(&name)
    {
        if pruned.contains(&layer) {
            return None;
        }
        name.replace_range(digits, &(layer - pruned.range(..layer).count()).to_string());
    }
    Some(name)
}

fn first_header(original: &Header, model: &Model, recipe: &Recipe, options: &Options) -> Result<Header> {
    let mut header = Header::default();
    for (key, value) in original.entries().filter(|(key, _)| !key.as_bytes().starts_with(b"split.")) {
        header.set(key, value.clone())?;
    }
    header.set("general.quantization_version", GGML_QNT_VERSION)?;
    if let Some(ftype) = recipe.ftype {
        header.set("general.file_type", ftype as u32)?;
    }
    if let n_pruned @ 1.. = options.pruned_layers.range(..model.n_layer).count() {
        header.set(format!("{}.block_count", model.architecture), (model.n_layer - n_pruned) as u32)?;
    }
    for (key, value) in &options.metadata {
        header.set(key, value.clone())?;
    }
    Ok(header)
}

impl<'a> Plan<'a> {
    /// Only the metadata of `original` is read.
    pub fn new(
        original: &Header,
        mut sources: Vec<Source<'a>>,
        recipe: &Recipe,
        options: &Options<'a>,
    ) -> Result<Self> {
        let layer = |name: &str| if name.starts_with("blk.") { layer_in(name).map(|(layer, _)| layer) } else { None };
        let order = |name: &str| (layer(name), name.to_owned());
        sources.sort_by_cached_key(|source| order(&source.shape.name));
        let mut steps = Vec::new();
        for mut source in sources {
            let imatrix = options.imatrix.as_ref().and_then(|all| all.get(source.shape.name.as_str()).copied());
            if let Some(name) = renumbered(&source.shape.name, &options.pruned_layers) {
                source.shape.name = name;
                steps.push(Step { ty: source.shape.ty, source, imatrix });
            }
        }

        let model = Model::from_header(original);
        let shapes: Vec<_> = steps.iter().map(|step| step.source.shape.clone()).collect();
        let mut headers = vec![first_header(original, &model, recipe, options)?];
        let mut deferred_error = None;
        for (step, ty) in steps.iter_mut().zip(recipe.choose(&model, &shapes, options.imatrix.is_some())) {
            step.ty = ty;
            let error = step.check(recipe.ftype, options).err();
            let Source { shape, file, .. } = &step.source;
            deferred_error = deferred_error.or(error.map(|error| format!("tensor '{}': {error}", shape.name)));
            headers.resize_with(headers.len().max(file + 1), Header::default);
            headers[*file].add_tensor(&shape.name, ty, shape.ne)?;
        }
        steps.sort_by_key(|step| step.source.file);
        if let count @ 2.. = u16::try_from(headers.len())? {
            for (index, header) in (0u16..).zip(&mut headers) {
                header.set("split.no", index)?;
                header.set("split.count", count)?;
                header.set("split.tensors.count", i32::try_from(steps.len())?)?;
            }
        }
        Ok(Self { headers, steps, deferred_error })
    }

    /// One for each file.
    pub fn headers(&self) -> &[Header] {
        &self.headers
    }

    /// Fails if writing would, for a reason that is known already.
    pub fn check(&self) -> Result<()> {
        self.deferred_error.as_ref().map_or(Ok(()), |deferred_error| bail!("{deferred_error}"))
    }

    /// The bytes of tensor data before and after.
    pub fn sizes(&self) -> (u64, u64) {
        let bytes = |ty: T, step: &Step| ty.checked_bytes(step.source.shape.ne).unwrap_or(0) as u64;
        let sizes = self.steps.iter().map(|step| (bytes(step.source.stored_as, step), bytes(step.ty, step)));
        sizes.fold((0, 0), |sum, size| (sum.0 + size.0, sum.1 + size.1))
    }

    /// A line about each tensor.
    pub fn describe(&self) -> impl Iterator<Item = String> {
        self.steps.iter().map(|Step { source: Source { shape, stored_as, .. }, ty, .. }| {
            format!("{:<36} {:?} {stored_as} -> {ty}", shape.name, shape.ne)
        })
    }

    /// Writes one file. 0 for `n_threads` or `max_bytes` means no limit.
    ///
    /// `progress` learns of each piece of work: the tensor's name, and how many of its source bytes are newly done.
    pub fn write(
        &self,
        file: usize,
        out: impl Write,
        (n_threads, max_bytes): (usize, usize),
        mut progress: impl FnMut(&str, usize),
    ) -> Result<()> {
        self.check()?;
        let n_cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let or_limit = |asked: usize, limit: usize| if asked == 0 { limit } else { asked.min(limit) };
        let pool = rayon::ThreadPoolBuilder::new().num_threads(or_limit(n_threads, n_cpus)).build()?;
        let mut writer = Writer::new(out, &self.headers[file])?;
        for Step { source, ty, imatrix } in self.steps.iter().filter(|step| step.source.file == file) {
            let name = &source.shape.name;
            let ne = source.shape.ne;
            let conversion = Conversion { from: source.stored_as, to: *ty, ne, imatrix: *imatrix };
            let write = |bytes: &[u8], n_read| {
                progress(name, n_read);
                Ok(writer.write_part(bytes)?)
            };
            (source.data)()
                .and_then(|data| conversion.run(&data, or_limit(max_bytes, MAX_CHUNK_BYTES), &pool, write))
                .with_context(|| format!("tensor '{name}'"))?;
        }
        Ok(writer.finish().map(drop)?)
    }
}
