// SET_ROWS: writes each row into the table at its id. An id out of range writes nothing.
#include "quantize.h"

#if defined(QUANTIZES_TO)
#define AT_ONCE 32u
#else
#define AT_ONCE 1u
#endif

void compute() {
    uint index = (GROUP * THREADS + LOCAL) * AT_ONCE;
    if (index >= count_of(ROWS.ne)) return;
    uvec4 at = coords_of(index, ROWS.ne);
    uvec4 to = uvec4(at.x / AT_ONCE, get_index(IDS, uvec4(at.y, at.z % IDS.ne.y, at.w % IDS.ne.z, 0u)), at.z, at.w);
    if (to.y >= TABLE.ne.y) return;
#if defined(QUANTIZES_TO)
    Group group;
    UNROLL for (uint i = 0u; i < 32u; i++) group.values[i] = get(ROWS, with_x(at, at.x + i));
    store_block(address_at(TABLE, to), group);
#else
    put(TABLE, to, get(ROWS, at));
#endif
}
