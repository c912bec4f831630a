// The requests of ggml's RPC protocol, and how to mutate them without losing their framing.
#pragma once

#include <climits>
#include <cstring>
#include <random>

#include "target.h"

enum Command : uint8_t {
    ALLOCATE, GET_ALIGNMENT, GET_MAX_SIZE, GET_BASE, FREE, CLEAR, SET, SET_FROM_CACHE, GET, COPY_TENSOR, COMPUTE, GET_MEMORY,
    INIT_TENSOR, GET_ALLOC_SIZE, HELLO, COUNT_DEVICES, RECOMPUTE, FILL, SET_ROWS, GET_ROWS, JOIN_GROUP, LEAVE_GROUP = 22,
};

// The handle that a client gets first, which is also that buffer's address.
constexpr uint64_t FIRST_BUFFER = 1 << 20;

#pragma pack(push, 1)
struct Description {
    uint64_t id;
    int32_t type;
    uint64_t buffer;
    uint32_t ne[GGML_MAX_DIMS], nb[GGML_MAX_DIMS];
    int32_t op, op_params[16], flags;
    uint64_t src[GGML_MAX_SRC], view_src, view_offs, data;
    char name[GGML_MAX_NAME];
    int32_t use_count;
};
#pragma pack(pop)

template <typename... Fields> Bytes pack(Fields... fields) {
    return (Bytes(reinterpret_cast<const char *>(&fields), sizeof fields) + ...);
}

template <typename Field> Field unpack(const Bytes & bytes, size_t offset) {
    Field field;
    bytes.copy(reinterpret_cast<char *>(&field), sizeof field, offset);
    return field;
}

struct Request {
    uint8_t command;
    Bytes body;

    Bytes bytes() const { return pack(command, uint64_t(body.size())) + body; }
};

struct Conversation {
    std::vector<Request> requests;
    // What follows the last whole request.
    Bytes rest;

    explicit Conversation(const Bytes & bytes = "") {
        size_t at = 0;
        for (uint64_t length; bytes.size() - at >= 9 && (length = unpack<uint64_t>(bytes, at + 1)) <= bytes.size() - at - 9; at += 9 + length) {
            requests.push_back({uint8_t(bytes[at]), bytes.substr(at + 9, length)});
        }
        rest = bytes.substr(at);
    }

    Bytes bytes() const {
        Bytes all;
        for (const Request & request : requests) all += request.bytes();
        return all + rest;
    }
};

#ifdef FUZZING

extern "C" size_t LLVMFuzzerMutate(char * data, size_t size, size_t max_size);

class RequestMutator {
public:
    explicit RequestMutator(unsigned seed) : random(seed) {}

    void mutate(std::vector<Request> & requests) {
        const auto graph = std::find_if(requests.begin(), requests.end(), [](const Request & it) { return it.command == COMPUTE; });
        if (graph != requests.end() && below(4) && change_graph(graph->body)) return;
        const auto chosen = requests.begin() + below(requests.size());
        const size_t size = chosen->body.size();
        switch (below(8)) {
            case 0: requests.erase(chosen); break;
            case 1: requests.insert(requests.begin() + below(requests.size() + 1), Request(*chosen)); break;
            case 2: chosen->command = below(LEAVE_GROUP + 2); break;
            case 3: chosen->body.resize(count(size) % 4096); break;
            default: if (size) LLVMFuzzerMutate(chosen->body.data(), size, size);
        }
    }

private:
    size_t below(size_t bound) { return random() % bound; }

    uint32_t count(uint32_t old) {
        const uint32_t small = below(9), power = 1u << below(32);
        const uint32_t choices[] = {small, small, old + 1, old - 1, old * 2, old / 2, 32 * small, power, power - 1, -small};
        return choices[below(std::size(choices))];
    }

    // A length or a type changes in one tensor or in all that have it, so that the operands may still agree.
    bool change_graph(Bytes & body) {
        const size_t start = body.size() < 16 ? SIZE_MAX : 20 + 8 * size_t(unpack<uint32_t>(body, 12));
        if (start > body.size() || body.size() - start < sizeof(Description)) return false;
        const size_t n_tensors = (body.size() - start) / sizeof(Description), dim = below(GGML_MAX_DIMS);
        Description * const all = reinterpret_cast<Description *>(body.data() + start), & chosen = all[below(n_tensors)], & last = all[n_tensors - 1];
        const auto change = [&, everywhere = below(4)](const auto & edit) {
            for (Description * it = all; it <= &last; it++) {
                if (everywhere || it == &chosen) edit(*it), make_contiguous(*it);
            }
        };
        switch (below(12)) {
            case 0: chosen.nb[dim] = count(chosen.nb[dim]); break;
            case 1: chosen.data = below(2) ? all[below(n_tensors)].data : FIRST_BUFFER + count(chosen.data - FIRST_BUFFER); break;
            case 2: last.src[below(7)] = below(4) ? all[below(n_tensors)].id : 0; break;
            case 3: last.op = below(GGML_OP_COUNT); break;
            case 4: case 5: case 6: {
                const size_t at = below(below(2) ? 4 : 16);
                last.op_params[at] = count(last.op_params[at]);
                break;
            }
            case 7: change([old = chosen.type, type = below(GGML_TYPE_COUNT)](Description & it) { if (it.type == old) it.type = type; }); break;
            default: change([old = chosen.ne[dim], length = count(chosen.ne[dim]), dim](Description & it) {
                for (size_t at = 0; at < GGML_MAX_DIMS; at++) {
                    if (it.ne[at] == old && (old > 1 || at == dim)) it.ne[at] = length;
                }
            });
        }
        return true;
    }

    static void make_contiguous(Description & tensor) {
        const ggml_type type = ggml_type(tensor.type);
        if (tensor.type < 0 || tensor.type >= GGML_TYPE_COUNT || ggml_blck_size(type) == 0) return;
        tensor.nb[0] = ggml_type_size(type), tensor.nb[1] = tensor.ne[0] / ggml_blck_size(type) * tensor.nb[0];
        tensor.nb[2] = tensor.nb[1] * tensor.ne[1], tensor.nb[3] = tensor.nb[2] * tensor.ne[2];
    }

    std::minstd_rand random;
};

extern "C" size_t LLVMFuzzerCustomMutator(char * data, size_t size, size_t max_size, unsigned seed) {
    Conversation conversation(Bytes(data, size));
    if (conversation.requests.empty() || seed % 32 == 0) return LLVMFuzzerMutate(data, size, max_size);
    conversation.rest.clear();
    RequestMutator(seed).mutate(conversation.requests);
    const Bytes mutated = conversation.bytes();
    return mutated.size() <= max_size ? mutated.copy(data, max_size) : size;
}

#endif
