//! How many threads a pool has, and their affinity, priority and polling.

use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use ggml_abi::{GGML_MAX_N_THREADS, ggml_sched_priority, ggml_threadpool_params};

use super::scheduling;

/// How long an idle worker spins for each point of `poll`. The default, 50, outlasts the sampling of a token.
const SPIN_PER_POLL: Duration = Duration::from_micros(20);

/// The CPUs of each NUMA node. Workers without a mask of their own are assigned to them round-robin.
static NUMA_NODES: OnceLock<Vec<Vec<usize>>> = OnceLock::new();

/// The most threads that can run at once, whatever their affinity.
static MAX_THREADS: LazyLock<usize> = LazyLock::new(|| scheduling::max_parallelism().min(GGML_MAX_N_THREADS));

/// Distributes the workers that start from now on over these NUMA nodes. Only the first call counts.
pub fn distribute_over_nodes(nodes: Vec<Vec<usize>>) {
    let permitted = nodes.into_iter().map(scheduling::permitted).filter(|cpus| !cpus.is_empty());
    let _ = NUMA_NODES.set(permitted.collect());
}

/// Which of a loop's equal shares a thread starts on. Each NUMA node has neighbouring shares, so it reads the same
/// weights however many threads there are.
pub(super) fn share_of(thread: usize, n_threads: usize) -> usize {
    share_among_nodes(thread, n_threads, NUMA_NODES.get().map_or(1, |nodes| nodes.len().max(1)))
}

fn share_among_nodes(thread: usize, n_threads: usize, n_nodes: usize) -> usize {
    let node = thread % n_nodes;
    node * (n_threads / n_nodes) + node.min(n_threads % n_nodes) + thread / n_nodes
}

#[derive(Clone, Debug)]
pub struct PoolConfig {
    /// What the pool's owner asked for, which may be more than it gets.
    pub requested_threads: usize,
    n_threads: usize,
    /// Whether there may be more threads than CPUs.
    oversubscribes: bool,
    /// Empty if the workers inherit the affinity of the thread that starts them.
    cpus: Vec<usize>,
    strict_cpu: bool,
    priority: ggml_sched_priority,
    pub(super) spin: Duration,
}

impl Default for PoolConfig {
    fn default() -> Self {
        Self::from(&ggml_threadpool_params::new(GGML_MAX_N_THREADS as i32))
    }
}

impl From<&ggml_threadpool_params> for PoolConfig {
    /// More threads than CPUs would only take turns, so there are never more.
    fn from(params: &ggml_threadpool_params) -> Self {
        let mask: Vec<_> = (0..GGML_MAX_N_THREADS).filter(|&cpu| params.cpumask[cpu]).collect();
        let cpus = scheduling::permitted(mask);
        let requested_threads = params.n_threads.max(1) as usize;
        let n_threads = requested_threads.min(*MAX_THREADS);
        Self {
            requested_threads,
            n_threads: if cpus.is_empty() { n_threads } else { n_threads.min(cpus.len()) },
            oversubscribes: false,
            cpus,
            strict_cpu: params.strict_cpu,
            priority: params.prio.get().unwrap_or(ggml_sched_priority::NORMAL),
            spin: SPIN_PER_POLL * params.poll.min(100),
        }
    }
}

impl PoolConfig {
    /// This many threads, however few CPUs there are.
    pub fn exactly(n_threads: usize) -> Self {
        Self { n_threads, oversubscribes: true, ..Self::from(&ggml_threadpool_params::new(n_threads as i32)) }
    }

    pub fn n_threads(&self) -> usize {
        self.n_threads
    }

    /// How many of the pool's threads would have a CPU of their own, if the calling thread started them now.
    pub(super) fn threads_from_here(&self) -> usize {
        if self.oversubscribes || !self.cpus.is_empty() {
            return self.n_threads;
        }
        let nodes = NUMA_NODES.get().filter(|nodes| !nodes.is_empty());
        let n_cpus = match (nodes, scheduling::openmp_cpus()) {
            (Some(nodes), _) => nodes.iter().map(Vec::len).sum(),
            (None, []) => scheduling::n_inherited_cpus(),
            (None, openmp_cpus) => openmp_cpus.len(),
        };
        n_cpus.clamp(1, self.n_threads)
    }

    /// Gives the calling thread the affinity and priority of the pool's thread number `index`. What the system refuses
    /// is left as it was.
    pub fn apply(&self, index: usize) {
        let cpus = match (&self.cpus[..], NUMA_NODES.get()) {
            ([], Some(nodes)) if !nodes.is_empty() => &nodes[index % nodes.len()][..],
            // OpenMP has bound the host's thread to one CPU, which the workers must not inherit.
            ([], _) if index > 0 => scheduling::openmp_cpus(),
            (cpus @ [_, ..], _) if self.strict_cpu => &cpus[index % cpus.len()..][..1],
            (cpus, _) => cpus,
        };
        if !cpus.is_empty() {
            scheduling::set_affinity(cpus);
        }
        scheduling::set_priority(self.priority);
    }
}

#[test]
fn each_node_has_neighbouring_shares() {
    let shares = |n_threads, n_nodes| (0..n_threads).map(move |thread| share_among_nodes(thread, n_threads, n_nodes));
    assert!(shares(3, 1).eq([0, 1, 2]));
    assert!(shares(5, 2).eq([0, 3, 1, 4, 2]));
    assert!(shares(2, 4).eq([0, 1]));
}
