// What all the tuned kernels use.
#include "tensor.h"

typedef unsigned char Byte;

template <typename T> struct alignas(2 * sizeof(T)) Pair {
    T first;
    T second;
};

#define ROLLED _Pragma("unroll 1")
#define UNROLL_BY_4 _Pragma("unroll 4")
#define WARP (LOCAL / 32u)
#define WARPS (THREADS / 32u)
// In an mma, four threads share a row of the left operand and of the sums, or a column of the right operand.
#define QUAD (LANE / 4u)
#define QUARTER (LANE % 4u)

template <typename T> static T & shared_at(uint offset) {
    return *reinterpret_cast<T *>(reinterpret_cast<Byte *>(dynamic_shared()) + offset);
}
