    typedef Shared Memory;

    const Parameters & p;
    Memory & s;
    float * per_subgroup;
};

// RESIDENT groups must fit in a core's registers together.
#if defined(RESIDENT)
#define BOUNDS_OF_LAUNCH __launch_bounds__(THREADS, RESIDENT)
#else
#define BOUNDS_OF_LAUNCH __launch_bounds__(THREADS)
#endif

extern "C" __global__ void BOUNDS_OF_LAUNCH entry(const Parameters p) {
    __shared__ Kernel::Memory s;
    __shared__ float per_subgroup[THREADS / SUBGROUP];
    if (GROUP < p.groups) Kernel{p, s, per_subgroup}.compute();
}
