//! Depth-first matching, for what an NFA cannot do: lookaround, backreferences and capturing. It pays for each step.

use foldhash::HashSet;
use llama_tokenizer::fallible::FallibleVec;

use super::program::Instruction::*;
use super::program::{Pc, Program, target};
use super::{Budget, SearchError};

const UNSET: usize = usize::MAX;

/// What to do when the path that is being tried fails.
#[derive(Clone, Copy)]
enum Frame {
    Resume {
        pc: u32,
        at: usize,
    },
    /// Resume here, and after that at each of so many positions before.
    StepBack {
        pc: u32,
        at: usize,
        n_more: u32,
    },
    Restore {
        slot: u32,
        value: usize,
    },
    /// The body of a lookaround that started at `at` has not matched.
    Look {
        is_negated: bool,
        after: u32,
        at: usize,
    },
}

pub struct Backtracker<'a> {
    program: &'a Program,
    text: &'a [u8],
    stack: Vec<Frame>,
    slots: Vec<usize>,
    /// The splits outside of lookaround that have been tried, with their positions. This keeps the time linear, and
    /// holds only if there are no backreferences.
    tried: HashSet<(Pc, usize)>,
    /// Whether more text could have changed an answer since this was cleared.
    pub hit_end: bool,
}

impl<'a> Backtracker<'a> {
    pub fn new(program: &'a Program, text: &'a [u8]) -> Self {
        Self { program, text, stack: Vec::new(), slots: Vec::new(), tried: HashSet::default(), hit_end: false }
    }

    /// After a match, where the first group that is not empty starts.
    pub fn first_group(&self) -> Option<usize> {
        let is_filled = |&slot: &u32| self.group(slot).is_some_and(|group| !group.is_empty());
        self.program.groups.iter().copied().find(is_filled).map(|slot| self.slots[slot as usize])
    }

    fn group(&self, slot: u32) -> Option<&'a [u8]> {
        self.text.get(self.slots[slot as usize]..self.slots[slot as usize + 1])
    }

    /// Whether the code from `pc` up to `goal` matches at a position.
    pub fn run(&mut self, mut pc: Pc, goal: Pc, mut at: usize, budget: &mut Budget) -> Result<bool, SearchError> {
        if self.slots.is_empty() {
            self.slots = Vec::try_filled(UNSET, self.program.n_slots as usize)?;
        }
        self.stack.clear();
        let mut n_open_looks = 0;
        while pc != goal {
            budget.spend(1)?;
            self.hit_end |= at == self.text.len();
            let mut next = pc + 1;
            let goes_on = match self.program.code[pc] {
                Byte(_) | Set(_) => {
                    let is_taken = self.text.get(at).is_some_and(|&byte| self.program.takes(pc, byte));
                    at += 1;
                    is_taken
                }
                Split { preferred, other } => {
                    next = target(pc, preferred);
                    let is_new = n_open_looks > 0 || self.is_first_try(pc, at)?;
                    if is_new {
                        self.stack.try_push(Frame::Resume { pc: target(pc, other) as u32, at })?;
                    }
                    is_new
                }
                Jump(offset) => {
                    next = target(pc, offset);
                    true
                }
                Assert(assertion) => assertion.holds(self.text, at),
                Save(slot) => {
                    let value = std::mem::replace(&mut self.slots[slot as usize], at);
                    self.stack.try_push(Frame::Restore { slot, value })?;
                    true
                }
                Progress(slot) => self.slots[slot as usize] != at,
                // As in libstdc++, a group that took no part matches nothing.
                Backreference(slot) => match self.group(slot) {
                    Some(group) => {
                        budget.spend(group.len() / 16)?;
                        let is_repeated = self.text[at..].starts_with(group);
                        at += group.len();
                        self.hit_end |= at > self.text.len();
                        is_repeated
                    }
                    None => false,
                },
                Look { is_negated, after } => {
                    self.stack.try_push(Frame::Look { is_negated, after: target(pc, after) as u32, at })?;
                    n_open_looks += 1;
                    true
                }
                StepBack(most) => {
                    let n_more = at.min(most as usize) as u32;
                    self.stack.try_push(Frame::StepBack { pc: next as u32, at, n_more })?;
                    false
                }
                LookEnd { is_behind } => {
                    let (index, is_negated, start) = self.innermost_look();
                    budget.spend(self.stack.len() - index)?;
                    let has_matched = !is_behind || at == start;
                    if has_matched {
                        self.close_look(index);
                        n_open_looks -= 1;
                        at = start;
                    }
                    has_matched && !is_negated
                }
            };
            pc = next;
            if !goes_on {
                let Some(resumed) = self.backtrack(&mut n_open_looks) else { return Ok(false) };
                (pc, at) = resumed;
            }
        }
        Ok(true)
    }

    fn is_first_try(&mut self, pc: Pc, at: usize) -> Result<bool, SearchError> {
        if self.program.has_backreferences {
            return Ok(true);
        }
        self.tried.try_reserve(1)?;
        Ok(self.tried.insert((pc, at)))
    }

    /// Its index in the stack, whether it is negated, and where it started.
    fn innermost_look(&self) -> (usize, bool, usize) {
        let found = self.stack.iter().enumerate().rev().find_map(|(index, frame)| match *frame {
            Frame::Look { is_negated, at, .. } => Some((index, is_negated, at)),
            _ => None,
        });
        found.expect("a lookaround ends after it has started")
    }

    /// A body that has matched is never entered again. A negated one fails next, which undoes its captures.
    fn close_look(&mut self, index: usize) {
        self.stack.extract_if(index.., |frame| !matches!(frame, Frame::Restore { .. })).for_each(drop);
    }

    /// The next instruction and position to try.
    fn backtrack(&mut self, n_open_looks: &mut usize) -> Option<(Pc, usize)> {
        loop {
            match self.stack.pop()? {
                Frame::Resume { pc, at } => return Some((pc as Pc, at)),
                Frame::StepBack { pc, at, n_more } => {
                    if n_more > 0 {
                        self.stack.push(Frame::StepBack { pc, at: at - 1, n_more: n_more - 1 });
                    }
                    return Some((pc as Pc, at));
                }
                Frame::Restore { slot, value } => self.slots[slot as usize] = value,
                Frame::Look { is_negated, after, at } => {
                    *n_open_looks -= 1;
                    if is_negated {
                        return Some((after as Pc, at));
                    }
                }
            }
        }
    }
}
