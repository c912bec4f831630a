// The exports that Rust cannot write: variadic functions, and those with C++ names.

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

struct ggml_tensor;
struct gguf_context;
enum gguf_type : unsigned;

extern "C" {
ggml_tensor * ggml_set_name(ggml_tensor * tensor, const char * name);

// Defined in ../src/shim.rs.
[[noreturn]] void guanaco_abort(const char * file, int line, const char * message);
void guanaco_log(int level, const char * text);
size_t guanaco_gguf_type_size(gguf_type type);
void guanaco_gguf_write(const gguf_context * file, bool only_meta, void (*append)(void *, const int8_t *, size_t), void * to);
}

static std::string format_text(const char * format, va_list arguments) {
    va_list copy;
    va_copy(copy, arguments);
    const int length = vsnprintf(nullptr, 0, format, copy);
    va_end(copy);
    std::string text(length > 0 ? length : 0, '\0');
    vsnprintf(text.data(), text.size() + 1, format, arguments);
    return text;
}

extern "C" [[noreturn]] void ggml_abort(const char * file, int line, const char * format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const std::string message = format_text(format, arguments);
    va_end(arguments);
    fflush(stdout);
    guanaco_abort(file, line, message.c_str());
}

extern "C" void ggml_log_internal(int level, const char * format, ...) {
    if (!format) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    const std::string text = format_text(format, arguments);
    va_end(arguments);
    guanaco_log(level, text.c_str());
}

extern "C" ggml_tensor * ggml_format_name(ggml_tensor * tensor, const char * format, ...) {
    char name[64];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    return ggml_set_name(tensor, name);
}

size_t gguf_type_size(gguf_type type) {
    return guanaco_gguf_type_size(type);
}

void gguf_write_to_buf(const gguf_context * file, std::vector<int8_t> & bytes, bool only_meta) {
    const auto append = [](void * to, const int8_t * more, size_t size) noexcept {
        auto & bytes = *static_cast<std::vector<int8_t> *>(to);
        bytes.insert(bytes.end(), more, more + size);
    };
    guanaco_gguf_write(file, only_meta, append, &bytes);
}
