//! What the operating system says about the machine.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use ggml_abi::{CEnum, ggml_numa_strategy};

use crate::threads::distribute_over_nodes;

static IS_NUMA: AtomicBool = AtomicBool::new(false);

pub fn processor_name() -> Option<String> {
    let listing = fs::read_to_string("/proc/cpuinfo").ok()?;
    let (_, name) = listing.lines().find(|line| line.starts_with("model name"))?.split_once(':')?;
    Some(name.trim().to_owned())
}

/// Whether [`numa_init`] has found several NUMA nodes.
pub extern "C" fn is_numa() -> bool {
    IS_NUMA.load(Ordering::Relaxed)
}

/// Decides where the workers that start from now on run.
pub extern "C" fn numa_init(strategy: CEnum<ggml_numa_strategy>) {
    let cpus_of = |node| fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).ok();
    let mut nodes: Vec<_> = (0..).map_while(cpus_of).filter_map(|list| parse_cpus(&list)).collect();
    if nodes.len() < 2 || strategy == ggml_numa_strategy::DISABLED {
        return;
    }
    IS_NUMA.store(true, Ordering::Relaxed);
    match strategy.get() {
        Some(ggml_numa_strategy::DISTRIBUTE) => distribute_over_nodes(nodes),
        Some(ggml_numa_strategy::ISOLATE) => {
            nodes.retain(|cpus| current_cpu().is_some_and(|cpu| cpus.contains(&cpu)));
            distribute_over_nodes(nodes);
        }
        // Threads inherit the CPUs that the process was given.
        _ => {}
    }
}

fn current_cpu() -> Option<usize> {
    #[cfg(target_os = "linux")]
    // SAFETY: the function has no requirements.
    return unsafe { libc::sched_getcpu() }.try_into().ok();
    #[cfg(not(target_os = "linux"))]
    None
}

/// Reads a list such as `0-3,8`. A node of memory alone has an empty one, which gives `None`.
fn parse_cpus(list: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

#[test]
fn cpu_lists_have_ranges_and_single_numbers() {
    assert_eq!(parse_cpus("0-2,8,10-11\n"), Some(vec![0, 1, 2, 8, 10, 11]));
    assert_eq!(parse_cpus("\n"), None);
}
