// The try block and the throw expression that Rust lacks.

#include <exception>
#include <new>
#include <stdexcept>

extern "C" void guanaco_try(void (*body)(void *), void (*caught)(void *, const char *, bool), void * state) {
    try {
        body(state);
    } catch (const std::bad_alloc & exception) {
        caught(state, exception.what(), true);
    } catch (const std::exception & exception) {
        caught(state, exception.what(), false);
    } catch (...) {
        // What is not a C++ exception, such as the unwinding of pthread_exit, must go on.
        if (!std::current_exception()) {
            throw;
        }
        caught(state, "it is not a std::exception", false);
    }
}

extern "C" void guanaco_rethrow(void (*body)(void *), void * state) {
    try {
        body(state);
    } catch (...) {
        throw;
    }
}

extern "C" [[noreturn]] void guanaco_throw(const char * message) {
    throw std::runtime_error(message);
}
