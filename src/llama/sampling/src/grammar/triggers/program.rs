//! A pattern as instructions over bytes. Bytes, since a token may end inside a character.

/// The address of an instruction.
pub type Pc = usize;

#[derive(Clone, Copy, Default)]
pub struct ByteSet([u64; 4]);

impl ByteSet {
    pub fn of(class: impl Fn(u8) -> bool) -> Self {
        let mut set = Self::default();
        for byte in (0..=u8::MAX).filter(|&byte| class(byte)) {
            set.insert(byte);
        }
        set
    }

    pub fn contains(&self, byte: u8) -> bool {
        self.0[usize::from(byte / 64)] >> (byte % 64) & 1 == 1
    }

    pub fn insert(&mut self, byte: u8) {
        self.0[usize::from(byte / 64)] |= 1 << (byte % 64);
    }

    pub fn union(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] | other.0[word]))
    }

    pub fn complement(self) -> Self {
        Self(self.0.map(|word| !word))
    }
}

pub fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

#[derive(Clone, Copy)]
pub enum Assertion {
    Start,
    End,
    WordBoundary,
    NoWordBoundary,
}

impl Assertion {
    pub fn holds(self, text: &[u8], at: usize) -> bool {
        let is_boundary =
            || text[..at].last().copied().is_some_and(is_word) != text.get(at).copied().is_some_and(is_word);
        match self {
            Self::Start => at == 0,
            Self::End => at == text.len(),
            Self::WordBoundary => is_boundary(),
            Self::NoWordBoundary => !is_boundary(),
        }
    }
}

/// Targets are offsets from the instruction, so that code can be moved and copied.
#[derive(Clone, Copy)]
pub enum Instruction {
    Byte(u8),
    /// An index into [`Program::sets`].
    Set(u32),
    Split {
        preferred: i32,
        other: i32,
    },
    Jump(i32),
    Assert(Assertion),
    /// Notes the position in a slot.
    Save(u32),
    /// Fails if the position is still the one in a slot, so that no loop goes round without reading.
    Progress(u32),
    /// Matches the text between the positions in this slot and the next.
    Backreference(u32),
    /// Starts a lookaround, whose body follows.
    Look {
        is_negated: bool,
        after: i32,
    },
    /// Starts the body of a lookbehind, which is tried at each distance up to this.
    StepBack(u32),
    LookEnd {
        is_behind: bool,
    },
}

/// It has matched when it runs off the end of its code.
#[derive(Default)]
pub struct Program {
    pub code: Vec<Instruction>,
    pub sets: Vec<ByteSet>,
    /// Each capturing group's slot for its start. Its end is in the next.
    pub groups: Vec<u32>,
    pub n_slots: u32,
    pub has_backreferences: bool,
    /// Whether it has those or lookaround.
    pub backtracks: bool,
}

impl Program {
    /// Whether the instruction reads one byte, and takes this one.
    pub fn takes(&self, pc: Pc, byte: u8) -> bool {
        match self.code[pc] {
            Instruction::Byte(wanted) => byte == wanted,
            Instruction::Set(set) => self.sets[set as usize].contains(byte),
            _ => false,
        }
    }
}

pub fn target(pc: Pc, offset: i32) -> Pc {
    pc.wrapping_add_signed(offset as isize)
}
