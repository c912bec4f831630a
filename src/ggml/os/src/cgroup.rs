//! The limits that Linux's cgroups, v1 or v2, put on this process.

use std::fs;
use std::path::{Path, PathBuf};

use crate::HostMemory;
use crate::memory::field;

/// The names of a memory controller's files, and of the lines in `memory.stat` that count what it can reclaim.
struct MemoryFiles {
    limits: &'static [&'static str],
    usage: &'static str,
    reclaimable: &'static [&'static str],
}

const MEMORY_V1: MemoryFiles = MemoryFiles {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: &["total_active_file", "total_inactive_file"],
};

/// Past `memory.high` a process is not killed, but throttled almost to a halt.
const MEMORY_V2: MemoryFiles = MemoryFiles {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
};

/// The process's groups and the file systems that show them, as `/proc/self/cgroup` and `mountinfo` list them.
struct Membership {
    groups: String,
    mounts: String,
}

impl Membership {
    fn read() -> Self {
        let text = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Self { groups: text("/proc/self/cgroup"), mounts: text("/proc/self/mountinfo") }
    }

    /// The process's group under a controller of version 1, or for `""` under version 2.
    fn group(&self, controller: &str) -> Option<&Path> {
        self.groups.lines().find_map(|line| {
            let (_id, rest) = line.split_once(':')?;
            let (controllers, path) = rest.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then_some(Path::new(path))
        })
    }

    /// The folders of the process's group and of each visible ancestor, since the limits of all of them apply.
    fn folders(&self, controller: &str) -> Vec<PathBuf> {
        let folders_under = |line: &str| {
            let (mount, file_system) = line.split_once(" - ")?;
            let [_, _, _, root, mount_point, ..] = mount.split(' ').collect::<Vec<_>>()[..] else { return None };
            let [kind, _, options] = file_system.split(' ').collect::<Vec<_>>()[..] else { return None };
            let group = match kind {
                "cgroup2" => self.group("")?,
                "cgroup" if options.split(',').any(|name| name == controller) => self.group(controller)?,
                _ => return None,
            };
            // A container mounts its own group as the root. The kernel writes a backslash there in octal.
            let below_root = group.strip_prefix(root.replace("\\134", "\\")).ok()?;
            Some(below_root.ancestors().map(|path| Path::new(mount_point).join(path)).collect::<Vec<_>>())
        };
        self.mounts.lines().filter_map(folders_under).flatten().collect()
    }

    fn memory_limits(&self) -> Vec<HostMemory> {
        let limit = |folder: &PathBuf| memory_limit(folder, &MEMORY_V2).or_else(|| memory_limit(folder, &MEMORY_V1));
        self.folders("memory").iter().filter_map(limit).collect()
    }

    fn cpu_quota(&self) -> Option<usize> {
        self.folders("cpu").iter().filter_map(|folder| cpu_limit(folder)).min()
    }
}

/// `None` also for `max` and -1, which stand for no limit.
fn read_number(folder: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(folder.join(name)).ok()?.trim().parse().ok()
}

fn memory_limit(folder: &Path, files: &MemoryFiles) -> Option<HostMemory> {
    let limit = files.limits.iter().filter_map(|name| read_number(folder, name)).min()?;
    let usage = read_number(folder, files.usage).unwrap_or(0);
    let statistics = fs::read_to_string(folder.join("memory.stat")).unwrap_or_default();
    let reclaimable = files.reclaimable.iter().filter_map(|name| field(&statistics, name)).sum();
    Some(HostMemory::of_limit(limit, usage.saturating_sub(reclaimable)))
}

fn cpu_limit(folder: &Path) -> Option<usize> {
    let (quota, period): (u64, u64) = match fs::read_to_string(folder.join("cpu.max")) {
        Ok(line) => {
            let (quota, period) = line.trim().split_once(' ')?;
            (quota.parse().ok()?, period.parse().ok()?)
        }
        Err(_) => (read_number(folder, "cpu.cfs_quota_us")?, read_number(folder, "cpu.cfs_period_us")?),
    };
    (period > 0).then(|| quota.div_ceil(period).max(1) as usize)
}

/// One entry for each group that limits this process's memory.
pub(crate) fn memory_limits() -> Vec<HostMemory> {
    Membership::read().memory_limits()
}

/// The threads that it takes to use all of the CPU time that the process is allowed: 2 for a quota of 1.9 CPUs.
pub fn cpu_quota() -> Option<usize> {
    Membership::read().cpu_quota()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn version_2_has_the_limits_of_every_ancestor() {
        let root = tree(&[
            ("pod/memory.max", "1000\n"),
            ("pod/memory.high", "max\n"),
            ("pod/memory.current", "900\n"),
            ("pod/memory.stat", "anon 200\ninactive_file 500\nactive_file 150\nslab_reclaimable 50\n"),
            ("pod/cpu.max", "190000 100000\n"),
            ("pod/app/memory.max", "max\n"),
            ("pod/app/memory.high", "600\n"),
            ("pod/app/memory.current", "100\n"),
            ("pod/app/cpu.max", "max 100000\n"),
        ]);
        let membership = Membership {
            groups: "0::/pod/app\n".into(),
            mounts: format!("30 23 0:26 / {} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n", root.path().display()),
        };
        let expected = [HostMemory { free: 500, total: 600 }, HostMemory { free: 800, total: 1000 }];
        assert_eq!(membership.memory_limits(), expected);
        assert_eq!(membership.cpu_quota(), Some(2));
    }

    #[test]
    fn version_1_in_a_container_has_its_group_at_the_root_of_the_mount() {
        let root = tree(&[
            ("memory/memory.limit_in_bytes", "600\n"),
            ("memory/memory.usage_in_bytes", "550\n"),
            ("memory/memory.stat", "active_file 1\ntotal_active_file 300\ntotal_inactive_file 200\n"),
            ("cpu/cpu.cfs_quota_us", "50000\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
        ]);
        let mount = |folder, options| {
            format!("1 2 0:3 /docker/1f {}/{folder} ro - cgroup cgroup rw,{options}\n", root.path().display())
        };
        let membership = Membership {
            groups: "5:cpuset:/other\n4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n".into(),
            mounts: mount("memory", "memory") + &mount("cpu", "cpu,cpuacct"),
        };
        assert_eq!(membership.memory_limits(), [HostMemory { free: 550, total: 600 }]);
        assert_eq!(membership.cpu_quota(), Some(1));

        fs::write(root.path().join("cpu/cpu.cfs_quota_us"), "-1\n").unwrap();
        assert_eq!(membership.cpu_quota(), None);
    }
}
