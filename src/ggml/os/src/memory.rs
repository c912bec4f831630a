//! How much host memory this process may use.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostMemory {
    /// The bytes that the process can still allocate and fill. The page cache counts as free, as it is reclaimable.
    pub free: usize,
    pub total: usize,
}

impl HostMemory {
    pub(crate) fn of_limit(limit: u64, used: u64) -> Self {
        let narrow = |bytes| usize::try_from(bytes).unwrap_or(usize::MAX);
        Self { free: narrow(limit.saturating_sub(used)), total: narrow(limit) }
    }
}

/// 0 where the system does not say.
fn physical_memory() -> u64 {
    #[cfg(unix)]
    {
        // SAFETY: `sysconf` takes no pointer, and returns -1 for a name that it does not know.
        let value = |name| unsafe { libc::sysconf(name) }.max(0) as u64;
        value(libc::_SC_PHYS_PAGES) * value(libc::_SC_PAGESIZE)
    }
    #[cfg(not(unix))]
    0
}

/// The number after `name` in a listing with a line for each name, such as `/proc/meminfo`.
#[cfg(target_os = "linux")]
pub(crate) fn field(listing: &str, name: &str) -> Option<u64> {
    listing.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()? == name { words.next()?.parse().ok() } else { None }
    })
}

/// The tightest of the machine's available memory, the limits of the process's cgroups, and its resource limits.
#[cfg(target_os = "linux")]
pub fn host_memory() -> HostMemory {
    use rustix::process::{Resource, getrlimit};

    let kibibytes = |path, name| field(&String::from_utf8_lossy(&std::fs::read(path).ok()?), name);
    let total = physical_memory();
    let available = kibibytes("/proc/meminfo", "MemAvailable:").map_or(total, |it| it << 10);
    let machine = HostMemory::of_limit(total, total.saturating_sub(available));

    let mut limits = crate::cgroup::memory_limits();
    for (resource, usage) in [(Resource::As, "VmSize:"), (Resource::Data, "VmData:")] {
        if let Some(limit) = getrlimit(resource).current {
            limits.push(HostMemory::of_limit(limit, kibibytes("/proc/self/status", usage).unwrap_or(0) << 10));
        }
    }
    limits.iter().fold(machine, |a, b| HostMemory { free: a.free.min(b.free), total: a.total.min(b.total) })
}

/// All physical memory.
#[cfg(not(target_os = "linux"))]
pub fn host_memory() -> HostMemory {
    HostMemory::of_limit(physical_memory(), 0)
}
