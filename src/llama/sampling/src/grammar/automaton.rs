//! A deterministic automaton over code points, built as far as it is used. A state is a set of threads.

use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::program::{Node, Program, Set};
use super::stacks::{Stacks, Thread};

pub type State = u32;

/// The state without threads.
pub const DEAD: State = 0;
const NOT_KNOWN: State = State::MAX;
const N_ASCII: usize = 128;

pub struct Automaton {
    pub program: Arc<Program>,
    /// Code points between two neighbours here are alike to every set of the program.
    boundaries: Arc<[u32]>,
    stacks: Stacks,
    states: IndexSet<Box<[Thread]>, RandomState>,
    /// The state that some threads settle in. Many characters move the same threads.
    settled: HashMap<Vec<Thread>, State>,
    /// A row for each state.
    ascii_moves: Vec<[State; N_ASCII]>,
    other_moves: HashMap<(State, u32), State>,
    n_threads: usize,
}

impl Automaton {
    pub fn new(program: Program) -> Self {
        let sets =
            program.nodes.iter().filter_map(|node| if let Node::Character(set) = node { Some(set) } else { None });
        let ranges = sets.flat_map(|set| &set.ranges);
        let mut boundaries: Vec<u32> =
            ranges.flat_map(|range| [*range.start(), range.end().saturating_add(1)]).collect();
        boundaries.sort_unstable();
        boundaries.dedup();
        Self::with_stacks(Arc::new(program), boundaries.into(), Stacks::default())
    }

    fn with_stacks(program: Arc<Program>, boundaries: Arc<[u32]>, stacks: Stacks) -> Self {
        Self {
            program,
            boundaries,
            stacks,
            states: IndexSet::from_iter([Box::default()]),
            settled: HashMap::default(),
            ascii_moves: vec![[DEAD; N_ASCII]],
            other_moves: HashMap::default(),
            n_threads: 0,
        }
    }

    /// An automaton that has forgotten all but this state, and the state's number there.
    pub fn extract(&self, state: State) -> (Self, State) {
        let (stacks, threads) = self.stacks.extract(self.threads(state));
        let mut fresh = Self::with_stacks(self.program.clone(), self.boundaries.clone(), stacks);
        let state = fresh.settle(threads);
        (fresh, state)
    }

    /// Roughly the memory in use.
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.ascii_moves) + 16 * (self.n_threads + self.other_moves.len()) + 64 * self.stacks.len()
    }

    pub fn threads(&self, state: State) -> &[Thread] {
        &self.states[state as usize]
    }

    /// The state in which these threads come to wait.
    pub fn settle(&mut self, threads: Vec<Thread>) -> State {
        if let Some(&state) = self.settled.get(&threads) {
            return state;
        }
        let waiting = self.stacks.settle(&self.program, threads.clone());
        self.n_threads += threads.len() + waiting.len();
        let (state, _) = self.states.insert_full(waiting.into());
        self.ascii_moves.resize(self.states.len(), [NOT_KNOWN; N_ASCII]);
        self.settled.insert(threads, state as State);
        state as State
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
    pub fn step(&mut self, state: State, code_point: u32) -> State {
        match self.ascii_moves[state as usize].get(code_point as usize) {
            Some(&next) if next != NOT_KNOWN => next,
            _ => self.step_slowly(state, code_point),
        }
    }

    fn step_slowly(&mut self, state: State, code_point: u32) -> State {
        let class = self.boundaries.partition_point(|&boundary| boundary <= code_point) as u32;
        let next = self.other_moves.get(&(state, class)).copied().unwrap_or_else(|| {
            let matching = self.characters(state).filter(|(_, set)| set.contains(code_point));
            let next = self.settle(matching.map(|(thread, _)| thread.advanced()).collect());
            self.other_moves.insert((state, class), next);
            next
        });
        if let Some(slot) = self.ascii_moves[state as usize].get_mut(code_point as usize) {
            *slot = next;
        }
        next
    }
}
