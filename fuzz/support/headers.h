// Mutates a GGUF header as a whole: a value, a key or a tensor at a time. Changing its bytes would rarely leave it
// well-formed enough to reach a model or a tokenizer.
#pragma once

#include <climits>
#include <iterator>
#include <random>

#include "target.h"

struct TensorEntry {
    std::string name;
    ggml_type type;
    std::vector<int64_t> shape;
};

// Lists a tensor in a header, without data.
inline void list_tensor(const Metadata & file, const TensorEntry & entry) {
    const std::unique_ptr<ggml_context, void (*)(ggml_context *)> arena(ggml_init({ggml_tensor_overhead(), nullptr, true}), ggml_free);
    gguf_add_tensor(file.get(), ggml_set_name(ggml_new_tensor(arena.get(), entry.type, GGML_MAX_DIMS, entry.shape.data()), entry.name.c_str()));
}

#ifdef FUZZING

extern "C" size_t LLVMFuzzerMutate(char * data, size_t size, size_t max_size);
// libggml exports this, but no public header has it.
size_t gguf_type_size(gguf_type type);

class HeaderMutator {
public:
    HeaderMutator(Metadata file, unsigned seed) : file(std::move(file)), random(seed) {}

    Bytes mutated() {
        const int64_t n_keys = gguf_get_n_kv(file.get());
        const size_t choice = below(10);
        if (choice == 0 || choice == 1 || n_keys == 0) {
            add_key();
        } else if (choice == 2 && gguf_get_n_tensors(file.get()) > 0) {
            change_tensors();
        } else if (const int64_t key = below(n_keys); choice == 3) {
            gguf_remove_key(file.get(), std::string(gguf_get_key(file.get(), key)).c_str());
        } else {
            change_value(key);
        }
        return header_bytes(file);
    }

private:
    size_t below(size_t bound) { return random() % bound; }

    template <typename T> T one_of(std::initializer_list<T> choices) { return choices.begin()[below(choices.size())]; }

    uint32_t count(uint32_t old) {
        const uint32_t small = below(9), power = 1u << below(32);
        return one_of({small, small, small, old + 1, old - 1, old * 2, old / 2, 32 * small, power, power - 1, UINT_MAX});
    }

    Bytes bytes(Bytes old) {
        const size_t size = old.size();
        old.resize(size + 32);
        old.resize(LLVMFuzzerMutate(old.data(), size, old.size()));
        return old;
    }

    // The names that the sources ask for, which fuzz/run has listed in the file `keys`.
    void add_key() {
        static const std::vector<std::string> names = [] {
            std::istringstream list(read_file("keys"));
            return std::vector<std::string>(std::istream_iterator<std::string>(list), {});
        }();
        std::string name = names[below(names.size())];
        const int64_t architecture = gguf_find_key(file.get(), "general.architecture");
        if (name.rfind("tokenizer.", 0) != 0 && architecture >= 0 && gguf_get_kv_type(file.get(), architecture) == GGUF_TYPE_STRING) {
            name = gguf_get_val_str(file.get(), architecture) + ("." + name);
        }
        const uint32_t list[] = {count(1), count(1), count(1), count(1)};
        switch (below(8)) {
            case 0: return gguf_set_val_bool(file.get(), name.c_str(), below(2));
            case 1: return gguf_set_val_f32(file.get(), name.c_str(), number());
            case 2: return gguf_set_val_str(file.get(), name.c_str(), one_of({"yarn", "longrope", "none", "first", "gelu", ""}));
            case 3: return gguf_set_arr_data(file.get(), name.c_str(), GGUF_TYPE_INT32, list, one_of({0, 1, 3, 3, 4}));
            default: return gguf_set_val_u32(file.get(), name.c_str(), count(2));
        }
    }

    float number() { return one_of<float>({0, 1, -1, 0.5, 1e-30, 1e30, INFINITY, NAN}); }

    void change_value(int64_t key) {
        gguf_context * header = file.get();
        const std::string name = gguf_get_key(header, key);
        if (name == GGUF_KEY_GENERAL_ALIGNMENT) return;
        switch (gguf_get_kv_type(header, key)) {
            case GGUF_TYPE_UINT32: {
                const uint32_t old = gguf_get_val_u32(header, key);
                if (below(8)) return gguf_set_val_u32(header, name.c_str(), count(old));
                // One value for each layer.
                std::vector<uint32_t> values(N_LAYER, old);
                values[below(N_LAYER)] = count(old);
                return gguf_set_arr_data(header, name.c_str(), GGUF_TYPE_UINT32, values.data(), values.size());
            }
            case GGUF_TYPE_FLOAT32: return gguf_set_val_f32(header, name.c_str(), number());
            case GGUF_TYPE_BOOL: return gguf_set_val_bool(header, name.c_str(), !gguf_get_val_bool(header, key));
            case GGUF_TYPE_STRING: return gguf_set_val_str(header, name.c_str(), bytes(gguf_get_val_str(header, key)).c_str());
            case GGUF_TYPE_ARRAY: return gguf_get_arr_type(header, key) == GGUF_TYPE_STRING ? change_strings(name, key) : change_array(name, key);
            default: return gguf_set_val_u32(header, name.c_str(), count(1));
        }
    }

    void change_array(const std::string & name, int64_t key) {
        const gguf_type type = gguf_get_arr_type(file.get(), key);
        const size_t length = gguf_get_arr_n(file.get(), key), size = gguf_type_size(type);
        Bytes data = length ? Bytes(static_cast<const char *>(gguf_get_arr_data(file.get(), key)), length * size) : "";
        if (size == 4 && length && below(4)) {
            uint32_t & element = reinterpret_cast<uint32_t *>(data.data())[below(length)];
            element = count(element);
        } else {
            data = bytes(data);
        }
        gguf_set_arr_data(file.get(), name.c_str(), type, data.data(), data.size() / size);
    }

    void change_strings(const std::string & name, int64_t key) {
        std::vector<std::string> texts;
        for (size_t at = 0; at < gguf_get_arr_n(file.get(), key); at++) texts.push_back(gguf_get_arr_str(file.get(), key, at));
        if (texts.empty() || !below(16)) texts.resize(below(texts.size() + 2) + 1);
        std::string & text = texts[below(texts.size())];
        text = below(4) ? bytes(text) : texts[below(texts.size())] + texts[below(texts.size())];
        set_strings(file, name.c_str(), texts);
    }

    // Drops, reshapes or retypes one tensor: in its layer alone, or in all.
    void change_tensors() {
        const int64_t n_tensors = gguf_get_n_tensors(file.get());
        const auto kind = [&, everywhere = below(2)](const std::string & name) {
            return everywhere && name.rfind("blk.", 0) == 0 ? name.substr(name.find('.', 4) + 1) : name;
        };
        const std::string chosen = kind(gguf_get_tensor_name(file.get(), below(n_tensors)));
        const size_t change = below(4), axis = below(3);
        const ggml_type type = one_of({GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q4_0, GGML_TYPE_Q8_0, GGML_TYPE_I8, GGML_TYPE_I32, GGML_TYPE_F64});
        Metadata changed(gguf_init_empty(), gguf_free);
        gguf_set_kv(changed.get(), file.get());
        for (int64_t at = 0; at < n_tensors; at++) {
            const int64_t * shape = gguf_get_tensor_ne(file.get(), at);
            TensorEntry entry{gguf_get_tensor_name(file.get(), at), gguf_get_tensor_type(file.get(), at), {shape, shape + GGML_MAX_DIMS}};
            if (kind(entry.name) == chosen) {
                if (change < 2) continue;
                if (change == 2) entry.type = type;
                if (change == 3) entry.shape[axis] = count(entry.shape[axis]) % 1024;
            }
            const bool small = std::all_of(entry.shape.begin(), entry.shape.end(), [](int64_t length) { return length < 1 << 14; });
            if (small && entry.shape[0] % ggml_blck_size(entry.type) == 0) list_tensor(changed, entry);
        }
        file = std::move(changed);
    }

    Metadata file;
    std::minstd_rand random;
};

extern "C" size_t LLVMFuzzerCustomMutator(char * data, size_t size, size_t max_size, unsigned seed) {
    Metadata file = parse_header(Bytes(data, size));
    if (!file || gguf_get_alignment(file.get()) != GGUF_DEFAULT_ALIGNMENT) return LLVMFuzzerMutate(data, size, max_size);
    const Bytes mutated = HeaderMutator(std::move(file), seed).mutated();
    return mutated.size() <= max_size ? mutated.copy(data, max_size) : size;
}

#endif
