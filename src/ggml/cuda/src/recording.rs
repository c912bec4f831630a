//! Launches that are replayed. A CUDA graph costs more to build than its launches do, so it is built for the second
//! run. Launches among which are calls of cuBLASLt get none: those are of a prompt, and take long.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;

use ggml_gpu::driver::{CompiledLaunch, ConcurrentSet, Error, Result};

use crate::api::*;
use crate::context::{Context, Handle, check, output};
use crate::cublas_lt::{Gemm, Multiplier};
use crate::device::{Function, Pipeline};

/// Two sets that would need more edges than this meet in an empty node.
const MAX_EDGES: usize = 16;

struct Kernel {
    function: Function,
    grid: [u32; 2],
    threads: u32,
    dynamic_shared_bytes: u32,
    parameters: Vec<u8>,
}

enum Step {
    Kernel(Kernel),
    CublasLt(Multiplier, Box<Gemm>),
}

#[derive(Clone, Copy)]
enum State {
    New,
    HasRun,
    Graph(Handle<CUgraphExec_st>),
}

pub struct Recording {
    context: Context,
    sets: Vec<Vec<Step>>,
    state: Cell<State>,
}

impl Kernel {
    /// The list of an entry point's arguments, of which the driver makes a copy.
    fn arguments(&self) -> [*mut c_void; 1] {
        [self.parameters.as_ptr().cast_mut().cast()]
    }

    /// # Safety
    /// The memory that the parameters address must last until the kernel has run.
    unsafe fn launch(&self, stream: Handle<CUstream_st>) -> Result {
        let [x, y] = self.grid;
        let mut arguments = self.arguments();
        // SAFETY: the parameters are those that the function was compiled for, and the caller keeps what they address.
        check(unsafe {
            cuLaunchKernel(
                self.function.0,
                x,
                y,
                1,
                self.threads,
                1,
                1,
                self.dynamic_shared_bytes,
                stream.0,
                arguments.as_mut_ptr(),
                ptr::null_mut(),
            )
        })
    }

    fn add_to(&self, graph: Handle<CUgraph_st>, after: &[CUgraphNode]) -> Result<CUgraphNode> {
        let mut arguments = self.arguments();
        let node = CUDA_KERNEL_NODE_PARAMS {
            func: self.function.0,
            gridDimX: self.grid[0],
            gridDimY: self.grid[1],
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.dynamic_shared_bytes,
            kernelParams: arguments.as_mut_ptr(),
            extra: ptr::null_mut(),
            kern: ptr::null_mut(),
            ctx: ptr::null_mut(),
        };
        let first = if after.is_empty() { ptr::null() } else { after.as_ptr() };
        // SAFETY: the driver copies the function's parameters. The nodes are the graph's, and the call stores the new
        // one.
        unsafe { output(|added| cuGraphAddKernelNode_v2(added, graph.0, first, after.len(), &node)) }
    }
}

impl Step {
    fn new(&CompiledLaunch { launch, pipeline }: &CompiledLaunch<Pipeline>) -> Result<Self> {
        match (pipeline, &launch.operands[..]) {
            (&Pipeline::Kernel(function), _) => Ok(Self::Kernel(Kernel {
                function,
                dynamic_shared_bytes: launch.source.attributes.dynamic_shared_bytes as u32,
                grid: launch.grid,
                threads: launch.source.threads as u32,
                parameters: launch.parameters.clone(),
            })),
            (&Pipeline::CublasLt(multiplier), &[weights, activations, sums, workspace]) => {
                Ok(Self::CublasLt(multiplier, Box::new(Gemm { weights, activations, sums, workspace })))
            }
            (Pipeline::CublasLt(_), _) => Err(Error::Other("cuBLASLt takes four operands".into())),
        }
    }

    fn kernel(&self) -> Option<&Kernel> {
        if let Self::Kernel(kernel) = self { Some(kernel) } else { None }
    }
}

impl Recording {
    pub fn new(context: Context, sets: &[ConcurrentSet<Pipeline>]) -> Result<Self> {
        let sets = sets.iter().map(|set| set.iter().map(Step::new).collect()).collect::<Result<_>>()?;
        Ok(Self { context, sets, state: State::New.into() })
    }

    fn gets_a_graph(&self) -> bool {
        let mut steps = self.sets.iter().flatten();
        steps.clone().nth(1).is_some() && steps.all(|step| step.kernel().is_some())
    }

    fn instantiate(&self, graph: Handle<CUgraph_st>) -> Result<Handle<CUgraphExec_st>> {
        let mut before = Vec::new();
        for set in &self.sets {
            if before.len() > 1 && set.len() > 1 && before.len() * set.len() > MAX_EDGES {
                // SAFETY: the nodes are the graph's, and the call stores the new one.
                before =
                    vec![unsafe { output(|node| cuGraphAddEmptyNode(node, graph.0, before.as_ptr(), before.len())) }?];
            }
            before = set
                .iter()
                .filter_map(Step::kernel)
                .map(|kernel| kernel.add_to(graph, &before))
                .collect::<Result<_>>()?;
        }
        // SAFETY: the call stores its result.
        unsafe { output(|executable| cuGraphInstantiateWithFlags(executable, graph.0, 0)) }.map(Handle)
    }

    /// The context must be the thread's.
    ///
    /// # Safety
    /// The recording and the memory that it addresses must last until the work is done.
    pub unsafe fn run(&self, stream: Handle<CUstream_st>) -> Result {
        match self.state.get() {
            State::HasRun if self.gets_a_graph() => {
                // SAFETY: the call stores its result.
                let graph = unsafe { output(|graph| cuGraphCreate(graph, 0)) }?;
                let executable = self.instantiate(Handle(graph));
                // SAFETY: the executable graph is a copy.
                self.context.release(|| unsafe { cuGraphDestroy(graph) });
                self.state.set(State::Graph(executable?));
                // SAFETY: the caller keeps the recording and its memory.
                unsafe { self.run(stream) }
            }
            State::New | State::HasRun => {
                self.state.set(State::HasRun);
                for step in self.sets.iter().flatten() {
                    // SAFETY: the caller keeps the memory that the recording addresses.
                    unsafe {
                        match step {
                            Step::Kernel(kernel) => kernel.launch(stream)?,
                            Step::CublasLt(multiplier, gemm) => multiplier.multiply(gemm, stream)?,
                        }
                    }
                }
                Ok(())
            }
            // SAFETY: the caller keeps the recording, which owns the graph, and the memory that it addresses.
            State::Graph(executable) => check(unsafe { cuGraphLaunch(executable.0, stream.0) }),
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if let State::Graph(executable) = self.state.get() {
            // SAFETY: whoever ran the recording promised to keep it until the work was done.
            self.context.release(|| unsafe { cuGraphExecDestroy(executable.0) });
        }
    }
}
