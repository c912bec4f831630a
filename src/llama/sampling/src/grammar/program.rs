//! A grammar as a graph: one small automaton for each rule, and calls between them.

use std::ops::RangeInclusive;

use llama_tokenizer::fallible::{FallibleVec, Result};

pub type NodeId = u32;
pub type RuleId = u32;

/// Code points, or tokens.
#[derive(Clone)]
pub struct Set {
    /// They ascend and do not overlap.
    pub ranges: Vec<RangeInclusive<u32>>,
    pub is_negated: bool,
}

impl Set {
    pub fn new(mut ranges: Vec<RangeInclusive<u32>>, is_negated: bool) -> Self {
        ranges.retain(|range| !range.is_empty());
        ranges.sort_unstable_by_key(|range| *range.start());
        ranges.dedup_by(|next, kept| {
            let overlaps = next.start() <= kept.end();
            if overlaps {
                *kept = *kept.start()..=*kept.end().max(next.end());
            }
            overlaps
        });
        Self { ranges, is_negated }
    }

    pub fn of_one(value: u32, is_negated: bool) -> Result<Self> {
        Ok(Self { ranges: Vec::try_from_iter([value..=value])?, is_negated })
    }

    pub fn contains(&self, value: u32) -> bool {
        self.admits(value, value)
    }

    /// Whether a plain set lists any value from `low` to `high`, or a negated set none.
    pub fn admits(&self, low: u32, high: u32) -> bool {
        let next = self.ranges.get(self.ranges.partition_point(|range| *range.end() < low));
        next.is_some_and(|range| *range.start() <= high) != self.is_negated
    }
}

/// All but the last three go on to the node after them.
pub enum Node {
    Character(Set),
    Token(Set),
    Call(RuleId),
    /// Calls a rule several times. The count lives on the stack, so that any bound costs the same.
    Repeat {
        rule: RuleId,
        min: u32,
        max: Option<u32>,
    },
    Fork(Vec<NodeId>),
    Return(RuleId),
    /// The root rule has returned.
    Accept,
}

#[derive(Default)]
pub struct Rule {
    pub entry: Option<NodeId>,
    pub is_nullable: bool,
    /// Lower than that of any rule that it can call before it has matched anything.
    pub order: u32,
}

#[derive(Default)]
pub struct Program {
    pub nodes: Vec<Node>,
    pub rules: Vec<Rule>,
}

impl Program {
    /// Finds which rules may be empty, and returns the rules that each can call before it has matched anything.
    fn explore_starts(&mut self) -> Result<Vec<Vec<RuleId>>> {
        let mut first_calls = Vec::try_filled(Vec::new(), self.rules.len())?;
        // For each rule, the nodes that are reached if it turns out to be empty.
        let mut waiting = Vec::try_filled(Vec::new(), self.rules.len())?;
        let mut seen = Vec::try_filled(false, self.nodes.len())?;
        let mut open =
            Vec::try_from_iter(self.rules.iter().enumerate().filter_map(|(id, rule)| Some((id, rule.entry?))))?;
        while let Some((owner, node)) = open.pop() {
            if std::mem::replace(&mut seen[node as usize], true) {
                continue;
            }
            match self.nodes[node as usize] {
                Node::Fork(ref targets) => open.try_extend(targets.iter().map(|&target| (owner, target)))?,
                ref call @ (Node::Call(rule) | Node::Repeat { rule, .. }) => {
                    first_calls[owner].try_push(rule)?;
                    let is_passable =
                        self.rules[rule as usize].is_nullable || matches!(call, Node::Repeat { min: 0, .. });
                    if is_passable { &mut open } else { &mut waiting[rule as usize] }.try_push((owner, node + 1))?;
                }
                Node::Return(rule) => {
                    self.rules[rule as usize].is_nullable = true;
                    open.try_extend(std::mem::take(&mut waiting[rule as usize]))?;
                }
                Node::Character(_) | Node::Token(_) | Node::Accept => {}
            }
        }
        Ok(first_calls)
    }

    /// Fills in `is_nullable` and `order`. If rules can start with themselves, returns one cycle of them.
    pub fn analyze(&mut self) -> Result<Vec<usize>> {
        let first_calls = self.explore_starts()?;
        let mut callers = Vec::try_filled(Vec::new(), self.rules.len())?;
        for (caller, called) in first_calls.iter().enumerate() {
            for &rule in called.iter() {
                callers[rule as usize].try_push(caller)?;
            }
        }
        let mut n_unordered = Vec::try_from_iter(first_calls.iter().map(Vec::len))?;
        let mut ready = Vec::try_from_iter((0..self.rules.len()).filter(|&rule| n_unordered[rule] == 0))?;
        let mut order = self.rules.len() as u32;
        while let Some(rule) = ready.pop() {
            order -= 1;
            self.rules[rule].order = order;
            for &caller in &callers[rule] {
                n_unordered[caller] -= 1;
                ready.try_extend((n_unordered[caller] == 0).then_some(caller))?;
            }
        }
        // A rule without an order calls another such, so enough steps from any of them end on a cycle.
        let is_stuck = |rule: &usize| n_unordered[*rule] > 0;
        let next = Vec::try_from_iter(
            first_calls.iter().map(|called| called.iter().map(|&rule| rule as usize).find(is_stuck)),
        )?;
        let walk = std::iter::successors((0..self.rules.len()).find(is_stuck), |&rule| next[rule]);
        Vec::try_from_iter(walk.skip(self.rules.len()).take(self.rules.len()))
    }

    /// The first node from this one on that offers a choice or does something.
    pub fn skip_jumps(&self, mut node: NodeId) -> NodeId {
        while let Node::Fork(targets) = &self.nodes[node as usize]
            && let [only] = **targets
        {
            node = only;
        }
        node
    }
}
