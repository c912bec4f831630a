// What an emulated kernel and fibers.cpp know of each other. Kernels include no system header, to compile fast.
#pragma once

struct Index {
    unsigned x, y;
};

// What each thread of a subgroup has brought to a meeting.
struct Offers {
    alignas(16) unsigned char of_lane[32][32];
};

// The thread that runs now.
struct Thread {
    Index grid, group, local;
    // Waits for the group.
    void (*synchronize)();
    // Waits for the subgroup, all of which must bring as many bytes. The answer lasts until the next meeting.
    const Offers * (*meet)(const void * offer, unsigned size);
};

// Each kernel defines these.
extern "C" {
extern const Thread * this_thread;
void run_thread(const void * parameters);
// Fills shared memory with NaNs.
void start_group();
}
