// Operators that take each value from one element of an operand, or compute it from its coordinates alone.
#include "tensor.h"

#if defined(PAD) || defined(ROLL)
uint wrapped(uint index, uint len) {
    return int(index) >= 0 ? index % len : len - 1u - (~index) % len;
}

uvec4 wrapped_coords(uvec4 at, uvec4 ne) {
    return uvec4(wrapped(at.x, ne.x), wrapped(at.y, ne.y), wrapped(at.z, ne.z), wrapped(at.w, ne.w));
}
#endif

float value_at(uvec4 at) {
#if defined(EPILOGUE_ONLY)
    return 0.0f;
#elif defined(GET_ROWS)
    uint row = get_index(IDS, uvec4(at.y, at.z, at.w, 0u));
    return row < SOURCE.ne.y ? get(SOURCE, uvec4(at.x, row, at.z, at.w)) : 0.0f;
#elif defined(PAD)
    uvec4 from = at - SHIFTS;
    bool is_inside = from.x < SOURCE.ne.x && from.y < SOURCE.ne.y && from.z < SOURCE.ne.z && from.w < SOURCE.ne.w;
    return is_inside ? get(SOURCE, from) : 0.0f;
#elif defined(ROLL)
    return get(SOURCE, wrapped_coords(at - SHIFTS, SOURCE.ne));
#elif defined(PAD_REFLECT_1D)
    int last = int(SOURCE.ne.x) - 1;
    return get(SOURCE, with_x(at, uint(last - abs(last - abs(int(at.x - p.before))))));
#elif defined(TRI)
    // The bits of `kept` stand for the elements before, on and after the diagonal.
    return (p.kept & (at.x < at.y ? 1u : at.x == at.y ? 2u : 4u)) != 0u ? get(SOURCE, at) : 0.0f;
#elif defined(DIAG)
    return at.x == at.y ? get(SOURCE, at) : 0.0f;
#elif defined(WIN_PART)
    uvec4 from = uvec4(at.x, at.w % p.n_across * p.side + at.y, at.w / p.n_across * p.side + at.z, 0u);
    return from.y < SOURCE.ne.y && from.z < SOURCE.ne.z ? get(SOURCE, from) : 0.0f;
#elif defined(WIN_UNPART)
    return get(SOURCE, uvec4(at.x, at.y % p.side, at.z % p.side, at.z / p.side * p.n_across + at.y / p.side));
#elif defined(GET_REL_POS)
    return get(SOURCE, uvec4(at.x, RESULT.ne.y - 1u - at.y + at.z, 0u, 0u));
#elif defined(ADD_REL_POS)
    uvec4 query = coords_of_row(at.z * SOURCE.ne.y + at.y, BY_COLUMN.ne);
    uint side = BY_COLUMN.ne.x;
    return get(SOURCE, at) + get(BY_ROW, with_x(query, at.x / side)) + get(BY_COLUMN, with_x(query, at.x % side));
#elif defined(ARANGE)
    return p.start + p.stride * float(at.x);
#elif defined(TIMESTEP_EMBEDDING)
    if (at.x >= 2u * p.n_pairs) return 0.0f;
    SinCos rotation = sin_cos(get(SOURCE, uvec4(at.y, 0u, 0u, 0u)) * exp(p.decay * float(at.x % p.n_pairs)));
    return at.x < p.n_pairs ? rotation.cosine : rotation.sine;
#endif
}

#include "each_element.h"
