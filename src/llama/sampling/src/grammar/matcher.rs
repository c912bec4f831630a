//! Matching tokens against a grammar: which of them may come next.

use foldhash::HashMap;
use llama_tokenizer::fallible::FallibleVec;
use llama_tokenizer::{Trie, Vocab};

use super::OutOfMemory;
use super::automaton::{Automaton, DEAD, State};
use super::program::{Node, Set};
use crate::Token;

type Result<T> = std::result::Result<T, OutOfMemory>;

/// The first bytes of a UTF-8 character, since a token may end inside one.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct PartialUtf8 {
    bits: u32,
    n_missing: u32,
}

impl PartialUtf8 {
    /// `None` if the byte cannot be here. If then nothing is missing, `bits` is a code point.
    #[inline]
    fn push(self, byte: u8) -> Option<Self> {
        let (bits, n_missing) = match (self.n_missing, byte) {
            (0, 0x01..0x80) => (byte.into(), 0),
            (0, 0xC0..0xE0) => (u32::from(byte & 0x1F), 1),
            (0, 0xE0..0xF0) => (u32::from(byte & 0x0F), 2),
            (0, 0xF0..) => (u32::from(byte & 0x0F), 3),
            (1.., 0x80..0xC0) => (self.bits << 6 | u32::from(byte & 0x3F), self.n_missing - 1),
            _ => return None,
        };
        Some(Self { bits, n_missing })
    }

    /// Whether the character may turn out to be in the set.
    fn may_be_in(self, set: &Set) -> bool {
        let low = self.bits << (6 * self.n_missing);
        let high = low | ((1 << (6 * self.n_missing)) - 1);
        let shortest_form = if low == 0 { [0, 0x80, 0x800, 0x1_0000][self.n_missing as usize] } else { low };
        high >= 0x80 && set.admits(shortest_form, high)
    }
}

/// Where in the grammar a text has got to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Position {
    pub state: State,
    partial: PartialUtf8,
}

impl Position {
    pub fn at(state: State) -> Self {
        Self { state, partial: PartialUtf8::default() }
    }
}

/// A bit for each token.
pub struct Mask(Vec<u64>);

impl Mask {
    #[inline]
    pub fn allows(&self, token: Token) -> bool {
        self.0.get(token as usize / 64).is_some_and(|word| word >> (token as usize % 64) & 1 == 1)
    }

    fn set(&mut self, token: Token, is_allowed: bool) {
        let word = &mut self.0[token as usize / 64];
        *word = *word & !(1 << (token % 64)) | u64::from(is_allowed) << (token % 64);
    }
}

pub struct Matcher {
    pub automaton: Automaton,
    /// The tokens that the grammar names. They never match as text.
    named: Set,
    masks: HashMap<Position, Mask>,
}

impl Matcher {
    pub fn new(automaton: Automaton) -> Result<Self> {
        let sets = automaton
            .program
            .nodes
            .iter()
            .filter_map(|node| if let Node::Token(set) = node { Some(set) } else { None });
        let named = Set::new(Vec::try_from_iter(sets.flat_map(|set| &set.ranges).cloned())?, false);
        Ok(Self { automaton, named, masks: HashMap::default() })
    }

    /// Frees the tables that only save work.
    pub fn drop_lookups(&mut self) {
        self.masks = HashMap::default();
        self.automaton.drop_lookups();
    }

    pub fn bytes(&self, vocab: &Vocab) -> usize {
        self.automaton.bytes() + self.masks.len() * vocab.len() / 8
    }

    #[inline]
    fn step(&mut self, from: Position, byte: u8) -> Result<Option<Position>> {
        let Some(partial) = from.partial.push(byte) else { return Ok(None) };
        if partial.n_missing > 0 {
            return Ok(Some(Position { state: from.state, partial }));
        }
        Ok(Some(Position::at(self.automaton.step(from.state, partial.bits)?)).filter(|to| to.state != DEAD))
    }

    /// Whether a token may end here.
    #[inline]
    fn may_pause(&self, at: Position) -> bool {
        at.partial.n_missing == 0 || self.automaton.characters(at.state).any(|(_, set)| at.partial.may_be_in(set))
    }

    fn after_text(&mut self, from: Position, token: Token, piece: &[u8]) -> Result<Option<Position>> {
        if self.named.contains(token as u32) {
            return Ok(None);
        }
        let mut at = from;
        for &byte in piece {
            let Some(next) = self.step(at, byte)? else { return Ok(None) };
            at = next;
        }
        Ok(self.may_pause(at).then_some(at))
    }

    /// The state of decoding after a piece, if it is UTF-8.
    fn after_bytes(from: Position, piece: &[u8]) -> Option<PartialUtf8> {
        let partial = piece.iter().try_fold(from.partial, |partial, &byte| partial.push(byte))?;
        Some(if partial.n_missing > 0 { partial } else { PartialUtf8::default() })
    }

    fn may_end(&self, at: Position) -> bool {
        at.state == DEAD || at.partial.n_missing == 0 && self.automaton.accepts(at.state)
    }

    fn allows_by_name(&self, at: Position, token: Token, piece: &[u8]) -> bool {
        let is_awaited = self.automaton.tokens(at.state).any(|(_, set)| set.contains(token as u32));
        is_awaited && !piece.is_empty() && Self::after_bytes(at, piece).is_some()
    }

    /// Checks one token, which is quicker than making a mask.
    pub fn allows(&mut self, vocab: &Vocab, at: Position, token: Token) -> Result<bool> {
        Ok(match vocab.piece(token, true) {
            _ if vocab.is_eog(token) => self.may_end(at),
            None | Some([]) => false,
            Some(piece) => self.after_text(at, token, piece)?.is_some() || self.allows_by_name(at, token, piece),
        })
    }

    /// The position after a token, or after the part of it that is `piece`. `None` if it may not come here.
    pub fn advance(&mut self, vocab: &Vocab, from: Position, token: Token, piece: &[u8]) -> Result<Option<Position>> {
        if vocab.is_eog(token) {
            return Ok(self.may_end(from).then_some(from));
        }
        let Some(partial) = Self::after_bytes(from, piece) else { return Ok(None) };
        let by_name = self.automaton.tokens(from.state).filter(|(_, set)| set.contains(token as u32));
        let mut threads = Vec::try_from_iter(by_name.map(|(thread, _)| thread.advanced()))?;
        match self.after_text(from, token, piece)? {
            Some(to) if partial.n_missing > 0 => {
                threads.try_extend(self.automaton.characters(to.state).map(|(it, _)| it))?
            }
            Some(to) if threads.is_empty() => return Ok(Some(to)),
            Some(to) => threads.try_extend_from_slice(self.automaton.threads(to.state))?,
            None => {}
        }
        Ok(Some(Position { state: self.automaton.closure(threads)?, partial }).filter(|to| to.state != DEAD))
    }

    pub fn has_mask(&self, at: Position) -> bool {
        self.masks.contains_key(&at)
    }

    pub fn mask(&mut self, vocab: &Vocab, at: Position) -> Result<&Mask> {
        if !self.has_mask(at) {
            let mask = self.make_mask(vocab, at)?;
            self.masks.try_reserve(1)?;
            self.masks.insert(at, mask);
        }
        Ok(&self.masks[&at])
    }

    fn make_mask(&mut self, vocab: &Vocab, at: Position) -> Result<Mask> {
        let mut mask = Mask(Vec::try_filled(0, vocab.len().div_ceil(64))?);
        self.mark_texts(vocab.piece_trie()?, at, &mut mask)?;
        for range in &self.named.ranges {
            for id in range.clone().take_while(|&id| (id as usize) < vocab.len()) {
                mask.set(id as Token, false);
            }
        }
        if self.automaton.tokens(at.state).next().is_some() {
            let by_name =
                (0..).zip(vocab.pieces()?.iter()).filter(|&(token, piece)| self.allows_by_name(at, token, piece));
            for (token, _) in by_name {
                mask.set(token, true);
            }
        }
        for &token in &vocab.special.eog {
            mask.set(token, self.may_end(at));
        }
        Ok(mask)
    }

    /// Tokens that start alike share the work, and a start that fails rules them all out.
    ///
    /// The walk goes level by level, which is the order of the trie in memory.
    fn mark_texts(&mut self, trie: &Trie, from: Position, mask: &mut Mask) -> Result<()> {
        let mut level = Vec::try_from_iter([(Trie::ROOT, from)])?;
        let mut deeper = Vec::new();
        while !level.is_empty() {
            for (node, at) in level.drain(..) {
                for child in trie.children(node) {
                    let Some(next) = self.step(at, trie.byte(child))? else { continue };
                    if !trie.tokens(child).is_empty() && self.may_pause(next) {
                        for &token in trie.tokens(child).iter() {
                            mask.set(token, true);
                        }
                    }
                    deeper.try_push((child, next))?;
                }
            }
            std::mem::swap(&mut level, &mut deeper);
        }
        Ok(())
    }
}
