// MoE routing in one kernel: from a token's router logits to the ranked experts and the weights of the top k.
#include "reduce.h"
#include "tensor.h"

struct Experts {
    float keys[THREADS];
};
SHARED(Experts, s);

float softmax_over(bool takes_part, float value) {
    float max_value = group_max(takes_part ? value : MINUS_INFINITY);
    float weight = takes_part ? exp(value - max_value) : 0.0f;
    return weight / group_sum(weight);
}

void compute() {
    uint n_expert = LOGITS.ne.x;
    bool is_expert = LOCAL < n_expert;
    uvec4 at = uvec4(min(LOCAL, n_expert - 1u), GROUP, 0u, 0u);
    float score = get(LOGITS, at);
#if defined(BY_SOFTMAX)
    score = softmax_over(is_expert, score);
#elif defined(BY_SIGMOID)
    score = sigmoid(score);
#endif
    // The sort key. A NaN is ranked too, so that no id is left unwritten.
    float key = is_present(SELECTION_BIAS) ? score + get(SELECTION_BIAS, at) : score;
    key = (as_uint(key) & 0x7fffffffu) > 0x7f800000u ? MINUS_INFINITY : key;
    s.keys[LOCAL] = key;
    barrier();
    uint rank = 0u;
    for (uint other = 0u; other < n_expert; other++) {
        rank += s.keys[other] > key || (s.keys[other] == key && other < LOCAL) ? 1u : 0u;
    }
    if (is_expert) put_index(IDS, with_x(at, rank), LOCAL);

    bool is_chosen = is_expert && rank < WEIGHTS.ne.x;
#if defined(SOFTMAX_OF_CHOSEN)
    score = softmax_over(is_chosen, score);
#endif
#if defined(NORMALIZES)
    score /= clamp(group_sum(is_chosen ? score : 0.0f), p.min_sum, p.max_sum);
#endif
    if (is_chosen) put(WEIGHTS, with_x(at, rank), score * p.scale + p.bias);
}
