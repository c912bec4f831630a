// Each thread of a group is a fiber. A subgroup runs as far as it can before the next starts, and their order
// alternates from group to group, so a missing barrier gives a wrong result.
#undef _FORTIFY_SOURCE  // It forbids jumps between stacks.
#include "fibers.h"
#include "thread.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <vector>

using Clock = std::chrono::steady_clock;

struct EmulatedKernel {
    std::string path, options;
    decltype(&run_thread) run;
    decltype(&start_group) start;
    unsigned subgroup;
    bool is_optimized = false;
    Clock::duration spent{};
};

namespace {

constexpr unsigned MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 128 << 10;
// Most kernels run for less time than it takes to optimize them. The results are the same either way.
constexpr auto WORTH_OPTIMIZING = std::chrono::milliseconds(150);
// Why a thread has stopped, unless it is at an exchange. Then it is the size of its value.
constexpr unsigned AT_THE_END = 1000, AT_A_BARRIER = 1001;

struct Fiber {
    jmp_buf registers;
    unsigned reason;
    bool exists;
} fibers[MAX_THREADS];

jmp_buf scheduler;
Thread current;
// Two, since a thread stores its next value while others still read the last ones.
LaneValues lane_values[2];
unsigned n_exchanges;
const EmulatedKernel * running;
const void * arguments;

[[noreturn]] void fail(const char * fault) {
    fprintf(stderr, "%s: %s\n", running->path.c_str(), fault);
    abort();
}

void stop(unsigned reason) {
    Fiber & fiber = fibers[current.local.x];
    fiber.reason = reason;
    if (!_setjmp(fiber.registers)) _longjmp(scheduler, 1);
}

const LaneValues * exchange(const void * value, unsigned size) {
    LaneValues * all = &lane_values[n_exchanges % 2];
    memcpy(all->of_lane[current.local.x % running->subgroup], value, size);
    stop(size);
    return all;
}

void live() {
    for (;; stop(AT_THE_END)) running->run(arguments);
}

// ucontext only starts a fiber, as its switches are system calls.
[[gnu::noinline]] unsigned resume(unsigned local) {
    Fiber & fiber = fibers[current.local.x = local];
    if (_setjmp(scheduler)) return fiber.reason;
    if (fiber.exists) _longjmp(fiber.registers, 1);
    fiber.exists = true;
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = malloc(start.uc_stack.ss_size = STACK_BYTES);
    makecontext(&start, live, 0);
    setcontext(&start);
    fail("a fiber does not start");
}

unsigned run_subgroup(unsigned first) {
    for (;; n_exchanges++) {
        const unsigned reason = resume(first);
        for (unsigned lane = 1; lane < running->subgroup; lane++) {
            if (resume(first + lane) != reason) fail("the threads of a subgroup diverge");
        }
        if (reason >= AT_THE_END) return reason;
    }
}

void run_group(unsigned threads, bool is_backwards) {
    const unsigned subgroup = running->subgroup;
    running->start();
    for (unsigned waiting = 1; waiting > 0;) {
        waiting = 0;
        for (unsigned first = 0; first < threads; first += subgroup) {
            waiting += subgroup * (run_subgroup(is_backwards ? threads - subgroup - first : first) == AT_A_BARRIER);
        }
        if (waiting % threads != 0) fail("some threads do not reach a barrier");
    }
}

// Other threads and processes may make the same file.
std::string draft_of(const std::string & path) {
    return path + "." + std::to_string(gettid());
}

// What a GPU would fault on or do in its own way traps: a misaligned load, an index outside an array, a long shift.
bool load(EmulatedKernel & kernel, bool is_optimized) {
    const std::string library = kernel.path + (is_optimized ? ".fast.so" : ".so"), draft = draft_of(library);
    if (!std::filesystem::exists(library)) {
        const std::string command =
            "${CXX:-c++} -std=c++17 -pipe -shared -fPIC -nostdlib -Wl,-Bsymbolic -fvisibility-inlines-hidden -fno-exceptions "
            "-march=native -ffp-contract=off -fno-strict-aliasing -fno-math-errno -fno-builtin -Wno-attributes "
            "-fsanitize=alignment,bounds,shift-exponent,integer-divide-by-zero -fsanitize-undefined-trap-on-error "
            "-I \"$EMULATOR_SOURCES\" -include common.h " +
            kernel.options + (is_optimized ? " -O1" : " -O0") + " -x c++ '" + kernel.path + "' -o '" + draft + "'";
        if (system(command.c_str()) != 0) return false;
        std::filesystem::rename(draft, library);
    }
    void * code = dlopen(library.c_str(), RTLD_NOW);
    if (!code) return fprintf(stderr, "%s\n", dlerror()), false;
    *static_cast<const Thread **>(dlsym(code, "this_thread")) = &current;
    kernel.run = reinterpret_cast<decltype(kernel.run)>(dlsym(code, "run_thread"));
    kernel.start = reinterpret_cast<decltype(kernel.start)>(dlsym(code, "start_group"));
    kernel.subgroup = *static_cast<const unsigned *>(dlsym(code, "subgroup_size"));
    kernel.is_optimized = is_optimized;
    return true;
}

}

EmulatedKernel * emulator_kernel(const char * source, const char * options) {
    // In C++ the same word cannot mark both a pointer's target and a variable that the group shares.
    std::string text = source + std::string("DEFINE_RUN_THREAD\n");
    const std::string word = "\n    threadgroup ";
    for (size_t at = text.rfind("kernel void entry"); (at = text.find(word, at)) != std::string::npos;) {
        text.replace(at, word.size(), "\n    GROUP_VARIABLE ");
    }
    const std::string path = getenv("EMULATOR_CACHE") + ("/" + std::to_string(std::hash<std::string>()(options + text)));
    std::ofstream(draft_of(path)) << text;
    std::filesystem::rename(draft_of(path), path);
    auto * kernel = new EmulatedKernel{path, options};
    return load(*kernel, std::filesystem::exists(path + ".fast.so")) ? kernel : nullptr;
}

void emulator_launch(EmulatedKernel * kernel, const unsigned grid[2], unsigned threads, unsigned dynamic_shared_bytes,
                     const void * parameters) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    running = kernel, arguments = parameters;
    if (threads > MAX_THREADS || threads % running->subgroup != 0 || grid[0] * grid[1] == 0) fail("no GPU takes this launch");
    std::vector<unsigned char> dynamic_shared(dynamic_shared_bytes);
    current = {{grid[0], grid[1]}, {}, {}, [] { stop(AT_A_BARRIER); }, exchange, dynamic_shared.data()};
    for (unsigned group = 0; group < grid[0] * grid[1]; group++) {
        if (!kernel->is_optimized && kernel->spent > WORTH_OPTIMIZING && !load(*kernel, true)) fail("it is not optimized");
        const auto start = Clock::now();
        current.group = {group % grid[0], group / grid[0]};
        dynamic_shared.assign(dynamic_shared_bytes, 0xff);
        run_group(threads, group % 2);
        kernel->spent += Clock::now() - start;
    }
}
