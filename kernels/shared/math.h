// Functions of floats. Shading languages lack some of these, and promise too little of the others.

#define MINUS_INFINITY as_float(0xff800000u)
#define LOWEST_FLOAT -3.40282347e38f

float exp_minus_one(float x) {
    float series = 1.0f / 6.0f + x * (1.0f / 24.0f + x * (1.0f / 120.0f + x / 720.0f));
    return abs(x) < 0.25f ? x * (1.0f + x * (0.5f + x * series)) : exp(x) - 1.0f;
}

// x * sigmoid(gate). Vulkan's division is loose for divisors near the largest float.
float gated(float x, float gate) {
    return gate < -80.0f ? 0.0f : x / (1.0f + exp(-gate));
}

float sigmoid(float x) {
    return gated(1.0f, x);
}

float hard_sigmoid(float x) {
    return clamp((x + 3.0f) / 6.0f, 0.0f, 1.0f);
}

float exact_tanh(float x) {
    float falling = exp_minus_one(-2.0f * abs(x));
    return (x < 0.0f ? falling : -falling) / (falling + 2.0f);
}

float softplus(float x) {
    float rise = exp(min(x, 20.0f));
    return x > 20.0f ? x : rise < 0.01f ? rise * (1.0f - rise * (0.5f - rise / 3.0f)) : log(1.0f + rise);
}

float silu(float x) {
    return gated(x, x);
}

float gelu(float x) {
    return gated(x, 1.5957692f * x * (1.0f + 0.044715f * x * x));
}

float gelu_quick(float x) {
    return gated(x, 1.702f * x);
}

// With erf by Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
float gelu_erf(float x) {
    float z = abs(x) * 0.70710678f;
    float t = 1.0f / (1.0f + 0.3275911f * z);
    float series = 0.2548296f + t * (-0.28449674f + t * (1.4214137f + t * (-1.453152f + t * 1.0614054f)));
    float tail = 0.5f * t * series * exp(-z * z);
    return x * (x < 0.0f ? tail : 1.0f - tail);
}

float round_away(float x) {
    float whole = trunc(x);
    return abs(x - whole) < 0.5f ? whole : whole + (x < 0.0f ? -1.0f : 1.0f);
}

struct SinCos {
    float sine;
    float cosine;
};

// The built-in functions need be accurate only from -pi to pi.
SinCos sin_cos(float angle) {
    float quarters = floor(angle * 0.63661977f + 0.5f);
    float rest = fma(quarters, -7.5497899e-8f, fma(quarters, -4.8375130e-4f, fma(quarters, -1.5703125f, angle)));
    float x = rest * rest;
    float sine = rest * (1.0f + x * (-1.0f / 6.0f + x * (1.0f / 120.0f + x * (-1.0f / 5040.0f + x / 362880.0f))));
    float cosine = 1.0f + x * (-0.5f + x * (1.0f / 24.0f + x * (-1.0f / 720.0f + x / 40320.0f)));
    uint quarter = uint(int(quarters));
    float side = (quarter & 2u) == 0u ? 1.0f : -1.0f;
    SinCos rotation;
    rotation.sine = side * ((quarter & 1u) == 0u ? sine : cosine);
    rotation.cosine = side * ((quarter & 1u) == 0u ? cosine : -sine);
    return rotation;
}

// What a head multiplies the mask by: 1 without ALiBi.
float alibi_slope(float max_bias, uint head, uint heads) {
    if (max_bias <= 0.0f) return 1.0f;
    uint regular = 1u;
    while (2u * regular <= heads) regular *= 2u;
    float steps = head < regular ? float(head) + 1.0f : float(head - regular) + 0.5f;
    return exp2(-max_bias * steps / float(regular));
}

uint divide_up(uint count, uint size) {
    return (count + size - 1u) / size;
}
