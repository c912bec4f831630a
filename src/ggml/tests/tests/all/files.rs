use ggml_core::gguf::{File, Tensors};
use ggml_tests::*;

/// A file whose tensors came from a device, and their values.
fn written() -> (Vec<u8>, [Vec<f32>; 2]) {
    let context = context();
    let mut file = File::default();
    let mut bytes = Vec::new();
    let tensors = [("first", [3, 5]), ("second", [7, 1])].map(|(name, shape)| {
        let tensor = floats(*context, &shape);
        tensor.set_name(name);
        tensor
    });
    let _buffer = weights(*context, mock::device(Default::default()).0.buffer_type(), 1);
    for &tensor in tensors.iter() {
        file.add_tensor(tensor).unwrap();
    }
    file.write(&mut bytes, false).unwrap();
    (bytes, tensors.map(get))
}

#[test]
fn tensors_survive_a_round_trip() {
    let (bytes, values) = written();
    let (file, context) = File::read(&bytes[..], 100, bytes.len() as u64, Tensors::Load).unwrap();
    // SAFETY: its tensors are used only here.
    let context = unsafe { context.unwrap().aliased() };
    assert_eq!(context.tensors().skip(1).map(get).collect::<Vec<_>>(), values);
    assert_eq!(file.data_offset(), 100 + file.header.to_bytes().len() as u64);
}

#[test]
fn a_file_that_is_cut_off_can_be_described_but_not_loaded() {
    let (bytes, _) = written();
    let read = |tensors| File::read(&bytes[..bytes.len() - 40], 0, bytes.len() as u64 - 40, tensors);
    // SAFETY: its tensors are used only here.
    let context = unsafe { read(Tensors::Describe).unwrap().1.unwrap().aliased() };
    assert!(context.tensors().all(|tensor| tensor.data().is_null()));
    assert!(matches!(read(Tensors::Load), Err(ggml_gguf::Error::DataCutOff { .. })));
}

#[test]
fn a_tensor_without_data_is_an_error() {
    let context = context();
    let mut file = File::default();
    file.add_tensor(floats(*context, &[4])).unwrap();
    assert!(file.write(Vec::new(), true).is_ok());
    assert!(file.write(Vec::new(), false).unwrap_err().to_string().contains("has no data"));
}
