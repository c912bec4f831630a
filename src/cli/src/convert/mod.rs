//! `guanaco convert`: from a Hugging Face model to GGUF.

mod architectures;
mod config;
mod destination;
mod edit;
mod folder;
mod generation;
mod hub;
mod layout;
mod libllama;
mod requantize;
mod vocabulary;
mod weights;

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use architectures::Architecture;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use folder::Folder;
use generation::Generation;
use ggml_abi::ggml_type;
use ggml_gguf::Header;
use indicatif::HumanBytes;
use libllama::Libllama;
use llama_quantize::{Ftype, Options, Plan, Recipe, Source};
pub use requantize::is_gguf;
use vocabulary::Tokenizer;
use weights::Weights;

use crate::output::{errln, outln};

/// Turn a Hugging Face model into a GGUF file, or quantize a GGUF file
#[derive(clap::Args)]
pub struct Convert {
    /// A folder with config.json and safetensors, a name on the hub such as openai-community/gpt2, or a GGUF file
    source: PathBuf,

    /// The file to write [default: NAME-TYPE.gguf]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// How to store the matrices [default: BF16 if the model has that, else F16]
    #[arg(short = 't', long = "type", value_name = "TYPE", ignore_case = true, value_parser = ftype_parser())]
    ftype: Option<Ftype>,

    /// The branch, tag or commit of a model on the hub [default: main]
    #[arg(long, value_name = "REVISION")]
    revision: Option<String>,

    /// The value of tokenizer.ggml.pre, for a tokenizer that is not recognised
    #[arg(long, value_name = "NAME", hide_possible_values = true)]
    #[arg(value_parser = PossibleValuesParser::new(llama_tokenizer::pre_tokenizer_names()))]
    pre_tokenizer: Option<String>,

    /// A key of config.json that is not understood, and that you know the model does not use
    #[arg(long = "ignore-setting", value_name = "KEY")]
    ignored_settings: Vec<String>,
}

/// The error for a model that is sound, but has something that cannot be converted.
#[derive(Debug)]
struct Unsupported(String);

impl fmt::Display for Unsupported {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}\nllama.cpp's convert_hf_to_gguf.py takes more models, and Guanaco runs its files", self.0)
    }
}

impl std::error::Error for Unsupported {}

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
        // Converting needs no GPU, and starting one would compile its self-test.
        for (name, value) in [("CUDA_VISIBLE_DEVICES", ""), ("GGML_DISABLE_VULKAN", "1")] {
            // SAFETY: the command has started no thread yet.
            unsafe { std::env::set_var(name, value) };
        }
        let libllama = Libllama::open()?;
        let output = if is_gguf(&self.source) { self.requantize(&libllama)? } else { self.convert(&libllama)? };
        outln!("{}", output.display());
        Ok(())
    }

    fn requantize(self, libllama: &Libllama) -> Result<PathBuf> {
        ensure!(
            self.revision.is_none() && self.pre_tokenizer.is_none() && self.ignored_settings.is_empty(),
            "only --type and --output apply to a GGUF file"
        );
        let ftype =
            self.ftype.context("the source is GGUF already; to quantize it, name a type, such as --type Q4_K_M")?;
        requantize::requantize(libllama, &self.source, self.output, ftype)
    }

    fn convert(self, libllama: &Libllama) -> Result<PathBuf> {
        let folder = Folder::open(&self.source, self.revision.as_deref())?;
        let mut config = folder.required_config("config.json")?.into_text_config();
        let architecture = Architecture::of(&mut config)?;
        for key in &self.ignored_settings {
            config.ignore(key);
        }

        // All that can fail without the weights comes first, since they take long to fetch.
        let mut header = Header::default();
        header.set("general.architecture", architecture.name)?;
        header.set("general.type", "model")?;
        header.set("general.name", folder.name.as_str())?;
        let changes = architecture.describe(&config, &folder, &mut header)?;
        let generation = Generation::describe(&folder, &mut header)?;
        let tokenizer = Tokenizer::read(&folder, self.pre_tokenizer.as_deref())?;
        if let Some(output) = &self.output {
            destination::check(output, &[])?;
        }

        let weights = Weights::open(&folder)?;
        let mut tensors = layout::arrange(architecture, &header, changes.is_tied, weights.tensors()?)?;
        // After tokens were added, config.json's vocab_size is often out of step with the weights.
        let n_vocab = layout::n_vocab(&tensors)?;
        header.set(format!("{}.vocab_size", architecture.name), n_vocab as u32)?;
        let vocab = tokenizer.describe(&config, n_vocab, &mut header)?;
        generation.describe_tokens(&config, &vocab, &mut header)?;
        changes.apply(&mut tensors, &vocab)?;

        let ftype = self.ftype.unwrap_or_else(|| native_ftype(&tensors));
        let plan = Plan::new(&header, tensors, &Recipe::new(Some(ftype)), &Options::default())?;
        libllama.check_loads(&plan.headers()[0]).context("the converted model does not load")?;
        let output = self.output.unwrap_or_else(|| destination::default_path(&folder.name, ftype));
        destination::check(&output, &folder.source_files()?)?;
        destination::write(&plan, &output)?;
        folder.report_assumptions();
        errln!("{} in {}, {}", architecture.name, ftype.name(), HumanBytes(plan.sizes().1));
        Ok(output)
    }
}
