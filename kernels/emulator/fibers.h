// Running a GPU's kernel on the CPU. EMULATOR_SOURCES names this folder, and EMULATOR_CACHE one for compiled kernels.
#pragma once

struct EmulatedKernel;

extern "C" {
// Null if it does not compile. The options are the C++ compiler's: -DMETAL, or -D__CUDA_ARCH__=N.
// Metal's kernels also take -DEMULATED_SUBGROUP=64.
EmulatedKernel * emulator_kernel(const char * text, const char * options);
// Returns when all groups are done. A kernel that breaks a rule ends the process.
void emulator_launch(EmulatedKernel * kernel, const unsigned grid[2], unsigned threads, unsigned dynamic_shared_bytes,
                     const void * parameters);
}
