// A function for each instruction of PTX that NVRTC has no name for. kernels/emulator/cuda.h has their twins in C++.
#if defined(__CUDACC_RTC__)

// The launch's dynamic shared memory, which is DYNAMIC_SHARED_BYTES long.
inline Four<uint> * dynamic_shared() {
    extern __shared__ Four<uint> dynamic_shared_memory[];
    return dynamic_shared_memory;
}

inline float low_f16(uint bits) {
    float value;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, low; }" : "=f"(value) : "r"(bits));
    return value;
}

inline float high_f16(uint bits) {
    float value;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, high; }" : "=f"(value) : "r"(bits));
    return value;
}

inline uint pack_f16(float low, float high) {
    uint bits;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
    asm("{ .reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(bits) : "f"(low), "f"(high));
#endif
    return bits;
}

inline int dot_int8(uint a, uint b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

inline Four<uint> ldmatrix_x4(const Four<uint> * line) {
    Four<uint> to;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
                 : "r"(uint(__cvta_generic_to_shared(line))) : "memory");
    return to;
}

inline Four<uint> ldmatrix_x4_trans(const Four<uint> * line) {
    Four<uint> to;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
                 : "r"(uint(__cvta_generic_to_shared(line))) : "memory");
    return to;
}

#if __CUDA_ARCH__ >= 800
inline void mma_m16n8k16_f16(Four<float> & c, Four<uint> a, uint b0, uint b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

inline void mma_m16n8k8_tf32(Four<float> & c, Four<uint> a, uint b0, uint b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Its argument, of which the compiler then knows nothing.
inline uint opaque(uint value) {
    asm volatile("" : "+r"(value));
    return value;
}

inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

inline uint sub_f16x2(uint a, uint b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

inline uint mul_f16x2(uint a, uint b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

inline uint fma_f16x2(uint a, uint b, uint c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// These two cost nothing, since the instruction that takes the result selects the half.
inline uint low_twice(uint pair) {
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
    return pair;
}

inline uint high_twice(uint pair) {
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
    return pair;
}

// Starts to copy 16 aligned bytes from global to shared memory.
inline void start_copy(void * to, unsigned long long from) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
                 : : "r"(uint(__cvta_generic_to_shared(to))), "l"(from) : "memory");
}

inline void commit_copies() {
    asm volatile("cp.async.commit_group;" : : : "memory");
}

// Waits for the thread's own copies, but for those of its last PENDING commits.
template <uint PENDING> void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

inline void mma_m16n8k32_s8(Four<uint> & c, Four<uint> a, uint b0, uint b1) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(c.x), "+r"(c.y), "+r"(c.z), "+r"(c.w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
#else
inline void mma_m16n8k8_f16(Four<float> & c, uint a0, uint a1, uint b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w) : "r"(a0), "r"(a1), "r"(b));
}

inline void mma_m8n8k16_s8(uint & c0, uint & c1, uint a, uint b) {
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(c0), "+r"(c1) : "r"(a), "r"(b));
}
#endif
#endif
