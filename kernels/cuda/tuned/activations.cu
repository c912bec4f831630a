// Converts a mul_mat's activations to f16, with a group for each row.
#include "activations.h"

void compute() {
    Address to = ACTIVATIONS.data + Address(GROUP) * (2u * LENGTH);
    float factor = convert_row(GROUP, [&](uint index, uvec4 chunk) { store128(to + 16u * index, chunk); });
    if (LOCAL == 0u) put(FACTORS, uvec4(GROUP, 0u, 0u, 0u), factor);
}
