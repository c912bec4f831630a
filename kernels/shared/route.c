// All of expert routing, from a token's logits to the experts in order and the weights of the first ones.
#include "reduce.h"
#include "tensor.h"

struct Experts {
    float merits[THREADS];
};
SHARED(Experts, s);

float softmax_over(bool takes_part, float value) {
    float highest = group_max(takes_part ? value : MINUS_INFINITY);
    float weight = takes_part ? exp(value - highest) : 0.0f;
    return weight / group_sum(weight);
}

void compute() {
    uint count = LOGITS.ne.x;
    bool is_expert = LOCAL < count;
    uvec4 at = uvec4(min(LOCAL, count - 1u), GROUP, 0u, 0u);
    float score = get(LOGITS, at);
#if defined(BY_SOFTMAX)
    score = softmax_over(is_expert, score);
#elif defined(BY_SIGMOID)
    score = sigmoid(score);
#endif
    // A NaN is given a place too, so that no id is left unwritten.
    float merit = is_present(PREFERENCE) ? score + get(PREFERENCE, at) : score;
    merit = (as_uint(merit) & 0x7fffffffu) > 0x7f800000u ? MINUS_INFINITY : merit;
    s.merits[LOCAL] = merit;
    barrier();
    uint rank = 0u;
    for (uint other = 0u; other < count; other++) {
        rank += s.merits[other] > merit || (s.merits[other] == merit && other < LOCAL) ? 1u : 0u;
    }
    if (is_expert) put_index(IDS, with_x(at, rank), LOCAL);

    bool is_chosen = is_expert && rank < WEIGHTS.ne.x;
#if defined(SOFTMAX_OF_CHOSEN)
    score = softmax_over(is_chosen, score);
#endif
#if defined(NORMALIZES)
    score /= clamp(group_sum(is_chosen ? score : 0.0f), p.least_sum, p.greatest_sum);
#endif
    if (is_chosen) put(WEIGHTS, with_x(at, rank), score * p.scale + p.offset);
}
