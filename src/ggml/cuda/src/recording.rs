//! Launches that are replayed. A CUDA graph costs more to build than its launches do, so it is built for the second run.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::*;
use ggml_gpu::driver::{Result, Wave};

use crate::context::{Context, Handle, check, output};
use crate::device::Function;

/// Two waves that would need more edges than this meet in an empty node.
const MOST_EDGES: usize = 16;

struct Kernel {
    function: Function,
    grid: [u32; 2],
    threads: u32,
    parameters: Vec<u8>,
}

#[derive(Clone, Copy)]
enum State {
    New,
    HasRun,
    Graph(Handle<CUgraphExec_st>),
}

pub struct Recording {
    context: Context,
    waves: Vec<Vec<Kernel>>,
    state: Cell<State>,
}

impl Kernel {
    /// The list of an entry point's arguments, of which the driver makes a copy.
    fn arguments(&self) -> [*mut c_void; 1] {
        [self.parameters.as_ptr().cast_mut().cast()]
    }

    fn launch(&self, stream: Handle<CUstream_st>) -> Result {
        let ([x, y], arguments) = (self.grid, &mut self.arguments());
        // SAFETY: the parameters are those that the function was compiled for.
        check(unsafe {
            cuLaunchKernel(
                self.function.0,
                x,
                y,
                1,
                self.threads,
                1,
                1,
                0,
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
            sharedMemBytes: 0,
            kernelParams: arguments.as_mut_ptr(),
            extra: ptr::null_mut(),
            kern: ptr::null_mut(),
            ctx: ptr::null_mut(),
        };
        let first = if after.is_empty() { ptr::null() } else { after.as_ptr() };
        // SAFETY: as for a launch. The nodes are the graph's, and the call stores the new one.
        unsafe { output(|added| cuGraphAddKernelNode_v2(added, graph.0, first, after.len(), &node)) }
    }
}

impl Recording {
    pub fn new(context: Context, waves: &[Wave<Function>]) -> Self {
        let kernels = |wave: &Wave<Function>| {
            let kernels = wave.iter().map(|&(launch, &function)| Kernel {
                function,
                grid: launch.grid,
                threads: launch.source.threads as u32,
                parameters: launch.parameters.clone(),
            });
            kernels.collect()
        };
        Self { context, waves: waves.iter().map(kernels).collect(), state: State::New.into() }
    }

    fn instantiate(&self, graph: Handle<CUgraph_st>) -> Result<Handle<CUgraphExec_st>> {
        let mut before = Vec::new();
        for wave in &self.waves {
            if before.len() > 1 && wave.len() > 1 && before.len() * wave.len() > MOST_EDGES {
                // SAFETY: the nodes are the graph's, and the call stores the new one.
                before =
                    vec![unsafe { output(|node| cuGraphAddEmptyNode(node, graph.0, before.as_ptr(), before.len())) }?];
            }
            before = wave.iter().map(|kernel| kernel.add_to(graph, &before)).collect::<Result<_>>()?;
        }
        // SAFETY: the call stores its result.
        unsafe { output(|executable| cuGraphInstantiateWithFlags(executable, graph.0, 0)) }.map(Handle)
    }

    /// The context must be the thread's.
    pub fn run(&self, stream: Handle<CUstream_st>) -> Result {
        match self.state.get() {
            State::HasRun if self.waves.iter().flatten().nth(1).is_some() => {
                // SAFETY: the call stores its result.
                let graph = unsafe { output(|graph| cuGraphCreate(graph, 0)) }?;
                let executable = self.instantiate(Handle(graph));
                // SAFETY: the executable graph is a copy.
                self.context.release(|| unsafe { cuGraphDestroy(graph) });
                self.state.set(State::Graph(executable?));
                self.run(stream)
            }
            State::New | State::HasRun => {
                self.state.set(State::HasRun);
                self.waves.iter().flatten().try_for_each(|kernel| kernel.launch(stream))
            }
            // SAFETY: both are valid.
            State::Graph(executable) => check(unsafe { cuGraphLaunch(executable.0, stream.0) }),
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if let State::Graph(executable) = self.state.get() {
            // SAFETY: it has run, and is not used again.
            self.context.release(|| unsafe { cuGraphExecDestroy(executable.0) });
        }
    }
}
