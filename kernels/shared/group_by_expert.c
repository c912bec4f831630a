// Sorts the rows of a MUL_MAT_ID's result by expert. Each group counts and lists one expert's rows, and the last group
// those whose id is out of range. BOUNDS gets each expert's start and end in MEMBERS.
#include "reduce.h"
#include "tensor.h"

uint expert_of(uint row) {
    return min(get_index(IDS, uvec4(row % IDS.ne.x, row / IDS.ne.x, 0u, 0u)), p.groups - 1u);
}

void compute() {
    uint rows = IDS.ne.x * IDS.ne.y;
    float earlier = 0.0f;
    float mine = 0.0f;
    for (uint row = LOCAL; row < rows; row += THREADS) {
        uint expert = expert_of(row);
        earlier += expert < GROUP ? 1.0f : 0.0f;
        mine += expert == GROUP ? 1.0f : 0.0f;
    }
    uint start = uint(group_sum(earlier));
    uint next = start + uint(group_exclusive_sum(mine));
    for (uint row = LOCAL; row < rows; row += THREADS) {
        if (expert_of(row) == GROUP) put_index(MEMBERS, uvec4(next++, 0u, 0u, 0u), row);
    }
    if (LOCAL == THREADS - 1u) {
        put_index(BOUNDS, uvec4(0u, GROUP, 0u, 0u), start);
        put_index(BOUNDS, uvec4(1u, GROUP, 0u, 0u), next);
    }
}
