    typedef Shared Memory;

    const Parameters & p;
    Memory & s;
    float * per_subgroup;
};

extern "C" __global__ void __launch_bounds__(THREADS) entry(const Parameters p) {
    __shared__ Kernel::Memory s;
    __shared__ float per_subgroup[THREADS / SUBGROUP];
    if (GROUP < p.groups) Kernel{p, s, per_subgroup}.compute();
}
