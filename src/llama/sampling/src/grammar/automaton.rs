//! A DFA over code points, built lazily by subset construction. A state is a set of NFA threads.

use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use llama_tokenizer::fallible::FallibleVec;

use super::OutOfMemory;
use super::program::{Node, Program, Set};
use super::stacks::{Stacks, Thread};

type Result<T> = std::result::Result<T, OutOfMemory>;

pub type State = u32;

/// The state without threads.
pub const DEAD: State = 0;
const NOT_KNOWN: State = State::MAX;
const N_ASCII: usize = 128;

pub struct Automaton {
    pub program: Arc<Program>,
    /// Code points between two neighbours here are alike to every set of the program.
    boundaries: Arc<Vec<u32>>,
    stacks: Stacks,
    states: IndexSet<Vec<Thread>, RandomState>,
    /// The closure of each set of threads seen so far. Many characters advance the same threads.
    closures: HashMap<Vec<Thread>, State>,
    /// A row for each state.
    ascii_transitions: Vec<[State; N_ASCII]>,
    other_transitions: HashMap<(State, u32), State>,
    n_threads: usize,
}

impl Automaton {
    pub fn new(program: Program) -> Result<Self> {
        let sets =
            program.nodes.iter().filter_map(|node| if let Node::Character(set) = node { Some(set) } else { None });
        let ranges = sets.flat_map(|set| &set.ranges);
        let mut boundaries =
            Vec::try_from_iter(ranges.flat_map(|range| [*range.start(), range.end().saturating_add(1)]))?;
        boundaries.sort_unstable();
        boundaries.dedup();
        boundaries.shrink_to_fit();
        Ok(Self::with_stacks(Arc::new(program), Arc::new(boundaries), Stacks::default()))
    }

    fn with_stacks(program: Arc<Program>, boundaries: Arc<Vec<u32>>, stacks: Stacks) -> Self {
        Self {
            program,
            boundaries,
            stacks,
            states: IndexSet::from_iter([Vec::new()]),
            closures: HashMap::default(),
            ascii_transitions: vec![[DEAD; N_ASCII]],
            other_transitions: HashMap::default(),
            n_threads: 0,
        }
    }

    /// A new automaton with only this state, and the state's number in it.
    pub fn extract(&self, state: State) -> Result<(Self, State)> {
        let (stacks, threads) = self.stacks.extract(self.threads(state))?;
        let mut fresh = Self::with_stacks(self.program.clone(), self.boundaries.clone(), stacks);
        let state = fresh.closure(threads)?;
        Ok((fresh, state))
    }

    /// Frees the tables that only save work.
    pub fn drop_lookups(&mut self) {
        self.closures = HashMap::default();
        self.other_transitions = HashMap::default();
    }

    /// Roughly the memory in use.
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.ascii_transitions)
            + 16 * (self.n_threads + self.other_transitions.len())
            + 64 * self.stacks.len()
    }

    pub fn threads(&self, state: State) -> &[Thread] {
        &self.states[state as usize]
    }

    /// The state that is the epsilon closure of these threads.
    pub fn closure(&mut self, threads: Vec<Thread>) -> Result<State> {
        if let Some(&state) = self.closures.get(&threads) {
            return Ok(state);
        }
        let mut waiting = self.stacks.closure(&self.program, Vec::try_from_iter(threads.iter().copied())?)?;
        waiting.shrink_to_fit();
        self.states.try_reserve(1)?;
        self.ascii_transitions.try_reserve(1)?;
        self.closures.try_reserve(1)?;
        self.n_threads += threads.len() + waiting.len();
        let (state, _) = self.states.insert_full(waiting);
        self.ascii_transitions.resize(self.states.len(), [NOT_KNOWN; N_ASCII]);
        self.closures.insert(threads, state as State);
        Ok(state as State)
    }

    fn nodes(&self, state: State) -> impl Iterator<Item = (Thread, &Node)> {
        self.threads(state).iter().map(|&thread| (thread, &self.program.nodes[thread.node as usize]))
    }

    /// The threads that wait for a character, and which.
    pub fn characters(&self, state: State) -> impl Iterator<Item = (Thread, &Set)> {
        self.nodes(state)
            .filter_map(|(thread, node)| if let Node::Character(set) = node { Some((thread, set)) } else { None })
    }

    /// The threads that wait for a token, and which.
    pub fn tokens(&self, state: State) -> impl Iterator<Item = (Thread, &Set)> {
        self.nodes(state)
            .filter_map(|(thread, node)| if let Node::Token(set) = node { Some((thread, set)) } else { None })
    }

    pub fn accepts(&self, state: State) -> bool {
        self.nodes(state).any(|(_, node)| matches!(node, Node::Accept))
    }

    #[inline]
    pub fn step(&mut self, state: State, code_point: u32) -> Result<State> {
        match self.ascii_transitions[state as usize].get(code_point as usize) {
            Some(&next) if next != NOT_KNOWN => Ok(next),
            _ => self.step_slowly(state, code_point),
        }
    }

    fn step_slowly(&mut self, state: State, code_point: u32) -> Result<State> {
        let class = self.boundaries.partition_point(|&boundary| boundary <= code_point) as u32;
        let next = if let Some(&next) = self.other_transitions.get(&(state, class)) {
            next
        } else {
            let matching = self.characters(state).filter(|(_, set)| set.contains(code_point));
            let next = self.closure(Vec::try_from_iter(matching.map(|(thread, _)| thread.advanced()))?)?;
            self.other_transitions.try_reserve(1)?;
            self.other_transitions.insert((state, class), next);
            next
        };
        if let Some(slot) = self.ascii_transitions[state as usize].get_mut(code_point as usize) {
            *slot = next;
        }
        Ok(next)
    }
}
