use ggml_abi::ggml_type as T;
use ggml_gguf::{Header, Value};
use llama_quantize::{Ftype, Model, Options, Override, Plan, Recipe, Shape, Source};

fn shape(name: impl Into<String>, ne: [usize; 4]) -> Shape {
    Shape { name: name.into(), ty: T::F32, ne }
}

fn types(recipe: &Recipe, n_expert: usize, tensors: &[Shape]) -> Vec<T> {
    recipe.choose(&Model { architecture: "llama".into(), n_layer: 16, n_expert, n_gqa: 4 }, tensors, false)
}

fn matrices(names: &[&str]) -> Vec<Shape> {
    names.iter().map(|name| shape(format!("{name}.weight"), [256, 4, 1, 1])).collect()
}

#[test]
fn q4_k_m_gives_more_bits_to_the_outer_layers_and_every_third() {
    let downs = Vec::from_iter((0..16).map(|layer| shape(format!("blk.{layer}.ffn_down.weight"), [256, 4, 1, 1])));
    let chosen = types(&Recipe::new(Some(Ftype::Q4_K_M)), 0, &downs);
    assert_eq!(Vec::from_iter((0..16).filter(|&layer| chosen[layer] == T::Q6_K)), [0, 1, 4, 7, 10, 13, 14, 15]);
    assert_eq!(chosen[2], T::Q4_K);
}

#[test]
fn categories_and_shapes_decide() {
    let recipe = Recipe::new(Some(Ftype::Q4_K_S));
    assert_eq!(types(&recipe, 0, &matrices(&["token_embd"])), [T::Q6_K]);
    assert_eq!(
        types(&recipe, 0, &matrices(&["token_embd", "output", "blk.0.ffn_gate_inp"])),
        [T::Q4_K, T::Q6_K, T::F32]
    );
    assert_eq!(types(&recipe, 8, &matrices(&["blk.0.attn_k", "blk.0.attn_output"])), [T::Q8_0, T::Q5_K]);
    let odd = [[96, 4, 1, 1], [100, 4, 1, 1], [256, 1, 1, 1]].map(|ne| shape("blk.0.attn_q.weight", ne));
    assert_eq!(types(&recipe, 0, &odd), [T::Q5_0, T::F16, T::F32]);
}

#[test]
fn overrides_come_first() {
    let overrides = vec![Override::new(r"blk\.[01]\.attn", T::Q8_0).unwrap(), Override::new("attn", T::Q2_K).unwrap()];
    let recipe = Recipe {
        overrides,
        token_embedding_type: Some(T::F16),
        keeps_output: true,
        is_pure: true,
        ..Recipe::new(Some(Ftype::Q4_K_M))
    };
    let tensors = matrices(&["token_embd", "output", "blk.1.attn_v", "blk.2.attn_v", "blk.0.ffn_down"]);
    assert_eq!(types(&recipe, 0, &tensors), [T::F16, T::F32, T::Q8_0, T::Q2_K, T::Q4_K]);
    assert!(Override::new("(", T::F16).is_err());
}

const EXPERTS: [usize; 4] = [256, 70, 2, 1];

fn values() -> Vec<f32> {
    (0..EXPERTS.iter().product()).map(|at: usize| (at as f32 * 0.7).sin()).collect()
}

fn source<'a>(name: &str, file: usize, values: &[f32]) -> Source<'a> {
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    Source { shape: shape(name, EXPERTS), stored_as: T::F32, file, data: Box::new(move || Ok(bytes.clone().into())) }
}

fn plan<'a>(ftype: Ftype, sources: Vec<Source<'a>>, options: &Options<'a>) -> Plan<'a> {
    let mut header = Header::default();
    header.set("general.architecture", "llama").unwrap();
    header.set("llama.block_count", 3u32).unwrap();
    header.set("split.count", 7u16).unwrap();
    Plan::new(&header, sources, &Recipe::new(Some(ftype)), options).unwrap()
}

fn written(plan: &Plan, file: usize, limits: (usize, usize)) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    plan.write(file, &mut bytes, limits, |_, _| ()).map(|()| bytes)
}

#[test]
fn each_expert_has_its_own_importance_whatever_the_threads_and_memory() {
    let name = "blk.0.ffn_up_exps.weight";
    let values = values();
    let imatrix = Vec::from_iter((0..512).map(|at| 1.0 + (at * at % 37) as f32));
    let options = Options { imatrix: Some([(name, &imatrix[..])].into()), ..Options::default() };
    let plan = plan(Ftype::Q4_K_M, vec![source(name, 0, &values)], &options);
    let file = written(&plan, 0, (0, 0)).unwrap();
    assert_eq!(written(&plan, 0, (1, 500)).unwrap(), file);

    let header = Header::parse(&file).unwrap();
    assert_eq!((header.get("general.file_type"), header.get("split.count")), (Some(&Value::U32(15)), None));
    let data = header.tensor_data(&file, &header.tensors()[0]).unwrap();
    let mut second = vec![0; data.len() / 2];
    ggml_quant::encode(T::Q4_K, &values[values.len() / 2..], &mut second, Some(&imatrix[256..]));
    assert!(data.ends_with(&second));
}

#[test]
fn pruning_renumbers_and_splits_are_kept() {
    let sources =
        (0..3).map(|layer| source(&format!("blk.{layer}.ffn_up_exps.weight"), layer / 2, &values())).collect();
    let plan = plan(Ftype::F16, sources, &Options { pruned_layers: [1, 9].into(), ..Options::default() });
    let [first, second] = [0, 1].map(|file| Header::parse(&written(&plan, file, (0, 0)).unwrap()).unwrap());
    assert_eq!((first.get("llama.block_count"), first.tensors().len()), (Some(&Value::U32(2)), 1));
    assert_eq!(
        (second.get("split.no"), second.get("split.tensors.count")),
        (Some(&Value::U16(1)), Some(&Value::I32(2)))
    );
    assert!(second.tensor("blk.1.ffn_up_exps.weight").is_some());
}

#[test]
fn errors_name_their_tensor() {
    let name = "blk.0.ffn_up_exps.weight";
    let fault = |ftype, source, options: &Options<'static>| {
        let message = format!("{:#}", written(&plan(ftype, vec![source], options), 0, (0, 0)).unwrap_err());
        message.strip_prefix(&format!("tensor '{name}': ")).unwrap().to_owned()
    };
    let plain = Options::default();
    let sound = || source(name, 0, &values());
    let filled = |value| source(name, 0, &vec![value; values().len()]);
    assert_eq!(fault(Ftype::IQ2_XS, sound(), &plain), "iq2_xs is too coarse without an importance matrix");
    assert_eq!(
        fault(Ftype::Q4_0, Source { stored_as: T::Q8_0, ..sound() }, &plain),
        "it is q8_0, and requantizing is not allowed"
    );
    assert_eq!(fault(Ftype::Q8_0, filled(f32::NAN), &plain), "it holds an infinity or a NaN");
    assert_eq!(fault(Ftype::F16, filled(1e6), &plain), "its values are too large for f16");
    let short = Options { imatrix: Some([(name, &[1.0f32; 256][..])].into()), ..Options::default() };
    assert_eq!(fault(Ftype::Q4_0, sound(), &short), "its importance matrix has 256 values, not 512");
}
