//! A graph-structured stack, on which a program runs along all its paths at once.
//!
//! Paths that call a rule at the same point of the text share one stack, whose top lists all their return addresses, as
//! in a GLL parser. So ambiguity costs polynomial time at worst. Equal stacks get equal numbers, so that a position can
//! be recognised when it recurs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;
use llama_tokenizer::fallible::FallibleVec;

use super::OutOfMemory;
use super::program::{Node, NodeId, Program, RuleId};

type Result<T> = std::result::Result<T, OutOfMemory>;

/// One path's position.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Thread {
    pub node: NodeId,
    /// At a repetition: how many times its rule has matched.
    count: u32,
    stack: u32,
}

/// The stack outside the root rule.
const NO_STACK: u32 = u32::MAX;

impl Thread {
    pub fn start(node: NodeId) -> Self {
        Self { node, count: 0, stack: NO_STACK }
    }

    pub fn advanced(self) -> Self {
        self.at(self.node + 1)
    }

    fn at(self, node: NodeId) -> Self {
        Self { node, count: 0, ..self }
    }
}

/// Each stack is the threads that go on when its rule returns. It refers only to stacks before it.
#[derive(Default)]
pub struct Stacks(IndexSet<Vec<Thread>, RandomState>);

/// One return address of a rule that was called. Calls are ordered as their rules are.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Call {
    order: u32,
    rule: RuleId,
    return_to: Thread,
}

/// The work of one call of [`Stacks::closure`].
#[derive(Default)]
struct Search {
    open: Vec<Thread>,
    seen: HashSet<Thread>,
    calls: BinaryHeap<Reverse<Call>>,
    settled: Vec<Thread>,
}

impl Stacks {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    fn intern(&mut self, mut threads: Vec<Thread>) -> Result<u32> {
        threads.sort_unstable();
        threads.dedup();
        self.0.try_reserve(1)?;
        Ok(self.0.insert_full(threads).0 as u32)
    }

    /// The epsilon closure: advances threads until each waits for input or has accepted. The result is sorted.
    pub fn closure(&mut self, program: &Program, threads: Vec<Thread>) -> Result<Vec<Thread>> {
        let mut search = Search { open: threads, ..Search::default() };
        self.follow(program, &mut search, true)?;
        // In this order a rule is entered only once all its callers are known.
        while let Some(&Reverse(Call { rule, .. })) = search.calls.peek() {
            let mut returns = Vec::new();
            while let Some(call) = search.calls.peek_mut().filter(|call| call.0.rule == rule) {
                returns.try_push(PeekMut::pop(call).0.return_to)?;
            }
            let stack = self.intern(returns)?;
            search.open.try_extend(program.rules[rule as usize].entry.map(|node| Thread { node, count: 0, stack }))?;
            // A rule that returns now was empty, which its callers have allowed for.
            self.follow(program, &mut search, false)?;
        }
        search.settled.sort_unstable();
        Ok(search.settled)
    }

    fn follow(
        &self,
        program: &Program,
        Search { open, seen, calls, settled }: &mut Search,
        may_return: bool,
    ) -> Result<()> {
        while let Some(thread) = open.pop() {
            seen.try_reserve(1)?;
            if !seen.insert(thread) {
                continue;
            }
            let rule_of = |rule: RuleId| &program.rules[rule as usize];
            let mut call = |rule, returns: &[Thread]| {
                let order = rule_of(rule).order;
                calls.try_reserve(returns.len())?;
                calls.extend(returns.iter().map(|&return_to| Reverse(Call { order, rule, return_to })));
                Result::Ok(())
            };
            match program.nodes[thread.node as usize] {
                Node::Character(_) | Node::Token(_) | Node::Accept => settled.try_push(thread)?,
                Node::Fork(ref targets) => open.try_extend(targets.iter().map(|&target| thread.at(target)))?,
                Node::Return(_) if may_return => open.try_extend_from_slice(&self.0[thread.stack as usize])?,
                Node::Return(_) => {}
                Node::Call(rule) => {
                    let after = thread.at(program.skip_jumps(thread.node + 1));
                    match program.nodes[after.node as usize] {
                        // A call at the end of a rule is a tail call, so right recursion is as cheap as a loop.
                        Node::Return(_) => call(rule, &self.0[thread.stack as usize])?,
                        _ => call(rule, &[after])?,
                    }
                    open.try_extend(rule_of(rule).is_nullable.then_some(after))?;
                }
                Node::Repeat { rule, min, max } => {
                    if max.is_none_or(|max| thread.count < max) {
                        // Without an upper bound, all counts from the lower one on are alike.
                        call(
                            rule,
                            &[Thread { count: thread.count.saturating_add(1).min(max.unwrap_or(min)), ..thread }],
                        )?;
                    }
                    open.try_extend((thread.count >= min || rule_of(rule).is_nullable).then(|| thread.advanced()))?;
                }
            }
        }
        Ok(())
    }

    /// A copy with only the stacks that these threads need, and the threads as it numbers them.
    pub fn extract(&self, threads: &[Thread]) -> Result<(Self, Vec<Thread>)> {
        let mut is_needed = Vec::try_filled(false, self.len())?;
        let mut open = Vec::try_from_iter(threads.iter().copied())?;
        while let Some(Thread { stack, .. }) = open.pop() {
            if stack != NO_STACK && !std::mem::replace(&mut is_needed[stack as usize], true) {
                open.try_extend_from_slice(&self.0[stack as usize])?;
            }
        }
        let mut copy = Self::default();
        let mut numbers = HashMap::default();
        numbers.try_reserve(1 + is_needed.iter().filter(|&&is_needed| is_needed).count())?;
        numbers.insert(NO_STACK, NO_STACK);
        let renumber = |threads: &[Thread], numbers: &HashMap<u32, u32>| {
            Vec::try_from_iter(threads.iter().map(|&thread| Thread { stack: numbers[&thread.stack], ..thread }))
        };
        for (old, threads) in (0..).zip(&self.0).filter(|&(old, _)| is_needed[old as usize]) {
            numbers.insert(old, copy.intern(renumber(threads, &numbers)?)?);
        }
        Ok((copy, renumber(threads, &numbers)?))
    }
}
