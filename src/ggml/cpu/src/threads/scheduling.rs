//! What Linux lets threads run on, and at what priority.

use std::ffi::c_int;
use std::sync::LazyLock;
use std::{env, fs, mem, thread};

use ggml_abi::ggml_sched_priority;
use ggml_os::Library;

const MAX_CPUS: usize = libc::CPU_SETSIZE as usize;

/// The CPUs that are online, or fewer under a cgroup's quota.
pub fn max_parallelism() -> usize {
    // SAFETY: the function has no requirements.
    let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize;
    ggml_os::cpu_quota().map_or(online, |quota| quota.min(online))
}

/// The calling thread's CPUs. `None` on a machine with more than a `cpu_set_t` holds.
fn affinity() -> Option<Vec<usize>> {
    // SAFETY: a set of zeros is valid, the call writes the size that it is given, and each CPU is within the set.
    unsafe {
        let mut set: libc::cpu_set_t = mem::zeroed();
        (libc::sched_getaffinity(0, size_of_val(&set), &mut set) == 0)
            .then(|| (0..MAX_CPUS).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect())
    }
}

/// How many CPUs a thread would have that the calling one started.
pub fn n_inherited_cpus() -> usize {
    affinity().map_or(MAX_CPUS, |cpus| cpus.len())
}

/// Returns whether the system has agreed.
pub fn set_affinity(cpus: &[usize]) -> bool {
    // SAFETY: a set of zeros is valid, each CPU is within it, and the call reads the size that it is given.
    unsafe {
        let mut set: libc::cpu_set_t = mem::zeroed();
        for &cpu in cpus.iter().filter(|&&cpu| cpu < MAX_CPUS) {
            libc::CPU_SET(cpu, &mut set);
        }
        libc::sched_setaffinity(0, size_of_val(&set), &set) == 0
    }
}

/// Those of `cpus` that exist and are in the process's cpuset. The system tells only a thread that moves there.
pub fn permitted(cpus: Vec<usize>) -> Vec<usize> {
    if cpus.is_empty() {
        return cpus;
    }
    let wanted = cpus.clone();
    let probe = thread::Builder::new().spawn(move || if set_affinity(&wanted) { affinity() } else { Some(Vec::new()) });
    probe.ok().and_then(|probe| probe.join().ok()?).unwrap_or(cpus)
}

/// The CPUs of the OpenMP places, if the host has an OpenMP runtime that binds threads. Such a runtime narrows the
/// main thread's affinity to the first place, so only it still knows what the process was given.
pub fn openmp_cpus() -> &'static [usize] {
    static CPUS: LazyLock<Vec<usize>> = LazyLock::new(|| {
        let binds = ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"];
        if binds.iter().all(|name| env::var_os(name).is_none()) {
            return Vec::new();
        }
        // Python opens it privately, and wheels rename it, so `dlsym` alone would not find it.
        let mappings = fs::read("/proc/self/maps").unwrap_or_default();
        let mappings = String::from_utf8_lossy(&mappings);
        let paths = mappings.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        let is_runtime = |path: &&str| {
            let name = path.rsplit('/').next().unwrap_or_default();
            ["libgomp", "libomp", "libiomp"].iter().any(|start| name.starts_with(start))
        };
        paths.filter(is_runtime).filter_map(cpus_of_places).max_by_key(Vec::len).unwrap_or_default()
    });
    &CPUS
}

fn cpus_of_places(runtime: &str) -> Option<Vec<usize>> {
    type NumPlaces = Option<unsafe extern "C" fn() -> c_int>;
    type NumProcs = Option<unsafe extern "C" fn(place: c_int) -> c_int>;
    type ProcIds = Option<unsafe extern "C" fn(place: c_int, ids: *mut c_int)>;
    // SAFETY: the host has already loaded the library. OpenMP 4.5 gives the functions these types, and `ids` has room
    // for the place's CPUs.
    let mut cpus = unsafe {
        let library = Library::open(runtime.as_ref()).ok()?;
        let num_places = mem::transmute::<*mut libc::c_void, NumPlaces>(library.symbol(c"omp_get_num_places"))?;
        let num_procs = mem::transmute::<*mut libc::c_void, NumProcs>(library.symbol(c"omp_get_place_num_procs"))?;
        let proc_ids = mem::transmute::<*mut libc::c_void, ProcIds>(library.symbol(c"omp_get_place_proc_ids"))?;
        let mut cpus = Vec::new();
        for place in 0..num_places() {
            let mut ids = vec![0; num_procs(place).max(0) as usize];
            proc_ids(place, ids.as_mut_ptr());
            cpus.extend(ids.into_iter().map(|id| id as usize));
        }
        cpus
    };
    cpus.sort_unstable();
    cpus.dedup();
    Some(cpus)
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
        let mut parameters: libc::sched_param = mem::zeroed();
        parameters.sched_priority = level;
        libc::pthread_setschedparam(libc::pthread_self(), policy, &parameters);
    }
}
