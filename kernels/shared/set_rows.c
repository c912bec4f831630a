// Writes each row into the table where its id says. An id out of range writes nothing.
#include "encode.h"

#if defined(ENCODES)
#define AT_ONCE 32u
#else
#define AT_ONCE 1u
#endif

void compute() {
    uint index = (GROUP * THREADS + LOCAL) * AT_ONCE;
    if (index >= count_of(ROWS.ne)) return;
    uvec4 at = place_of(index, ROWS.ne);
    uvec4 to = uvec4(at.x / AT_ONCE, get_index(IDS, uvec4(at.y, at.z % IDS.ne.y, at.w % IDS.ne.z, 0u)), at.z, at.w);
    if (to.y >= TABLE.ne.y) return;
#if defined(ENCODES)
    Group group;
    UNROLL for (uint i = 0u; i < 32u; i++) group.values[i] = get(ROWS, with_x(at, at.x + i));
    store_block(address_at(TABLE, to), group);
#else
    put(TABLE, to, get(ROWS, at));
#endif
}
