//! Seeking one pattern in a text that grows.
//!
//! The pattern's NFA reads each byte once, on all its paths together. Only where an answer depended on the text ending
//! where it did, as that of a lookahead may, is the text from there on read again when more has come.

use llama_tokenizer::fallible::FallibleVec;

use super::backtrack::Backtracker;
use super::program::Instruction::*;
use super::program::{Pc, Program, target};
use super::{Budget, SearchError};

/// A path through the NFA.
#[derive(Clone, Copy)]
struct Thread {
    pc: Pc,
    /// Where its match would start.
    start: usize,
}

#[derive(Clone, Default)]
pub struct Search {
    /// No further text can change what was found before this position.
    settled: usize,
    /// The paths that have got there, the earliest first.
    threads: Vec<Thread>,
    /// The length of the text when it was last searched.
    searched: usize,
    /// For each instruction and for the end, the round in which it was last visited.
    visited: Vec<u64>,
    round: u64,
}

impl Search {
    /// Where the leftmost match starts, or its first group that is not empty. `text` must extend the last call's.
    pub fn find(&mut self, program: &Program, text: &[u8], budget: &mut Budget) -> Result<Option<usize>, SearchError> {
        if program.has_backreferences {
            return self.find_by_backtracking(program, text, budget);
        }
        let Some(start) = self.leftmost_start(program, text, budget)? else { return Ok(None) };
        if program.groups.is_empty() {
            return Ok(Some(start));
        }
        // This happens once, so it need not be paid for out of what each byte earns.
        let mut backtracker = Backtracker::new(program, text);
        backtracker.run(0, program.code.len(), start, &mut Budget::for_groups(text.len() - start))?;
        Ok(Some(backtracker.first_group().unwrap_or(start)))
    }

    fn find_by_backtracking(
        &mut self,
        program: &Program,
        text: &[u8],
        budget: &mut Budget,
    ) -> Result<Option<usize>, SearchError> {
        let mut backtracker = Backtracker::new(program, text);
        for start in self.settled..=text.len() {
            if backtracker.run(0, program.code.len(), start, budget)? {
                return Ok(Some(backtracker.first_group().unwrap_or(start)));
            }
            if !backtracker.hit_end {
                self.settled = start + 1;
            }
        }
        Ok(None)
    }

    fn leftmost_start(
        &mut self,
        program: &Program,
        text: &[u8],
        budget: &mut Budget,
    ) -> Result<Option<usize>, SearchError> {
        if self.visited.is_empty() {
            self.visited = Vec::try_filled(0, program.code.len() + 1)?;
        }
        let mut backtracker = Backtracker::new(program, text);
        let mut threads = Vec::try_from_iter(self.threads.iter().copied())?;
        let mut advanced = Vec::new();
        let mut open = Vec::new();
        let mut leftmost: Option<usize> = None;
        for at in self.settled..=text.len() {
            self.round += 1;
            let mut n_steps = 0;
            // Of two paths that meet, the one that started earlier gets there first and goes on.
            for Thread { pc, start } in threads.drain(..).chain([Thread { pc: 0, start: at }]) {
                open.try_push(pc)?;
                while let Some(pc) = open.pop() {
                    if std::mem::replace(&mut self.visited[pc], self.round) == self.round {
                        continue;
                    }
                    n_steps += 1;
                    match program.code.get(pc) {
                        None => leftmost = Some(leftmost.map_or(start, |other| other.min(start))),
                        Some(Byte(_) | Set(_)) => {
                            if text.get(at).is_some_and(|&byte| program.takes(pc, byte)) {
                                advanced.try_push(Thread { pc: pc + 1, start })?;
                            }
                        }
                        Some(&Split { preferred, other }) => {
                            open.try_extend([target(pc, preferred), target(pc, other)])?
                        }
                        Some(&Jump(offset)) => open.try_push(target(pc, offset))?,
                        Some(Save(_) | Progress(_)) => open.try_push(pc + 1)?,
                        Some(Assert(assertion)) => open.try_extend(assertion.holds(text, at).then_some(pc + 1))?,
                        Some(&Look { after, .. }) => {
                            let after = target(pc, after);
                            open.try_extend(backtracker.run(pc, after, at, budget)?.then_some(after))?;
                        }
                        Some(Backreference(_) | StepBack(_) | LookEnd { .. }) => {
                            unreachable!("only the backtracker gets here")
                        }
                    }
                }
            }
            if at < self.searched {
                budget.spend(n_steps)?;
            }
            std::mem::swap(&mut threads, &mut advanced);
            if at < text.len() && !backtracker.hit_end {
                self.settled = at + 1;
                self.threads.clear();
                self.threads.try_extend_from_slice(&threads)?;
            }
        }
        self.searched = text.len();
        Ok(leftmost)
    }
}
