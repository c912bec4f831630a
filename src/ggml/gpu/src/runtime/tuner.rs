//! The tuner: which of a driver's kernels a device may use, and which are fastest on it.
//!
//! A variant is used only after it has agreed with the shared kernels on this device, on a sample of the problem. The
//! verdicts are kept on disk, so only the first process pays for them.

use std::env;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ggml_backend::{debug, info, warn};
use rustc_hash::FxHashMap;

use super::lock;
use super::open_device::OpenDevice;
use super::test_bench::{Failure, TestBench};
use crate::disk_cache::CacheFile;
use crate::driver::{DriverKernels, Error, Gpu, Properties, Result};
use crate::lower::Target;
use crate::problem::Problem;
use crate::tuning::{Outcome, SHARED, Trial, Verdict};
use crate::{plugin, source};

/// Once a process has spent this long on variants that are not a problem's first, it starts on no more of them.
const SEARCH_TIME: Duration = Duration::from_secs(2);

pub struct Tuner {
    kernels: &'static dyn DriverKernels,
    target: Target,
    /// All that a verdict depends on, but for its problem.
    identity: String,
    /// `GUANACO_GPU_TUNE`: whether to try every variant, whatever is on disk.
    is_thorough: bool,
    /// `GUANACO_GPU_VARIANT`. Nothing is searched then: a problem gets this variant, or if it has none such, its first.
    preferred: Option<String>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    verdicts: FxHashMap<String, Arc<Verdict>>,
    time_searched: Duration,
    has_given_up: bool,
}

/// A problem that is being tuned.
struct Search<'a> {
    problem: &'a Problem,
    variants: Vec<String>,
    verdict: Verdict,
    /// Whether something went wrong that may not the next time, such as a lack of memory.
    is_inconclusive: bool,
}

pub fn preferred_variant() -> Option<String> {
    env::var("GUANACO_GPU_VARIANT").ok().filter(|name| !name.is_empty())
}

impl Tuner {
    pub fn new(kernels: &'static dyn DriverKernels, target: Target, properties: &Properties) -> Self {
        let device = (&properties.description, &properties.driver, target.limits, target.is_invariant);
        let identity = format!("{} {:x} {device:?}", env!("CARGO_PKG_VERSION"), source::fingerprint(kernels.files()));
        let preferred = preferred_variant();
        let is_thorough = plugin::is_set("GUANACO_GPU_TUNE");
        let tuner = Self { kernels, target, identity, is_thorough, preferred, state: Mutex::default() };
        if is_thorough {
            tuner.fatal_variant_file().remove();
        } else if let Some(cause) = tuner.fatal_variant_file().read() {
            let description = properties.description.to_string_lossy();
            warn!("{description} uses only the shared kernels, since {}", String::from_utf8_lossy(&cause));
            tuner.give_up();
        }
        tuner
    }

    /// It names the variant that lost the device, if one did. Many would share that fault, and each cost a process.
    fn fatal_variant_file(&self) -> CacheFile {
        CacheFile::new(&format!("fatal variant {}", self.identity))
    }

    fn variants(&self, problem: &Problem) -> Vec<String> {
        let mut variants = self.kernels.variants(problem, &self.target.limits, self.target.is_invariant);
        if let Some(preferred) = &self.preferred {
            variants.sort_by_key(|name| name != preferred);
            variants.truncate(1);
        }
        variants
    }

    fn file(&self, key: &str, variants: &[String]) -> CacheFile {
        CacheFile::new(&format!("tuning {} {key} {variants:?} {:?}", self.identity, self.preferred.is_some()))
    }

    /// Leaves all problems to the shared kernels from now on.
    pub fn give_up(&self) {
        lock(&self.state).has_given_up = true;
    }

    /// `None` if the problem must be tuned first. A process never changes a verdict that it has given.
    pub fn verdict(&self, problem: &Problem) -> Option<Arc<Verdict>> {
        let key = problem.key();
        let mut state = lock(&self.state);
        if state.has_given_up {
            return Some(Arc::default());
        }
        if !state.verdicts.contains_key(&key) {
            let variants = self.variants(problem);
            let verdict = match variants[..] {
                [] => Verdict::default(),
                _ if self.is_thorough => return None,
                _ => Verdict::decode(&self.file(&key, &variants).read()?)?,
            };
            state.verdicts.insert(key.clone(), verdict.into());
        }
        state.verdicts.get(&key).cloned()
    }

    /// Gives each problem a verdict. It fails only if the device does.
    pub fn tune<G: Gpu>(&self, device: &OpenDevice<G>, problems: &[Problem]) -> Result {
        let mut state = lock(&self.state);
        let by_key: FxHashMap<_, _> = problems.iter().rev().map(|problem| (problem.key(), problem)).collect();
        let mut searches: Vec<_> = by_key
            .into_iter()
            .filter(|(key, _)| !state.verdicts.contains_key(key))
            .map(|(_, problem)| Search {
                problem,
                variants: self.variants(problem),
                verdict: Verdict::default(),
                is_inconclusive: false,
            })
            .collect();
        if searches.is_empty() {
            return Ok(());
        }
        searches.sort_by_cached_key(|search| search.problem.title());
        let name = device.name.to_string_lossy();
        info!("{name} is tuning its kernels for {} new shapes, which may take a few seconds once", searches.len());
        // Other work would disturb the timing, and the model's weights must have arrived.
        device.drain();

        // A round tries one more variant for each problem, so that their kernels are compiled in parallel.
        for round in 0.. {
            let has_time = self.is_thorough || state.time_searched < SEARCH_TIME;
            let goes_on = |search: &&mut Search| {
                round < search.variants.len()
                    && !search.is_inconclusive
                    && (has_time || search.verdict.fastest().is_none())
            };
            let mut open: Vec<_> = searches.iter_mut().filter(goes_on).collect();
            if open.is_empty() {
                break;
            }
            let start = Instant::now();
            let bench = TestBench { device, target: self.target, cache_bytes: self.kernels.cache_bytes() };
            bench.compile(open.iter().map(|search| (search.problem, search.variants[round].as_str())));
            for search in &mut open {
                self.try_variant(&bench, search, round)?;
            }
            if round > 0 {
                state.time_searched += start.elapsed();
            }
        }

        for Search { problem, variants, verdict, is_inconclusive } in searches {
            if self.is_thorough {
                info!("{name} tuned {}{verdict}", problem.title());
            } else {
                debug!("{name} tuned {}{verdict}", problem.title());
            }
            if !is_inconclusive {
                self.file(&problem.key(), &variants).write(verdict.encode().as_bytes());
            }
            state.verdicts.insert(problem.key(), verdict.into());
        }
        Ok(())
    }

    fn try_variant<G: Gpu>(&self, bench: &TestBench<G>, search: &mut Search, index: usize) -> Result {
        let variant = &search.variants[index];
        let trials = &mut search.verdict.trials;
        let races_shared = self.preferred.is_none() && trials.iter().all(|trial| trial.variant != SHARED);
        let outcome = match bench.compare(search.problem, variant, races_shared) {
            Ok(times) => {
                trials
                    .extend(times.shared.map(|time| Trial { variant: SHARED.into(), outcome: Outcome::Agreed(time) }));
                Outcome::Agreed(times.variant)
            }
            Err(Failure::Variant(cause @ Error::Lost(_))) => {
                let note = format!("its kernel \"{variant}\" lost the device on {}", search.problem.title());
                self.fatal_variant_file().write(note.as_bytes());
                return Err(cause);
            }
            Err(Failure::Setup(cause @ Error::Lost(_))) => return Err(cause),
            Err(failure) => {
                let cause = failure.to_string().lines().next().unwrap_or_default().to_owned();
                search.is_inconclusive = matches!(failure, Failure::Setup(_) | Failure::Variant(Error::OutOfMemory));
                let name = bench.device.name.to_string_lossy();
                warn!("{name} does without its kernel \"{variant}\" for {}: {cause}", search.problem.title());
                Outcome::Failed(cause)
            }
        };
        trials.push(Trial { variant: variant.clone(), outcome });
        Ok(())
    }
}
