//! Running a variant and the shared kernels on the samples of a problem, for the tuner.

use super::open_device::OpenDevice;
use super::stream::{RecordingOf, Stream};
use crate::View;
use crate::driver::{Error, Gpu, Memory, MemoryKind, MemoryPtr, Queue, Result};
use crate::lower::{Plan, Target};
use crate::problem::Problem;
use crate::tuning::sample::{Sample, largest_error};

/// What rounding explains, mostly that of the shared kernels' activations to int8.
const TOLERANCE: f64 = 0.03;
/// The time is the least of this many runs.
const N_TIMINGS: usize = 3;
/// An address for plans that are not run.
const SOMEWHERE: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("it differs from the shared kernels by {0:.0e}")]
    Wrong(f64),
    #[error(transparent)]
    Variant(Error),
    /// The variant is not to blame.
    #[error("it could not be checked: {0}")]
    Setup(Error),
}

/// In microseconds.
pub struct Times {
    pub variant: f32,
    pub shared: Option<f32>,
}

pub struct TestBench<'a, G: Gpu> {
    pub device: &'a OpenDevice<G>,
    pub target: Target,
    /// The size of the device's last cache.
    pub cache_bytes: usize,
}

/// What one comparison has on the device.
struct Session<G: Gpu> {
    /// It is first, since dropping it waits for the work that uses the rest.
    stream: Stream<G>,
    recordings: Vec<RecordingOf<G>>,
    /// The scratch memory, and then a sample.
    memory: G::Memory,
    /// Filling it empties the cache, which in a model never holds the next weights.
    cache_filler: G::Memory,
}

impl<G: Gpu> TestBench<'_, G> {
    /// Without a variant, on the shared kernels.
    fn plan(&self, sample: &Sample, variant: Option<&str>, scratch: u64) -> Result<Plan> {
        let plan = self.target.plan_problem(&sample.problem, variant, self.device.grids.address(), scratch);
        plan.ok_or_else(|| Error::Other("it does not fit the device".into()))
    }

    /// The plans of a variant and of the shared kernels, for their kernels and sizes.
    fn drafts(&self, problem: &Problem, variant: &str) -> Vec<Plan> {
        let samples = Sample::all_for(problem, &self.target.limits, SOMEWHERE);
        let both = |sample| [None, Some(variant)].map(|variant| self.plan(sample, variant, SOMEWHERE));
        samples.iter().flat_map(both).flatten().collect()
    }

    /// Compiles the kernels of several comparisons at once. A failure shows again in its comparison.
    pub fn compile<'p>(&self, comparisons: impl Iterator<Item = (&'p Problem, &'p str)>) {
        let plans = comparisons.flat_map(|(problem, variant)| self.drafts(problem, variant));
        let sets: Vec<_> = plans.flat_map(|plan| plan.sets).collect();
        let _ = self.device.with_pipelines(&sets);
    }

    /// Times a variant, if it agrees with the shared kernels.
    pub fn compare(&self, problem: &Problem, variant: &str, times_shared: bool) -> Result<Times, Failure> {
        let samples_at = |address| Sample::all_for(problem, &self.target.limits, address);
        let scratch_bytes = self.drafts(problem, variant).iter().map(|plan| plan.scratch_bytes).max().unwrap_or(0);
        let sample_bytes = samples_at(SOMEWHERE).iter().map(|sample| sample.n_bytes).max().unwrap_or(0);
        let mut session =
            Session::new(self.device.gpu, scratch_bytes + sample_bytes, self.cache_bytes).map_err(Failure::Setup)?;
        let scratch = session.memory.address();
        let record = |session: &mut Session<G>, sample: &Sample, variant| {
            let plan = self.plan(sample, variant, scratch)?;
            let recording = session.stream.queue().record(&self.device.with_pipelines(&plan.sets)?)?;
            session.recordings.push(recording);
            Ok(session.recordings.len() - 1)
        };

        // The sample that is timed comes last, so its operands stay.
        let mut timed = [0; 2];
        for sample in samples_at(scratch + scratch_bytes as u64).iter().rev() {
            let shared = record(&mut session, sample, None).map_err(Failure::Setup)?;
            let expected = session.compute(sample, shared).map_err(Failure::Setup)?;
            let own = record(&mut session, sample, Some(variant)).map_err(Failure::Variant)?;
            let found = session.compute(sample, own).map_err(Failure::Variant)?;
            for (expected, found) in expected.iter().zip(&found) {
                let error = largest_error(expected, found);
                if error.is_nan() || error > TOLERANCE {
                    return Err(Failure::Wrong(error));
                }
            }
            timed = [shared, own];
        }
        let [shared, own] = timed;
        Ok(Times {
            variant: session.time(own).map_err(Failure::Variant)?,
            shared: times_shared.then(|| session.time(shared)).transpose().map_err(Failure::Setup)?,
        })
    }
}

impl<G: Gpu> Session<G> {
    fn new(gpu: &'static G, n_bytes: usize, cache_bytes: usize) -> Result<Self> {
        let allocate = |n_bytes: usize| gpu.allocate(n_bytes.max(1).next_multiple_of(256), MemoryKind::Device);
        let memory = allocate(n_bytes)?;
        let cache_filler = allocate(cache_bytes)?;
        Ok(Self { stream: Stream::new(gpu)?, recordings: Vec::new(), memory, cache_filler })
    }

    /// It panics unless the view lies in the memory.
    fn offset_of(&self, view: View) -> usize {
        let offset = (view.address - self.memory.address()) as usize;
        assert!(view.fits_in(self.memory.size(), offset), "a sample lies outside its memory");
        offset
    }

    /// Runs a recording on fresh operands, and reads its results.
    fn compute(&mut self, sample: &Sample, recording: usize) -> Result<Vec<Vec<f32>>> {
        // As floats these bytes are NaN, so a result that is not written shows.
        // SAFETY: the memory outlasts the stream, which waits for its work.
        unsafe { self.stream.queue().fill(&self.memory, 0xff) }?;
        for (seed, operand) in sample.operands.iter().enumerate() {
            let start = self.offset_of(operand.view);
            let at = |offset| MemoryPtr { memory: &self.memory, offset: start + offset };
            let first_bytes = operand.first_bytes(seed as u64);
            // SAFETY: the bytes are no more than the operand's, which `offset_of` has found in the memory. That
            // outlasts the stream.
            unsafe { self.stream.upload(at(0), &first_bytes) }?;
            let mut n_filled = first_bytes.len();
            while n_filled < operand.view.n_bytes() {
                let len = n_filled.min(operand.view.n_bytes() - n_filled);
                // SAFETY: both ranges lie in the operand, whose memory outlasts the stream.
                unsafe { self.stream.queue().copy(at(0), at(n_filled), len) }?;
                n_filled += len;
            }
        }
        // SAFETY: the recording and the sample's memory outlast the stream. A model's weights that it reads are those of
        // the graph being computed, whose caller keeps them.
        unsafe { self.stream.queue().run(&self.recordings[recording]) }?;
        let read = |&result: &View| {
            let from = MemoryPtr { memory: &self.memory, offset: self.offset_of(result) };
            let mut bytes = vec![0; result.n_bytes()];
            // SAFETY: `offset_of` has found the result in the memory, which outlasts the stream.
            unsafe { self.stream.download(from, &mut bytes) }?;
            let mut values = vec![0.0; result.n_elements()];
            ggml_quant::decode(result.ty, &bytes, &mut values);
            Ok(values)
        };
        sample.results.iter().map(read).collect()
    }

    fn time(&mut self, recording: usize) -> Result<f32> {
        let mut least = f32::INFINITY;
        for _ in 0..N_TIMINGS {
            let queue = self.stream.queue();
            // SAFETY: the memory outlasts the stream, which waits for its work.
            unsafe { queue.fill(&self.cache_filler, 0) }?;
            // SAFETY: the recording and the sample's memory outlast the stream, and the graph's caller keeps its weights.
            let time = unsafe { queue.run_timed(&self.recordings[recording]) }?;
            least = least.min(1e6 * time.as_secs_f32());
        }
        Ok(least)
    }
}
