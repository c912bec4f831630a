// Floats narrower than 32 bits. All round to the nearest, with ties to even, which not every GPU's own conversion does.

uint to_f16(float value) {
    uint bits = as_uint(value) & 0x7fffffffu;
    uint normal = (bits - 0x38000000u + 0xfffu + ((bits >> 13) & 1u)) >> 13;
    // At 0.5, an f32's ulp is that of a subnormal f16.
    uint subnormal = as_uint(as_float(bits) + 0.5f) - 0x3f000000u;
    uint magnitude = bits > 0x7f800000u ? 0x7e00u : bits < 0x38800000u ? subnormal : min(normal, 0x7c00u);
    return magnitude | ((as_uint(value) >> 16) & 0x8000u);
}

uint to_bf16(float value) {
    uint bits = as_uint(value);
    return (bits & 0x7fffffffu) > 0x7f800000u ? (bits >> 16) | 0x40u : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
}

// Reads the code of NaN as any other.
float e4m3_magnitude(uint code) {
    uint bits = code & 0x7fu;
    return bits < 8u ? float(bits) / 512.0f : as_float((bits + 0x3c0u) << 20);
}

float from_e4m3(uint code) {
    return as_float((code & 0x7fu) == 0x7fu ? 0x7fc00000u : as_uint(e4m3_magnitude(code)) | ((code & 0x80u) << 24));
}

uint to_e4m3(float value) {
    uint bits = min(as_uint(value) & 0x7fffffffu, 0x43e00000u);
    uint normal = ((bits + 0x7ffffu + ((bits >> 20) & 1u)) >> 20) - 0x3c0u;
    uint subnormal = as_uint(as_float(bits) + 16384.0f) - 0x46800000u;
    uint code = (bits < 0x3c800000u ? subnormal : normal) | ((as_uint(value) >> 24) & 0x80u);
    return (as_uint(value) & 0x7fffffffu) > 0x7f800000u ? 0x7fu : code;
}

vec4 as_floats(uvec4 bits) {
    return vec4(as_float(bits.x), as_float(bits.y), as_float(bits.z), as_float(bits.w));
}

uvec4 as_uints(vec4 values) {
    return uvec4(as_uint(values.x), as_uint(values.y), as_uint(values.z), as_uint(values.w));
}
