    typedef Shared Memory;

    constant Parameters & p;
    threadgroup Memory & s;
    threadgroup float * per_subgroup;
    uint GROUP;
    uint LOCAL;

    Kernel(constant Parameters & parameters, threadgroup Memory & memory, threadgroup float * floats, uint group, uint local)
        : p(parameters), s(memory), per_subgroup(floats), GROUP(group), LOCAL(local) {}
};

static_assert(sizeof(Kernel::Memory) + 4u * THREADS / SUBGROUP <= 32768u, "a threadgroup has 32 KiB");

[[max_total_threads_per_threadgroup(THREADS)]]
kernel void entry(constant Parameters & p [[buffer(0)]],
                  uint2 group_id [[threadgroup_position_in_grid]],
                  uint2 grid [[threadgroups_per_grid]],
                  uint subgroup [[simdgroup_index_in_threadgroup]],
                  uint lane [[thread_index_in_simdgroup]]) {
    threadgroup Kernel::Memory s;
    threadgroup float per_subgroup[THREADS / SUBGROUP];
    uint group = group_id.y * grid.x + group_id.x;
    if (group >= p.groups) return;
    Kernel body(p, s, per_subgroup, group, subgroup * SUBGROUP + lane);
    body.compute();
}
