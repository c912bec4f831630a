//! The functions of `scheduling.rs` on other systems than Linux, which place threads by themselves.

use std::thread;

pub fn max_parallelism() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

pub fn n_inherited_cpus() -> usize {
    max_parallelism()
}

pub fn set_affinity(_cpus: &[usize]) -> bool {
    false
}

pub fn permitted(cpus: Vec<usize>) -> Vec<usize> {
    cpus
}

pub fn openmp_cpus() -> &'static [usize] {
    &[]
}

pub fn set_priority(_priority: ggml_abi::ggml_sched_priority) {}
