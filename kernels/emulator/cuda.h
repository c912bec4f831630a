// CUDA's built-in names, and twins of the functions in kernels/cuda/instructions.h. Which thread holds which element
// of a matrix is written out as in the PTX manual, and not derived from the prelude.
#define __global__ __attribute__((visibility("hidden")))
#define __launch_bounds__(...)
#define __shared__ GROUP_VARIABLE
#define threadIdx this_thread->local
#define blockIdx this_thread->group
#define gridDim this_thread->grid
#define __syncthreads this_thread->synchronize
#define __cvta_global_to_generic(address) reinterpret_cast<void *>(address)
#define dynamic_shared() static_cast<Four<uint> *>(this_thread->dynamic_shared_memory)
#define __expf __builtin_expf
#define __popc __builtin_popcount

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __shfl_xor_sync(unsigned, float value, unsigned mask) { return Gathered(value)[this_lane() ^ mask]; }

inline void __syncwarp() { Gathered(0); }

inline bool __any_sync(unsigned, bool mine) {
    const Gathered all(mine);
    for (unsigned lane = 0; lane < 32; lane++) mine |= all[lane];
    return mine;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) { return ((unsigned long long)high << 32 | low) >> shift % 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    unsigned bytes = 0;
    for (unsigned i = 0; i < 4; i++) {
        unsigned selector = selectors >> 4 * i;
        bytes |= ((selector & 4 ? high : low) >> 8 * (selector & 3) & 255) << 8 * i;
    }
    return bytes;
}

inline float low_f16(unsigned bits) { return __builtin_bit_cast(_Float16, (unsigned short)bits); }
inline float high_f16(unsigned bits) { return low_f16(bits >> 16); }

inline unsigned pack_f16(float low, float high) {
    return __builtin_bit_cast(unsigned short, _Float16(low)) | unsigned(__builtin_bit_cast(unsigned short, _Float16(high))) << 16;
}

inline int dot_int8(unsigned a, unsigned b, int sum) {
    for (unsigned shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}

// Threads 8 i to 8 i + 7 name the rows of matrix i. A thread gets two neighbours of row lane / 4, or if the matrix is
// transposed, of that column.
template <typename Words> Words ldmatrix(const Words * row, bool is_transposed) {
    const Gathered rows(reinterpret_cast<const unsigned short *>(&row->x));
    const unsigned line = this_lane() / 4, first = this_lane() % 4 * 2;
    unsigned words[4];
    for (unsigned i = 0; i < 4; i++) {
        words[i] = is_transposed ? rows[8 * i + first][line] | unsigned(rows[8 * i + first + 1][line]) << 16
                                 : rows[8 * i + line][first] | unsigned(rows[8 * i + line][first + 1]) << 16;
    }
    // No thread may go on to write before all have read.
    Gathered(0);
    return Words(words[0], words[1], words[2], words[3]);
}
#define ldmatrix_x4(row) ldmatrix(row, false)
#define ldmatrix_x4_trans(row) ldmatrix(row, true)

// A register holds neighbours along K: two f16 or four int8 values. Four threads hold a row of A or a column of B.
// A's registers are for rows 0 to 7, rows 8 to 15, and then both again for the second half of K, as B's second is.
struct Factors {
    unsigned a[4], b[2];
};

// Element i of C is in row lane / 4, eight lower from i = 2 on, and in column lane % 4 * 2 + i % 2.
template <typename T, typename Step> T accumulate(T sum, unsigned i, const Gathered<Factors> & all, unsigned n_halves, Step step) {
    const unsigned row = this_lane() / 4, column = this_lane() % 4 * 2 + i % 2;
    for (unsigned half = 0; half < n_halves; half++) {
        for (unsigned k = 0; k < 4; k++) sum = step(all[4 * row + k].a[2 * half + i / 2], all[4 * column + k].b[half], sum);
    }
    return sum;
}

inline float dot_f16(unsigned a, unsigned b, float sum) {
    return sum + low_f16(a) * low_f16(b) + high_f16(a) * high_f16(b);
}

#if __CUDA_ARCH__ >= 800
template <typename C, typename A> void mma_m16n8k16_f16(C & c, A a, unsigned b0, unsigned b1) {
    const Gathered all(Factors{{a.x, a.y, a.z, a.w}, {b0, b1}});
    for (unsigned i = 0; i < 4; i++) c[i] = accumulate(c[i], i, all, 2, dot_f16);
}

// A register holds one value, of which the last 13 bits are ignored.
template <typename C, typename A> void mma_m16n8k8_tf32(C & c, A a, unsigned b0, unsigned b1) {
    const Gathered all(Factors{{a.x, a.y, a.z, a.w}, {b0, b1}});
    const auto step = [](unsigned a, unsigned b, float sum) { return sum + __uint_as_float(a & ~0x1fffu) * __uint_as_float(b & ~0x1fffu); };
    for (unsigned i = 0; i < 4; i++) c[i] = accumulate(c[i], i, all, 2, step);
}

inline unsigned opaque(unsigned value) { return value; }
inline float fast_exp2(float x) { return exp2(x); }
inline unsigned sub_f16x2(unsigned a, unsigned b) { return pack_f16(low_f16(a) - low_f16(b), high_f16(a) - high_f16(b)); }
inline unsigned mul_f16x2(unsigned a, unsigned b) { return pack_f16(low_f16(a) * low_f16(b), high_f16(a) * high_f16(b)); }
inline unsigned low_twice(unsigned pair) { return (pair & 0xffffu) * 0x10001u; }
inline unsigned high_twice(unsigned pair) { return (pair >> 16) * 0x10001u; }

inline unsigned fma_f16x2(unsigned a, unsigned b, unsigned c) {
    return pack_f16(fma(low_f16(a), low_f16(b), low_f16(c)), fma(high_f16(a), high_f16(b), high_f16(c)));
}

// A copy spoils its target at once, and arrives only when it is waited for.
struct Copies {
    static constexpr unsigned CAPACITY = 256;
    struct alignas(16) Piece {
        unsigned words[4];
    };
    struct {
        Piece * to;
        const Piece * from;
        unsigned commit;
    } pending[CAPACITY];
    unsigned n_started, n_arrived, n_commits;
};

inline Copies & copies_of_thread() {
    static Copies of_thread[256];
    return of_thread[threadIdx.x];
}

inline void start_copy(void * to, unsigned long long from) {
    Copies & copies = copies_of_thread();
    if (copies.n_started - copies.n_arrived == Copies::CAPACITY) __builtin_trap();
    auto & copy = copies.pending[copies.n_started++ % Copies::CAPACITY];
    copy = {static_cast<Copies::Piece *>(to), reinterpret_cast<const Copies::Piece *>(from), copies.n_commits};
    *copy.to = {{~0u, ~0u, ~0u, ~0u}};
}

inline void commit_copies() { copies_of_thread().n_commits++; }

template <unsigned PENDING> void wait_for_copies() {
    for (Copies & copies = copies_of_thread(); copies.n_arrived != copies.n_started; copies.n_arrived++) {
        const auto & copy = copies.pending[copies.n_arrived % Copies::CAPACITY];
        if (copies.n_commits - copy.commit <= PENDING) break;
        *copy.to = *copy.from;
    }
}

template <typename A> void mma_m16n8k32_s8(A & c, A a, unsigned b0, unsigned b1) {
    const Gathered all(Factors{{a.x, a.y, a.z, a.w}, {b0, b1}});
    for (unsigned i = 0; i < 4; i++) c[i] = accumulate(int(c[i]), i, all, 2, dot_int8);
}
#else
template <typename C> void mma_m16n8k8_f16(C & c, unsigned a0, unsigned a1, unsigned b) {
    const Gathered all(Factors{{a0, a1}, {b}});
    for (unsigned i = 0; i < 4; i++) c[i] = accumulate(c[i], i, all, 1, dot_f16);
}

inline void mma_m8n8k16_s8(unsigned & c0, unsigned & c1, unsigned a, unsigned b) {
    const Gathered all(Factors{{a}, {b}});
    c0 = accumulate(int(c0), 0, all, 1, dot_int8);
    c1 = accumulate(int(c1), 1, all, 1, dot_int8);
}
#endif
