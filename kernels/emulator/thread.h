// What an emulated kernel and fibers.cpp know of each other. Kernels include no system header, to compile fast.
#pragma once

struct Index {
    unsigned x, y;
};

// What each thread of a subgroup has contributed to an exchange, such as a shuffle.
struct LaneValues {
    alignas(16) unsigned char of_lane[64][32];
};

// The thread that runs now.
struct Thread {
    Index grid, group, local;
    // Waits for the group.
    void (*synchronize)();
    // Waits for the subgroup, all of which must contribute as many bytes. The result lasts until the next exchange.
    const LaneValues * (*exchange)(const void * value, unsigned size);
    void * dynamic_shared_memory;
};

// Each kernel defines these.
extern "C" {
extern const Thread * this_thread;
extern const unsigned subgroup_size;
void run_thread(const void * parameters);
// Fills shared memory with NaNs.
void start_group();
}
