// Tensors of any type and stride. `type` and `is_aligned` are constants, so the tests on them cost nothing.
#include "floats.h"
#include "math.h"
#if defined(DECODERS)
#include "dequantize.h"
#endif

// A dimension of length 1 has stride 0, so it broadcasts.
struct Tensor {
    Address data;
    uvec4 ne;
    uvec4 nb;
    uint type;
    // Rows have no gaps, start on 16 bytes and are a multiple of eight long.
    bool is_aligned;
};

Tensor typed(Operand operand, uint type, bool is_aligned) {
    Tensor tensor;
    tensor.data = operand.data;
    tensor.ne = uvec4(operand.ne0, operand.ne1, operand.ne2, operand.ne3);
    tensor.nb = uvec4(operand.nb0, operand.nb1, operand.nb2, operand.nb3);
    tensor.type = type;
    tensor.is_aligned = is_aligned;
    return tensor;
}

// An absent operand repeats a value of the grids. Lavapipe makes some loads whose branch is not taken, so its address
// cannot be null.
bool is_present(Tensor tensor) {
    return tensor.data != p.grids;
}

bool is_quantized(uint type) {
    return type >= FIRST_QUANTIZED;
}

uint count_of(uvec4 ne) {
    return ne.x * ne.y * ne.z * ne.w;
}

// The coordinates of an element, by its index in row-major order.
uvec4 coords_of(uint index, uvec4 ne) {
    uint row = index / ne.x;
    uint plane = row / ne.y;
    return uvec4(index % ne.x, row % ne.y, plane % ne.z, plane / ne.z);
}

uvec4 coords_of_row(uint row, uvec4 ne) {
    return coords_of(row, uvec4(1u, ne.y, ne.z, ne.w));
}

uvec4 with_x(uvec4 at, uint x) {
    return uvec4(x, at.y, at.z, at.w);
}

Address row_at(Tensor tensor, uvec4 at) {
    return tensor.data + Address(at.y) * tensor.nb.y + Address(at.z) * tensor.nb.z + Address(at.w) * tensor.nb.w;
}

Address address_at(Tensor tensor, uvec4 at) {
    return row_at(tensor, at) + Address(at.x) * tensor.nb.x;
}

float get_in_row(Tensor tensor, Address row, uint x) {
#if defined(DECODERS)
    if (is_quantized(tensor.type)) {
        Run run = decode_run(tensor.type, row, x / 32u, x / 16u % 2u);
        uvec4 codes = run.codes;
        uint word = x % 16u < 8u ? (x % 8u < 4u ? codes.x : codes.y) : x % 8u < 4u ? codes.z : codes.w;
        return values_of(run, word >> (x % 4u * 8u)).x;
    }
#endif
    Address address = row + Address(x) * tensor.nb.x;
    if (tensor.type == F16) return low_f16(load16(address));
    if (tensor.type == BF16) return as_float(load16(address) << 16);
#if defined(USES_F8_E4M3)
    if (tensor.type == F8_E4M3) return from_e4m3(load8(address));
#endif
    uint bits = load32(address);
    return tensor.type == I32 ? float(int(bits)) : as_float(bits);
}

float get(Tensor tensor, uvec4 at) {
    return get_in_row(tensor, row_at(tensor, at), at.x);
}

float get_repeated(Tensor tensor, uvec4 at) {
    return get(tensor, at % tensor.ne);
}

// Of 32 or 64 bits. A negative one comes out too large for any tensor.
uint get_index(Tensor tensor, uvec4 at) {
    return load32(address_at(tensor, at));
}

// ADD_ID. An id of -1 adds nothing.
float add_id_row(Tensor biases, Tensor ids, uvec4 at) {
    uint id = get_index(ids, uvec4(at.y, at.z, 0u, 0u));
    return id < biases.ne.y ? get(biases, uvec4(at.x, id, 0u, 0u)) : 0.0f;
}

void put(Tensor tensor, uvec4 at, float value) {
    Address address = address_at(tensor, at);
    if (tensor.type == F16) {
        store16(address, to_f16(value));
    } else if (tensor.type == BF16) {
        store16(address, to_bf16(value));
#if defined(USES_F8_E4M3)
    } else if (tensor.type == F8_E4M3) {
        store8(address, to_e4m3(value));
#endif
    } else {
        store32(address, tensor.type == I32 ? uint(int(value)) : as_uint(value));
    }
}

void put_index(Tensor tensor, uvec4 at, uint index) {
    store32(address_at(tensor, at), index);
}
