// Bringing weights to the tensor cores. They are copied to shared memory as the file has them, a span of each row at a
// time, and decoded from there straight into the mma's left operand. Four threads copy and decode the same pair of
// rows. Each takes eight neighbours of every 32 values, and the same eight of the activations, which is two mmas' worth.
#include "matrices.h"
#include "rows.h"

template <uint M> struct Format {
    static constexpr uint TYPE = OF_MATRIX(TYPE);
    static constexpr uint SPAN = OF_MATRIX(SPAN);
    static constexpr uint SPAN_BYTES = OF_MATRIX(SPAN_BYTES);
    // A span's room in shared memory.
    static constexpr uint PITCH = OF_MATRIX(PITCH);
    // What every span starts on, up to 16 bytes.
    static constexpr uint ALIGNMENT = OF_MATRIX(ALIGNMENT);
    static constexpr uint N_SPANS = (LENGTH + SPAN - 1u) / SPAN;
    static constexpr uint LAST_SPAN_BYTES = (LENGTH - (N_SPANS - 1u) * SPAN) * SPAN_BYTES / SPAN;
    // A span of each of a warp's rows.
    static constexpr uint SLOT_BYTES = 16u * FRAGMENTS * PITCH;
};

// Calls `action` with the format of a matrix. Matrices of one type share its code.
template <typename Action> void with_format(uint matrix, Action action) {
#if N_MATRICES > 1 && M1_TYPE != M0_TYPE
    if (matrix == 1u || (matrix == 2u && Format<2u>::TYPE == M1_TYPE)) return action(Format<1u>());
#endif
#if N_MATRICES > 2 && M2_TYPE != M0_TYPE && M2_TYPE != M1_TYPE
    if (matrix == 2u) return action(Format<2u>());
#endif
    action(Format<0u>());
}

// A thread's two rows in each of its warp's fragments.
struct Rows {
    Address starts[2u * FRAGMENTS];
};

Rows rows_from(uint matrix, uint first_pair, uint expert) {
    Rows rows;
    UNROLL for (uint i = 0u; i < FRAGMENTS; i++) {
        Pair<Address> pair = FOR_MATRIX(matrix, addresses_of_pair, first_pair + 8u * i + QUAD, expert);
        rows.starts[2u * i] = pair.first;
        rows.starts[2u * i + 1u] = pair.second;
    }
    return rows;
}

// A span in shared memory. It is copied in aligned pieces of 16 bytes, so it starts `skew` bytes into its room.
struct Span {
    uint room;
    uint skew;
};

template <typename F> Span span_in(uint slot, const Rows & rows, uint which, uint index) {
    return {slot + (8u * which + QUAD) * F::PITCH, (uint(rows.starts[which]) + index * F::SPAN_BYTES) & (16u - F::ALIGNMENT)};
}

// It touches no piece that holds no byte of the row.
template <typename F> void copy_spans(uint slot, const Rows & rows, uint index) {
    uint n_bytes = index + 1u == F::N_SPANS ? F::LAST_SPAN_BYTES : F::SPAN_BYTES;
    UNROLL for (uint which = 0u; which < 2u * FRAGMENTS; which++) {
        Span span = span_in<F>(slot, rows, which, index);
        Address from = rows.starts[which] + (index * F::SPAN_BYTES + 16u * QUARTER) - span.skew;
        UNROLL for (uint first = 0u; first < F::SPAN_BYTES + 16u - F::ALIGNMENT; first += 64u) {
            if (first + 64u <= F::LAST_SPAN_BYTES || first + 16u * QUARTER < span.skew + n_bytes) {
                start_copy(&shared_at<Byte>(span.room + 16u * QUARTER) + first, from + first);
            }
        }
    }
}

template <typename T> static T field(Span span, uint offset) {
    return shared_at<T>(span.room + span.skew + offset);
}

// The bytes from `offset`, a constant, plus 8 times `index` on. It may read the word after them.
template <typename F> static Pair<uint> eight_bytes(Span span, uint offset, uint index) {
    if (F::ALIGNMENT >= 8u && offset % 8u == 0u) return field<Pair<uint>>(span, offset + 8u * index);
    uint first = span.skew + 8u * index + offset % 4u;
    const uint * words = &shared_at<uint>(span.room + (first & ~3u)) + offset / 4u;
    return {__funnelshift_r(words[0], words[1], 8u * first), __funnelshift_r(words[1], words[2], 8u * first)};
}

static Pair<uint> bit_fields(Pair<uint> bytes, uint shift, uint mask) {
    return {bytes.first >> shift & mask * 0x01010101u, bytes.second >> shift & mask * 0x01010101u};
}

static Pair<uint> above_nibbles(Pair<uint> nibbles, Pair<uint> high) {
    return {nibbles.first | high.first << 4, nibbles.second | high.second << 4};
}

// Two of a word's bytes as f16, less `zero`. A byte under 0x64 is the f16 1024 + byte, so the difference is exact.
static uint two_codes(uint bytes, uint selector, uint zero) {
    return sub_f16x2(__byte_perm(0x64646464u, bytes, selector), (0x6400u + zero) * 0x10001u);
}

static uvec4 eight_codes(Pair<uint> bytes, uint zero) {
    return uvec4(two_codes(bytes.first, 0x0504u, zero), two_codes(bytes.first, 0x0706u, zero),
                 two_codes(bytes.second, 0x0504u, zero), two_codes(bytes.second, 0x0706u, zero));
}

static uvec4 signed_codes(Pair<uint> bytes) {
    return eight_codes({bytes.first ^ 0x80808080u, bytes.second ^ 0x80808080u}, 128u);
}

// The scale is the low half of its word.
static uvec4 scaled(uvec4 codes, uint scale) {
    UNROLL for (uint i = 0u; i < 4u; i++) codes[i] = mul_f16x2(codes[i], low_twice(scale));
    return codes;
}

// For blocks whose 16 bytes hold the first 16 values in their low nibbles.
template <typename F> static Pair<uint> split_nibbles(Span span, uint offset) {
    return bit_fields(eight_bytes<F>(span, offset, QUARTER % 2u), QUARTER / 2u * 4u, 15u);
}

static uvec4 looked_up(uvec4 table, Pair<uint> nibbles) {
    return signed_codes({look_up_bytes(table, nibbles.first), look_up_bytes(table, nibbles.second)});
}

// Q4_K and Q5_K, whose groups have a scale and a minimum of six bits each.
static uvec4 with_scale_and_min(Pair<uint> bytes, Span span, uint group) {
    uvec4 head = field<uvec4>(span, 0u);
    uint scales = group < 4u ? head.y & 0x3f3f3f3fu : (head.w & 0x0f0f0f0fu) | (head.y >> 2 & 0x30303030u);
    uint mins = group < 4u ? head.z & 0x3f3f3f3fu : (head.w >> 4 & 0x0f0f0f0fu) | (head.z >> 2 & 0x30303030u);
    uint interleaved = __byte_perm(scales, mins, group % 4u < 2u ? 0x5140u : 0x7362u);
    uint both = mul_f16x2(two_codes(interleaved, group % 2u == 0u ? 0x0504u : 0x0706u, 0u), head.x ^ 0x80000000u);
    uvec4 values = eight_codes(bytes, 0u);
    UNROLL for (uint i = 0u; i < 4u; i++) values[i] = fma_f16x2(values[i], low_twice(both), high_twice(both));
    return values;
}

// A thread's eight f16 values of one group of 32 in a span. `group` is a constant after unrolling, so the compiler merges
// what neighbouring groups have in common.
template <typename F> static uvec4 decode(Span span, uint group) {
#if defined(USES_Q4_K)
    if constexpr (F::TYPE == Q4_K) {
        Pair<uint> low = bit_fields(eight_bytes<F>(span, 16u + group / 2u * 32u, QUARTER), group % 2u * 4u, 15u);
        return with_scale_and_min(low, span, group);
    } else
#endif
#if defined(USES_Q5_K)
    if constexpr (F::TYPE == Q5_K) {
        Pair<uint> low = bit_fields(eight_bytes<F>(span, 48u + group / 2u * 32u, QUARTER), group % 2u * 4u, 15u);
        return with_scale_and_min(above_nibbles(low, bit_fields(eight_bytes<F>(span, 16u, QUARTER), group, 1u)), span, group);
    } else
#endif
#if defined(USES_Q6_K)
    if constexpr (F::TYPE == Q6_K) {
        Pair<uint> low = bit_fields(eight_bytes<F>(span, group / 4u * 64u + group % 2u * 32u, QUARTER), group % 4u / 2u * 4u, 15u);
        Pair<uint> high = bit_fields(eight_bytes<F>(span, 128u + group / 4u * 32u, QUARTER), group % 4u * 2u, 3u);
        uint multiple = two_codes(field<Byte>(span, 192u + 2u * group + QUARTER / 2u) ^ 0x80u, 0x0404u, 128u);
        return scaled(eight_codes(above_nibbles(low, high), 32u), mul_f16x2(multiple, field<unsigned short>(span, 208u)));
    } else
#endif
#if defined(USES_IQ4_XS)
    if constexpr (F::TYPE == IQ4_XS) {
        Pair<uint> head = field<Pair<uint>>(span, 0u);
        uint multiple = (head.second >> 4u * group & 15u) | (head.first >> (12u + 2u * group) & 48u);
        uint scale = mul_f16x2(two_codes(multiple, 0x0404u, 32u), low_twice(head.first));
        return scaled(looked_up(IQ4_VALUES, split_nibbles<F>(span, 8u + 16u * group)), scale);
    } else
#endif
#if defined(USES_MXFP4)
    if constexpr (F::TYPE == MXFP4) {
        uint scale = pack_f16(0.5f * as_float(uint(field<Byte>(span, 17u * group)) << 23), 0.0f);
        return scaled(looked_up(FP4_VALUES, split_nibbles<F>(span, 17u * group + 1u)), scale);
    } else
#endif
    if constexpr (F::TYPE == Q4_0) {
        return scaled(eight_codes(split_nibbles<F>(span, 18u * group + 2u), 8u), field<unsigned short>(span, 18u * group));
    } else if constexpr (F::TYPE == Q8_0) {
        return scaled(signed_codes(eight_bytes<F>(span, 34u * group + 2u, QUARTER)), field<unsigned short>(span, 34u * group));
    } else {
        uvec4 words = field<uvec4>(span, 64u * group + 16u * QUARTER);
        if constexpr (F::TYPE == BF16) {
            UNROLL for (uint i = 0u; i < 4u; i++) words[i] = pack_f16(as_float(words[i] << 16), as_float(words[i] & 0xffff0000u));
        }
        return words;
    }
}

// The left operands for one group of 32 values.
struct Decoded {
    uvec4 halves[FRAGMENTS][2];
};

template <typename F> Decoded decode_group(uint slot, const Rows & rows, uint index, uint group) {
    Decoded decoded;
    UNROLL for (uint i = 0u; i < FRAGMENTS; i++) {
        uvec4 upper = decode<F>(span_in<F>(slot, rows, 2u * i, index), group);
        uvec4 lower = decode<F>(span_in<F>(slot, rows, 2u * i + 1u, index), group);
        decoded.halves[i][0] = uvec4(upper.x, lower.x, upper.y, lower.y);
        decoded.halves[i][1] = uvec4(upper.z, lower.z, upper.w, lower.w);
    }
    return decoded;
}

// A warp's sums for eight columns.
struct ColumnSums {
    vec4 of_fragment[FRAGMENTS];
};

static void accumulate_group(ColumnSums & sums, const Decoded & weights, uvec4 activations) {
    UNROLL for (uint i = 0u; i < FRAGMENTS; i++) mma_m16n8k16_f16(sums.of_fragment[i], weights.halves[i][0], activations.x, activations.y);
    UNROLL for (uint i = 0u; i < FRAGMENTS; i++) mma_m16n8k16_f16(sums.of_fragment[i], weights.halves[i][1], activations.z, activations.w);
}

#define WARP_PAIRS (8u * FRAGMENTS)

// Writes the sums to shared memory from `start` on, as WARP_PAIRS pairs for each column.
static void store_pairs(uint start, const ColumnSums & sums) {
    UNROLL for (uint i = 0u; i < FRAGMENTS; i++) {
        vec4 four = sums.of_fragment[i];
        Pair<float> * to = &shared_at<Pair<float>>(start) + (2u * QUARTER * WARP_PAIRS + 8u * i + QUAD);
        to[0] = {four.x, four.z};
        to[WARP_PAIRS] = {four.y, four.w};
    }
}
