// TOP_K_MASK. The result starts fully masked, and this restores the mask's value for each selected KV cell. An index
// names a cell, or with BLOCKS a block of cells. Indices out of range, and those that scored minus infinity, are
// skipped.
#include "tensor.h"

void compute() {
    uint index = GROUP * THREADS + LOCAL;
    uint block_len = is_present(BLOCKS) ? BLOCKS.ne.x : 1u;
    if (index / block_len >= count_of(TOP_K.ne)) return;
    uvec4 at = coords_of(index / block_len, TOP_K.ne);
    uint cell = get_index(TOP_K, at);
    if (cell >= p.n_candidates || (is_present(SCORES) && !(get(SCORES, with_x(at, cell)) > MINUS_INFINITY))) return;
    if (is_present(BLOCKS)) cell = get_index(BLOCKS, uvec4(index % block_len, cell, 0u, 0u));
    if (cell < RESULT.ne.x) put(RESULT, with_x(at, cell), get_repeated(MASK, with_x(at, cell)));
}
