// Sums and maxima over threads. A team is a power of two of neighbours in one subgroup. Every thread of the subgroup,
// or of the group, must call these, and all get the answer.

float team_sum(float value, uint team) {
    UNROLL for (uint reach = 1u; reach < SUBGROUP; reach *= 2u) {
        if (reach < team) value += shuffle_xor(value, reach);
    }
    return value;
}

float team_max(float value, uint team) {
    UNROLL for (uint reach = 1u; reach < SUBGROUP; reach *= 2u) {
        if (reach < team) value = max(value, shuffle_xor(value, reach));
    }
    return value;
}

void publish(float of_subgroup) {
    barrier();
    if (LOCAL % SUBGROUP == 0u) per_subgroup[LOCAL / SUBGROUP] = of_subgroup;
    barrier();
}

float group_sum(float value) {
    value = team_sum(value, SUBGROUP);
    if (THREADS == SUBGROUP) return value;
    publish(value);
    float sum = 0.0f;
    for (uint i = LOCAL % SUBGROUP; i < THREADS / SUBGROUP; i += SUBGROUP) sum += per_subgroup[i];
    return team_sum(sum, SUBGROUP);
}

float group_max(float value) {
    value = team_max(value, SUBGROUP);
    if (THREADS == SUBGROUP) return value;
    publish(value);
    for (uint i = LOCAL % SUBGROUP; i < THREADS / SUBGROUP; i += SUBGROUP) value = max(value, per_subgroup[i]);
    return team_max(value, SUBGROUP);
}

// The sum over the threads before this one.
float group_exclusive_sum(float value) {
    float before = 0.0f;
    UNROLL for (uint reach = 1u; reach < SUBGROUP; reach *= 2u) {
        float other = shuffle_xor(value, reach);
        if ((LOCAL & reach) != 0u) before += other;
        value += other;
    }
    publish(value);
    for (uint i = 0u; i < LOCAL / SUBGROUP; i++) before += per_subgroup[i];
    return before;
}
