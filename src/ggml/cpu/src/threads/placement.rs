//! How many threads a pool has, and where and how eagerly they run.

use std::num::NonZero;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use ggml_abi::{GGML_MAX_N_THREADS, ggml_sched_priority, ggml_threadpool_params};

/// How long an idle worker spins for each point of `poll`. The default, 50, outlasts the sampling of a token.
const SPIN_PER_POLL: Duration = Duration::from_micros(20);

/// The sets of CPUs that workers without a mask of their own are dealt to in turn.
static NODES: OnceLock<Vec<Vec<usize>>> = OnceLock::new();

/// CPUs that the process may use, by its affinity and its cgroup's quota. Asked once, since a pool may later pin the
/// asking thread.
fn usable_cpus() -> usize {
    static CPUS: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));
    (*CPUS).min(GGML_MAX_N_THREADS)
}

/// Deals the workers that start from now on to these sets of CPUs. Only the first call counts.
pub fn spread_over_nodes(nodes: Vec<Vec<usize>>) {
    let _ = NODES.set(nodes);
}

#[derive(Clone, Debug)]
pub struct Placement {
    /// What the pool's owner asked for, which may be more than it gets.
    pub requested_threads: usize,
    threads: usize,
    /// Empty for any.
    cpus: Vec<usize>,
    has_one_cpu_each: bool,
    priority: ggml_sched_priority,
    pub(super) spin: Duration,
}

impl Default for Placement {
    fn default() -> Self {
        Self::exactly(usable_cpus())
    }
}

impl From<&ggml_threadpool_params> for Placement {
    /// More threads than CPUs would only take turns, so there are never more.
    fn from(params: &ggml_threadpool_params) -> Self {
        let cpus: Vec<_> = (0..GGML_MAX_N_THREADS).filter(|&cpu| params.cpumask[cpu]).collect();
        let requested_threads = params.n_threads.max(1) as usize;
        let threads = requested_threads.min(usable_cpus());
        Self {
            requested_threads,
            threads: if cpus.is_empty() { threads } else { threads.min(cpus.len()) },
            cpus,
            has_one_cpu_each: params.strict_cpu,
            priority: params.prio.get().unwrap_or(ggml_sched_priority::NORMAL),
            spin: SPIN_PER_POLL * params.poll.min(100),
        }
    }
}

impl Placement {
    /// This many threads, however few CPUs there are.
    pub fn exactly(threads: usize) -> Self {
        Self { threads, ..Self::from(&ggml_threadpool_params::new(threads as i32)) }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Places the calling thread as the pool's thread number `seat`. What the system refuses is left as it was.
    pub fn apply(&self, seat: usize) {
        let cpus = match (&self.cpus[..], NODES.get()) {
            ([], Some(nodes)) if !nodes.is_empty() => &nodes[seat % nodes.len()][..],
            (cpus @ [_, ..], _) if self.has_one_cpu_each => &cpus[seat % cpus.len()..][..1],
            (cpus, _) => cpus,
        };
        if !cpus.is_empty() {
            system::set_affinity(cpus);
        }
        system::set_priority(self.priority);
    }
}

#[cfg(target_os = "linux")]
mod system {
    use ggml_abi::ggml_sched_priority;

    pub fn set_affinity(cpus: &[usize]) {
        // SAFETY: a set of zeros is valid, each CPU is within it, and the call reads the size that it is given.
        unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            cpus.iter().filter(|&&cpu| cpu < libc::CPU_SETSIZE as usize).for_each(|&cpu| libc::CPU_SET(cpu, &mut set));
            libc::sched_setaffinity(0, size_of_val(&set), &set);
        }
    }

    pub fn set_priority(priority: ggml_sched_priority) {
        let (policy, level) = match priority {
            ggml_sched_priority::NORMAL => return,
            ggml_sched_priority::LOW => (libc::SCHED_BATCH, 0),
            ggml_sched_priority::MEDIUM => (libc::SCHED_FIFO, 40),
            ggml_sched_priority::HIGH => (libc::SCHED_FIFO, 80),
            ggml_sched_priority::REALTIME => (libc::SCHED_FIFO, 90),
        };
        // SAFETY: parameters of zeros are valid, and the call only reads them.
        unsafe {
            let mut parameters: libc::sched_param = std::mem::zeroed();
            parameters.sched_priority = level;
            libc::pthread_setschedparam(libc::pthread_self(), policy, &parameters);
        }
    }
}

/// Elsewhere the system places the threads.
#[cfg(not(target_os = "linux"))]
mod system {
    pub fn set_affinity(_cpus: &[usize]) {}

    pub fn set_priority(_priority: ggml_abi::ggml_sched_priority) {}
}
