use ggml_abi::ggml_type;
use ggml_gguf::{ALIGNMENT_KEY, Error, Header, Strings, Value, Writer};

/// A file built by hand from the format's description.
struct File(Vec<u8>);

impl File {
    fn new(n_tensors: u64, n_entries: u64) -> Self {
        Self(b"GGUF".to_vec()).u32(3).u64(n_tensors).u64(n_entries)
    }

    fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    fn u32(self, value: u32) -> Self {
        self.bytes(&value.to_le_bytes())
    }

    fn u64(self, value: u64) -> Self {
        self.bytes(&value.to_le_bytes())
    }

    fn string(self, text: &str) -> Self {
        self.u64(text.len() as u64).bytes(text.as_bytes())
    }

    fn tensor(self, name: &str, ne: &[u64], ty: u32, offset: u64) -> Self {
        ne.iter().fold(self.string(name).u32(ne.len() as u32), |file, &len| file.u64(len)).u32(ty).u64(offset)
    }

    fn pad(mut self) -> Self {
        self.0.resize(self.0.len().next_multiple_of(32), 0);
        self
    }

    fn refusal(self) -> String {
        Header::parse(&self.bytes(&[0; 64]).0).unwrap_err().to_string()
    }
}

fn sample() -> Vec<u8> {
    let file = File::new(2, 3).string("count").u32(4).u32(7);
    let file = file.string("words").u32(9).u32(8).u64(3).string("a\0b").string("").string("ü");
    let file = file.string("flags").u32(9).u32(7).u64(2).bytes(&[0, 1]);
    let file = file.tensor("bytes", &[3], 24, 0).tensor("halves", &[1, 2], 1, 32).pad();
    file.bytes(&[1, 2, 3]).pad().bytes(&[4, 5, 6, 7]).pad().0
}

#[test]
fn reads_values_and_tensors() {
    let file = sample();
    let header = Header::parse(&file).unwrap();
    assert_eq!(header.get("count").unwrap().to_integer::<i8>(), Some(7));
    assert_eq!(header.get("count").unwrap().get::<i32>(), None);
    assert_eq!(header.get("flags").unwrap().as_slice(), Some(&[false, true][..]));
    let words = header.get("words").unwrap().as_strings().unwrap();
    assert_eq!(words.iter().collect::<Vec<_>>(), [b"a\0b".as_slice(), b"", "ü".as_bytes()]);
    assert_eq!(words.get_c_str(2), Some(c"ü"));
    let halves = header.tensor("halves").unwrap();
    assert_eq!((halves.ty, halves.ne), (ggml_type::F16, [1, 2, 1, 1]));
    assert_eq!(header.tensor_data(&file, halves).unwrap(), [4, 5, 6, 7]);
}

#[test]
fn writes_the_same_bytes() {
    let mut header = Header::default();
    header.set("flags", 0u8).unwrap();
    header.set("count", 7u32).unwrap();
    header.set("words", Strings::from_iter(["a\0b", "", "ü"])).unwrap();
    header.set("flags", vec![false, true]).unwrap();
    header.add_tensor("bytes", ggml_type::I8, [3, 1, 1, 1]).unwrap();
    header.add_tensor("halves", ggml_type::F16, [1, 2, 1, 1]).unwrap();
    let mut writer = Writer::new(Vec::new(), &header).unwrap();
    assert!(writer.write_tensor(&[1, 2]).is_err() && writer.write_tensor(&[1; 4]).is_err());
    writer.write_tensor(&[1, 2, 3]).unwrap();
    writer.write_part(&[4]).unwrap();
    writer.write_part(&[5, 6, 7]).unwrap();
    assert_eq!(writer.finish().unwrap(), sample());
    assert!(Writer::new(Vec::new(), &header).unwrap().finish().is_err());
}

#[test]
fn tensors_move_with_types_and_alignment() {
    let mut header = Header::default();
    header.add_tensor("a", ggml_type::F32, [32, 3, 1, 1]).unwrap();
    header.add_tensor("b", ggml_type::F32, [1, 0, 1, 1]).unwrap();
    header.set_tensor_type("a", ggml_type::Q8_0).unwrap();
    assert_eq!(header.tensors()[1].offset, 128);
    header.set(ALIGNMENT_KEY, 256u32).unwrap();
    assert_eq!(header.tensors()[1].offset, 256);
    assert!(matches!(header.set_tensor_type("a", ggml_type::Q4_K), Err(Error::PartialBlock { .. })));
    assert!(matches!(header.set(ALIGNMENT_KEY, Value::U32(48)), Err(Error::Alignment)));
    assert_eq!(Header::parse(&header.to_bytes()).unwrap().tensors(), header.tensors());
}

#[test]
fn every_cut_is_noticed() {
    let file = sample();
    for len in 1..file.len() - 28 {
        let error = Header::parse(&file[..len]).and_then(|header| header.check_data(len as u64)).unwrap_err();
        assert!(error.to_string().contains("cut off"), "at {len}: {error}");
    }
}

#[test]
fn refusals_name_the_cause() {
    let magic = || File(b"GGUF".to_vec());
    let tensor = |ne: &[u64], ty| File::new(1, 0).tensor("t", ne, ty, 0);
    let cases = [
        (File(b"<htm".to_vec()), "not a GGUF file: it starts with \"<htm\""),
        (magic().u32(1), "too old"),
        (magic().u32(4), "newer"),
        (magic().u32(3 << 24), "big-endian"),
        (File::new(u64::MAX, 0), "cut off"),
        (File::new(0, 1 << 40), "cut off"),
        (File::new(0, 1).u64(1 << 62), "cut off"),
        (File::new(0, 1).string("k").u32(9).u32(12).u64(1 << 61), "cut off"),
        (File::new(0, 1).string("k").u32(9).u32(8).u64(1 << 29), "cut off"),
        (File::new(0, 1).string("k").u32(9).u32(9), "invalid value type 9"),
        (File::new(0, 1).string(""), "key is empty"),
        (File::new(0, 2).string("k").u32(4).u32(0).string("k"), "twice"),
        (File::new(0, 1).string(ALIGNMENT_KEY).u32(4).u32(0), "power of two"),
        (tensor(&[1; 5], 0), "5 dimensions"),
        (tensor(&[32], 4), "retired type 4"),
        (tensor(&[33], 2), "not whole blocks"),
        (tensor(&[u64::MAX, 0], 0), "negative"),
        (tensor(&[1 << 31, 1 << 31], 0), "overflows"),
        (File::new(1, 0).tensor(&"n".repeat(64), &[1], 0, 0), "longer than 63"),
        (File::new(2, 0).tensor("t", &[1], 0, 0).tensor("t", &[1], 0, 32), "twice"),
        (File::new(2, 0).tensor("t", &[1], 0, 0).tensor("u", &[1], 0, 0), "not at 32"),
    ];
    for (file, cause) in cases {
        let message = file.refusal();
        assert!(message.contains(cause), "expected '{cause}' in '{message}'");
    }
}

#[test]
fn a_source_of_unknown_length_is_not_trusted() {
    let array = |len| File::new(0, 1).string("k").u32(9).u32(12).u64(len).0;
    assert!(matches!(Header::read(&array(1 << 30)[..], u64::MAX), Err(Error::CutOff(_))));
    assert!(matches!(Header::read(&array(1 << 31)[..], u64::MAX), Err(Error::TooLong(_))));
}
