// What the stand-ins for CUDA and MSL share. This is the first thing that an emulated kernel includes.
#include "thread.h"

#if !defined(EMULATED_SUBGROUP)
#define EMULATED_SUBGROUP 32
#endif

const Thread * this_thread;
const unsigned subgroup_size = EMULATED_SUBGROUP;

#define GROUP_VARIABLE static __attribute__((section("group_memory")))

void start_group() {
    extern char start[] asm("__start_group_memory"), stop[] asm("__stop_group_memory");
    __builtin_memset(start, 0xff, stop - start);
}

inline unsigned this_lane() { return this_thread->local.x % subgroup_size; }

// A value of each thread of the subgroup.
template <typename T> struct Gathered {
    static_assert(sizeof(T) <= sizeof(LaneValues::of_lane[0]));
    const LaneValues * lane_values;
    explicit Gathered(T mine) : lane_values(this_thread->exchange(&mine, sizeof(T))) {}
    const T & operator[](unsigned lane) const { return *reinterpret_cast<const T *>(lane_values->of_lane[lane]); }
};

// Only for the types that the two languages have them for, so that a call that mixes types is refused.
#define ORDERED(T)                                  \
    inline T min(T a, T b) { return a < b ? a : b; } \
    inline T max(T a, T b) { return a > b ? a : b; }
ORDERED(int)
ORDERED(unsigned)
inline int abs(int x) { return x < 0 ? -x : x; }
inline float abs(float x) { return __builtin_fabsf(x); }
inline float min(float a, float b) { return a < b || b != b ? a : b; }
inline float max(float a, float b) { return a > b || b != b ? a : b; }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#define OF_FLOATS(name) inline float name(float x) { return __builtin_##name##f(x); }
OF_FLOATS(floor) OF_FLOATS(ceil) OF_FLOATS(trunc) OF_FLOATS(sqrt) OF_FLOATS(exp) OF_FLOATS(exp2) OF_FLOATS(log)

#if defined(METAL)
#define ENTRY_CALL(p) entry(p, {this_thread->group.x, this_thread->group.y}, {this_thread->grid.x, this_thread->grid.y}, \
                            this_thread->local.x / subgroup_size, this_lane())
#else
#include "cuda.h"
#define ENTRY_CALL(p) entry(p)
#endif

// fibers.cpp puts this after the kernel's text.
#define DEFINE_RUN_THREAD \
    void run_thread(const void * parameters) { ENTRY_CALL(*static_cast<const Parameters *>(parameters)); }
