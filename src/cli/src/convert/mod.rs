//! `guanaco convert`: from a Hugging Face model to GGUF.

mod architectures;
mod config;
mod folder;
mod hub;
mod layout;
mod vocabulary;
mod weights;

use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use architectures::Architecture;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use config::Config;
use folder::Folder;
use ggml_abi::ggml_type;
use ggml_gguf::Header;
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use llama_quantize::{Ftype, Options, Plan, Recipe, Source};
use vocabulary::Tokenizer;
use weights::Weights;

use crate::output::{errln, outln};

/// Turn a Hugging Face model into a GGUF file
#[derive(clap::Args)]
pub struct Convert {
    /// A folder with config.json and safetensors, or a name on the hub such as HuggingFaceTB/SmolLM2-135M-Instruct
    source: PathBuf,

    /// The file to write [default: NAME-TYPE.gguf]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// How to store the matrices [default: BF16 if the model has that, else F16]
    #[arg(short = 't', long = "type", value_name = "TYPE", ignore_case = true, value_parser = ftype_parser())]
    ftype: Option<Ftype>,

    /// The value of tokenizer.ggml.pre, for a tokenizer that is not recognised
    #[arg(long, value_name = "NAME", hide_possible_values = true)]
    #[arg(value_parser = PossibleValuesParser::new(llama_tokenizer::pre_tokenizer_names()))]
    pre_tokenizer: Option<String>,
}

/// Offers the file types that need no importance matrix, since making one means running the model.
fn ftype_parser() -> impl TypedValueParser<Value = Ftype> {
    let offered = || Ftype::ALL.iter().copied().filter(|ftype| !ftype.needs_imatrix());
    PossibleValuesParser::new(offered().map(Ftype::name))
        .try_map(move |name| offered().find(|ftype| ftype.name().eq_ignore_ascii_case(&name)).context("unknown type"))
}

fn native_ftype(tensors: &[Source]) -> Ftype {
    let largest = tensors.iter().max_by_key(|tensor| tensor.shape.ne.iter().product::<usize>());
    if largest.is_some_and(|tensor| tensor.stored_as == ggml_type::BF16) { Ftype::BF16 } else { Ftype::F16 }
}

impl Convert {
    pub fn run(self) -> Result<()> {
        let folder = Folder::open(&self.source)?;
        let config = Config::new(folder.required_json("config.json")?);
        let architecture = Architecture::of(&config)?;

        // All that can fail without the weights comes first, since they take long to fetch.
        let mut header = Header::default();
        header.set("general.architecture", architecture.name)?;
        header.set("general.type", "model")?;
        header.set("general.name", folder.name.as_str())?;
        let derived = architecture.describe(&config, &folder, &mut header)?;
        let tokenizer = Tokenizer::read(&folder, self.pre_tokenizer.as_deref())?;
        let destination = self.output.as_deref().and_then(Path::parent).filter(|parent| !parent.as_os_str().is_empty());
        let destination = destination.unwrap_or(Path::new("."));
        ensure!(destination.is_dir(), "there is no folder {}", destination.display());
        ensure!(!self.output.as_deref().is_some_and(Path::is_dir), "the output must be a file, not a folder");

        let weights = Weights::open(&folder)?;
        let is_tied = config.flag("tie_word_embeddings")?.unwrap_or(true);
        let mut tensors = layout::arrange(architecture, &header, is_tied, weights.tensors()?)?;
        // Without an output matrix, libllama would use the token embedding as if it were tied.
        if architecture.has_lm_head() && !is_tied && !layout::has_output(&tensors) {
            let cause = "the weights have no lm_head, and config.json's tie_word_embeddings is false";
            ensure!(architecture.is_base_class(&config), "{cause}");
            eprintln!("{cause}: the model can give embeddings, but not text");
        }
        // After tokens were added, config.json's vocab_size is often out of step with the weights.
        let n_vocab = layout::n_vocab(&tensors)?;
        tokenizer.describe(&config, n_vocab, &mut header)?;
        header.set(format!("{}.vocab_size", architecture.name), n_vocab as u32)?;
        tensors.extend(derived.into_iter().map(layout::vector));
        let ftype = self.ftype.unwrap_or_else(|| native_ftype(&tensors));
        let plan = Plan::new(&header, tensors, &Recipe::new(Some(ftype)), &Options::default())?;
        let output = self.output.clone().unwrap_or_else(|| format!("{}-{}.gguf", folder.name, ftype.name()).into());
        write(&plan, destination, &output).with_context(|| format!("cannot write {}", output.display()))?;
        errln!("{} in {}, {}", architecture.name, ftype.name(), HumanBytes(plan.sizes().1));
        outln!("{}", output.display());
        Ok(())
    }
}

/// A temporary file that is removed unless it is persisted, so that no partial file gets the real name.
fn temp_file_in(folder: &Path) -> std::io::Result<tempfile::NamedTempFile> {
    let mut temp_file = tempfile::Builder::new();
    #[cfg(unix)]
    temp_file.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    temp_file.prefix(".guanaco-").suffix(".part").tempfile_in(folder)
}

fn write(plan: &Plan, folder: &Path, output: &Path) -> Result<()> {
    let style = ProgressStyle::with_template("converting [{bar:30}] {percent:>3}% {eta:>3} {wide_msg}")?;
    let bar =
        ProgressBar::new(plan.sizes().0).with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear);
    let temp_file = temp_file_in(folder)?;
    plan.write(0, BufWriter::new(temp_file.as_file()), (0, 0), |name, n_bytes| {
        bar.set_message(name.to_owned());
        bar.inc(n_bytes as u64);
    })?;
    Ok(temp_file.persist(output).map(drop).map_err(|error| error.error)?)
}
