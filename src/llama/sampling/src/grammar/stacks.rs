//! Runs a program along all its paths at once.
//!
//! Paths that call a rule at the same point of the text share one stack, whose top lists all their ways back, as in a
//! GLL parser. So ambiguity costs polynomial time at worst. Equal stacks get equal numbers, so that a position can be
//! recognised when it recurs.

use std::collections::BTreeMap;

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;

use super::program::{Node, NodeId, Program, RuleId};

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
pub struct Stacks(IndexSet<Box<[Thread]>, RandomState>);

/// The work of one call of [`Stacks::settle`].
#[derive(Default)]
struct Search {
    open: Vec<Thread>,
    seen: HashSet<Thread>,
    /// The ways back of the rules that were called, by the rules' order.
    calls: BTreeMap<(u32, RuleId), Vec<Thread>>,
    settled: Vec<Thread>,
}

impl Stacks {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    fn intern(&mut self, mut threads: Vec<Thread>) -> u32 {
        threads.sort_unstable();
        threads.dedup();
        self.0.insert_full(threads.into()).0 as u32
    }

    /// Moves threads on until each waits for input or has accepted. The result is in order.
    pub fn settle(&mut self, program: &Program, threads: Vec<Thread>) -> Vec<Thread> {
        let mut search = Search { open: threads, ..Search::default() };
        self.follow(program, &mut search, true);
        // In this order a rule is entered only once all its callers are known.
        while let Some(((_, rule), ways_back)) = search.calls.pop_first() {
            let stack = self.intern(ways_back);
            search.open.extend(program.rules[rule as usize].entry.map(|node| Thread { node, count: 0, stack }));
            // A rule that returns now was empty, which its callers have allowed for.
            self.follow(program, &mut search, false);
        }
        search.settled.sort_unstable();
        search.settled
    }

    fn follow(&self, program: &Program, Search { open, seen, calls, settled }: &mut Search, may_return: bool) {
        while let Some(thread) = open.pop() {
            if !seen.insert(thread) {
                continue;
            }
            let rule_of = |rule: RuleId| &program.rules[rule as usize];
            let mut call =
                |rule, ways_back: &[Thread]| calls.entry((rule_of(rule).order, rule)).or_default().extend(ways_back);
            match program.nodes[thread.node as usize] {
                Node::Character(_) | Node::Token(_) | Node::Accept => settled.push(thread),
                Node::Fork(ref targets) => open.extend(targets.iter().map(|&target| thread.at(target))),
                Node::Return(_) if may_return => open.extend(&self.0[thread.stack as usize]),
                Node::Return(_) => {}
                Node::Call(rule) => {
                    let after = thread.at(program.skip_jumps(thread.node + 1));
                    match program.nodes[after.node as usize] {
                        // A call at the end of a rule leaves no trace, so right recursion is as cheap as a loop.
                        Node::Return(_) => call(rule, &self.0[thread.stack as usize]),
                        _ => call(rule, &[after]),
                    }
                    open.extend(rule_of(rule).may_be_empty.then_some(after));
                }
                Node::Repeat { rule, min, max } => {
                    if max.is_none_or(|max| thread.count < max) {
                        // Without an upper bound, all counts from the lower one on are alike.
                        call(
                            rule,
                            &[Thread { count: thread.count.saturating_add(1).min(max.unwrap_or(min)), ..thread }],
                        );
                    }
                    open.extend((thread.count >= min || rule_of(rule).may_be_empty).then(|| thread.advanced()));
                }
            }
        }
    }

    /// A copy with only the stacks that these threads need, and the threads as it numbers them.
    pub fn extract(&self, threads: &[Thread]) -> (Self, Vec<Thread>) {
        let mut is_needed = vec![false; self.len()];
        let mut open = threads.to_vec();
        while let Some(Thread { stack, .. }) = open.pop() {
            if stack != NO_STACK && !std::mem::replace(&mut is_needed[stack as usize], true) {
                open.extend(&self.0[stack as usize]);
            }
        }
        let (mut copy, mut numbers) = (Self::default(), HashMap::from_iter([(NO_STACK, NO_STACK)]));
        let renumber = |threads: &[Thread], numbers: &HashMap<u32, u32>| {
            threads.iter().map(|&thread| Thread { stack: numbers[&thread.stack], ..thread }).collect()
        };
        for (old, threads) in (0..).zip(&self.0).filter(|&(old, _)| is_needed[old as usize]) {
            numbers.insert(old, copy.intern(renumber(threads, &numbers)));
        }
        (copy, renumber(threads, &numbers))
    }
}
