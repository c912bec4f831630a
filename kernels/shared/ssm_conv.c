// SSM_CONV. The input is [token, channel, sequence], and the result [channel, token, sequence].
#include "tensor.h"

float value_at(uvec4 at) {
    float sum = 0.0f;
    for (uint tap = 0u; tap < WEIGHTS.ne.x; tap++) {
        sum += get(INPUT, uvec4(at.y + tap, at.x, at.z, 0u)) * get(WEIGHTS, uvec4(tap, at.x, 0u, 0u));
    }
    return sum;
}

#include "each_element.h"
