// The gated delta net in chunks of 16 tokens. Let S be a head's state before a chunk, and g[t] the logarithm of its
// decay from there up to token t. The update that token t makes is the outer product of d[t] and k[t], where
//
//     d[t] = the sum over u of SOLVE[t][u] (v[u] - exp(g[u]) S k[u])
//   out[t] = exp(g[t]) S q[t] + the sum over u of ATTEND[t][u] d[u]
//
// Neither table depends on S, so delta_tables.cu makes those of all chunks at once. TABLES has, for each chunk, head and
// sequence, both tables and then g.
#include "warp.h"

#define CHUNK 16u
#define SOLVE_AT 0u
#define ATTEND_AT (CHUNK * CHUNK)
#define LOG_DECAYS_AT (2u * CHUNK * CHUNK)
#define TABLE_FLOATS (LOG_DECAYS_AT + CHUNK)

// The row of the queries or keys for a head of the values. A token past the last gives the last.
Address row_for(Tensor tensor, uint head, uint token, uint seq) {
    return row_at(tensor, uvec4(0u, head % tensor.ne.y, min(token, tensor.ne.z - 1u), seq / (TABLES.ne.w / tensor.ne.w)));
}
