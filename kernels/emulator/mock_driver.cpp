// A stand-in for libcuda with two devices, of the compute capability that MOCK_CUDA_CAPABILITY gives. It keeps only the
// promises of NVIDIA's manual: work is done as late as possible, and a graph's nodes in any order that its edges allow.
// A call that the manual forbids ends the process.
//
// Variables make it faulty, for the kernels whose text has MOCK_CUDA_FAULTY in it. They are compiled with MOCK_CUDA_NEW
// in place of MOCK_CUDA_OLD, or if those are not set, launching one loses its device.
//
// Its clock is made up. A launch that is timed computes nothing, and takes 1 microsecond if its kernel is a tuned one,
// 10 if not, and 1000 if its text has MOCK_CUDA_SLOW in it.
#include "mock_driver.h"
#include "fibers.h"

#include <sys/mman.h>

#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#define LOCKED const std::lock_guard lock(mutex)
#define IN_A_CONTEXT LOCKED; DEMAND(!contexts.empty())

namespace {

constexpr int N_DEVICES = 2, OUT_OF_MEMORY = 2, ILLEGAL_ADDRESS = 700, ALREADY_REGISTERED = 712;
constexpr size_t DEVICE_BYTES = size_t(4) << 30, PAGE = 64 << 10;

int setting(const char * variable, int usual) {
    return getenv(variable) ? atoi(getenv(variable)) : usual;
}

// What a kernel may opt in to.
int max_shared_bytes() {
    return (setting("MOCK_CUDA_CAPABILITY", 0) == 90 ? 227 : 99) << 10;
}

struct Context {
    bool is_lost = false;
} devices[N_DEVICES];
std::mutex mutex;

// Tests free their backends as the process ends, so these are never destroyed.
thread_local auto & contexts = *new std::vector<Context *>;
auto & ranges = *new std::map<char *, size_t>;

bool is_known(char * start, size_t size) {
    auto after = ranges.upper_bound(start);
    return after != ranges.begin() && start + size <= std::prev(after)->first + std::prev(after)->second;
}

// Fresh memory holds NaNs, and a page that faults follows it.
int allocate(char ** start, size_t size) {
    if (size > DEVICE_BYTES) return OUT_OF_MEMORY;
    const size_t padded = (size + 255) / 256 * 256, whole = (size + PAGE - 1) / PAGE * PAGE;
    char * pages = static_cast<char *>(mmap(nullptr, whole + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (pages == MAP_FAILED || mprotect(pages, whole, PROT_READ | PROT_WRITE) != 0) return OUT_OF_MEMORY;
    ranges[*start = static_cast<char *>(memset(pages + whole - padded, 0xff, size))] = size;
    return 0;
}

int release(char * start) {
    DEMAND(ranges.count(start));
    const size_t size = ranges.extract(start).mapped(), whole = (size + PAGE - 1) / PAGE * PAGE;
    return munmap(start + (size + 255) / 256 * 256 - whole, whole + PAGE);
}

float microseconds;
bool is_timing;
// How often each kernel has run, by its text.
auto & launches = *new std::map<std::string, int>;

// It makes a stream's step of what a launch computes.
using Launcher = std::function<std::function<void()>(std::function<void()>)>;

Launcher launcher_for(const std::string & text) {
    const char * slow = getenv("MOCK_CUDA_SLOW");
    const float cost = slow && text.find(slow) != text.npos ? 1000 : text.find("#define IS_TUNED") != text.npos ? 1 : 10;
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    return [cost, count = &launches[text]](std::function<void()> work) {
        return [=] {
            microseconds += cost;
            if (!is_timing) work(), ++*count;
        };
    };
}

struct Work {
    std::deque<std::function<void()>> waiting;
    size_t done = 0;
};

struct Stream {
    Context * context;
    std::shared_ptr<Work> work = std::make_shared<Work>();

    int add(std::function<void()> step) {
        DEMAND(context == contexts.back());
        return work->waiting.push_back(step), 0;
    }
};

struct Event {
    Context * context;
    // Absent if its timing is disabled. Such events come in pairs.
    std::shared_ptr<float> time;
    std::shared_ptr<Work> work;
    size_t steps = 0;

    void operator()() const {
        while (work && work->done < steps) {
            work->waiting.front()();
            work->waiting.pop_front(), work->done++;
        }
    }
};

struct Function {
    Context * context;
    EmulatedKernel * kernel;
    size_t parameter_bytes;
    bool loses_the_device;
    Launcher launcher;
    unsigned max_dynamic_shared_bytes = 48 << 10;
};

// CUDA_KERNEL_NODE_PARAMS.
struct Launch {
    Function * function;
    unsigned grid[3], block[3], shared_bytes;
    void ** arguments, ** extra;

    std::function<void()> step() const {
        DEMAND(function->context == contexts.back() && !extra && function->parameter_bytes <= 4096);
        DEMAND(grid[1] <= 65535 && grid[2] == 1 && block[1] * block[2] == 1);
        DEMAND(shared_bytes <= function->max_dynamic_shared_bytes);
        const char * first = static_cast<char *>(arguments[0]);
        return function->launcher([*this, parameters = std::vector(first, first + function->parameter_bytes)] {
            function->context->is_lost |= function->loses_the_device;
            emulator_launch(function->kernel, grid, block[0], shared_bytes, parameters.data());
        });
    }
};

// A node's handle is its index plus one.
struct Graph {
    std::vector<std::pair<std::function<void()>, std::vector<size_t>>> nodes;

    int add(size_t * node, std::function<void()> step, const size_t * after, size_t count) {
        DEMAND((count == 0) == (after == nullptr));
        nodes.push_back({step, {after, after + count}});
        return *node = nodes.size(), 0;
    }

    void queue(size_t node, Stream & stream, std::vector<bool> & is_queued) const {
        if (is_queued[node - 1]) return;
        is_queued[node - 1] = true;
        const auto & [step, after] = nodes[node - 1];
        for (size_t left = after.size(); left > 0; left--) queue(after[left - 1], stream, is_queued);
        stream.add(step);
    }
};

}

int queue_library_call(void * stream, const char * text, std::function<void()> work) {
    IN_A_CONTEXT;
    return static_cast<Stream *>(stream)->add(launcher_for(text)(work));
}

extern "C" {

// For the tests, which check which kernels have run.
int mock_launches_with(const char * words) {
    int count = 0;
    for (const auto & [text, n_launches] : launches) count += text.find(words) != text.npos ? n_launches : 0;
    return count;
}

// For the tests, which check that a graph is replayed in one launch.
int mock_graph_launches;

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int * version) { return *version = setting("MOCK_CUDA_VERSION", 13000), 0; }
int cuGetErrorString(int, const char ** text) { return *text = "the mock refuses", 0; }
int cuDeviceGetCount(int * count) { return *count = N_DEVICES, 0; }
int cuDeviceGet(int * device, int index) { return *device = index, 0; }
int cuDeviceGetName(char * name, int len, int device) { return snprintf(name, len, "%s %d", getenv("MOCK_CUDA_NAME") ?: "Mock GPU", device), 0; }
int cuDeviceGetPCIBusId(char * id, int len, int device) { return snprintf(id, len, "0000:0%X:00.0", 10 + device), 0; }
int cuDeviceTotalMem_v2(size_t * bytes, int) { return *bytes = DEVICE_BYTES, 0; }

int cuDeviceGetAttribute(int * value, int attribute, int) {
    constexpr int CORES = 16, INTEGRATED = 18, L2_BYTES = 38, MAJOR = 75, MINOR = 76, SHARED_BYTES = 97;
    const int capability = setting("MOCK_CUDA_CAPABILITY", 0);
    const std::map<int, int> values{{CORES, setting("MOCK_CUDA_CORES", 16)}, {INTEGRATED, setting("MOCK_CUDA_INTEGRATED", 0)},
                                    {L2_BYTES, 4096}, {MAJOR, capability / 10}, {MINOR, capability % 10}, {SHARED_BYTES, max_shared_bytes()}};
    return *value = values.at(attribute), 0;
}

int cuDevicePrimaryCtxRetain(Context ** context, int device) { return *context = &devices[device], 0; }
int cuCtxPushCurrent_v2(Context * context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(Context ** context) { IN_A_CONTEXT; return *context = contexts.back(), contexts.pop_back(), 0; }
int cuCtxEnablePeerAccess(Context * peer, unsigned flags) { IN_A_CONTEXT; DEMAND(peer != contexts.back() && !flags); return 0; }

// On an integrated device, the page cache has taken all that was free.
int cuMemGetInfo_v2(size_t * free, size_t * total) {
    IN_A_CONTEXT;
    return *total = DEVICE_BYTES, *free = setting("MOCK_CUDA_INTEGRATED", 0) ? 0 : DEVICE_BYTES, 0;
}

int cuMemAlloc_v2(char ** start, size_t size) { IN_A_CONTEXT; return allocate(start, size); }
int cuMemHostAlloc(char ** start, size_t size, unsigned) { IN_A_CONTEXT; return allocate(start, size); }
int cuMemFree_v2(char * start) { IN_A_CONTEXT; return release(start); }
int cuMemFreeHost(char * start) { IN_A_CONTEXT; return release(start); }
int cuMemHostRegister_v2(char * start, size_t size, unsigned) { IN_A_CONTEXT; return ranges.emplace(start, size).second ? 0 : ALREADY_REGISTERED; }
int cuMemHostUnregister(char * start) { IN_A_CONTEXT; DEMAND(ranges.erase(start)); return 0; }
int cuMemHostGetDevicePointer_v2(char ** address, char * start, unsigned) { IN_A_CONTEXT; DEMAND(is_known(start, 1)); return *address = start, 0; }

int cuMemcpyAsync(char * to, char * from, size_t size, Stream * stream) {
    IN_A_CONTEXT;
    return stream->add([=] { DEMAND(is_known(to, size) && is_known(from, size)), memcpy(to, from, size); });
}

int cuMemsetD8Async(char * to, unsigned char value, size_t size, Stream * stream) {
    IN_A_CONTEXT;
    return stream->add([=] { DEMAND(is_known(to, size)), memset(to, value, size); });
}

int cuStreamCreate(Stream ** stream, unsigned) { IN_A_CONTEXT; return *stream = new Stream{contexts.back()}, 0; }
int cuStreamDestroy_v2(Stream * stream) { IN_A_CONTEXT; return delete stream, 0; }
int cuStreamWaitEvent(Stream * stream, Event * event, unsigned) { IN_A_CONTEXT; return stream->add(*event); }
int cuEventDestroy_v2(Event * event) { IN_A_CONTEXT; return delete event, 0; }
int cuEventSynchronize(Event * event) { IN_A_CONTEXT; return (*event)(), event->context->is_lost ? ILLEGAL_ADDRESS : 0; }

int cuEventCreate(Event ** event, unsigned flags) {
    constexpr unsigned DISABLE_TIMING = 2;
    IN_A_CONTEXT;
    return *event = new Event{contexts.back(), flags & DISABLE_TIMING ? nullptr : std::make_shared<float>()}, 0;
}

int cuEventElapsedTime(float * milliseconds, Event * start, Event * end) {
    IN_A_CONTEXT;
    DEMAND(start->time && end->time && start->work->done >= start->steps && end->work->done >= end->steps);
    return *milliseconds = (*end->time - *start->time) / 1000, 0;
}

int cuEventRecord(Event * event, Stream * stream) {
    IN_A_CONTEXT;
    DEMAND(event->context == stream->context);
    if (event->time) stream->add([time = event->time] { *time = microseconds, is_timing = !is_timing; });
    event->work = stream->work, event->steps = stream->work->done + stream->work->waiting.size();
    return 0;
}

int cuModuleLoadData(Function ** module, const char * image) {
    DEMAND(!contexts.empty());
    const char * text = strchr(image, '\n'), * size = "#define PARAMETER_BYTES ";
    const char * faulty = getenv("MOCK_CUDA_FAULTY"), * old = getenv("MOCK_CUDA_OLD");
    const bool is_faulty = faulty && strstr(text, faulty);
    std::string source = text + 1;
    if (is_faulty && old) source.replace(source.find(old), strlen(old), getenv("MOCK_CUDA_NEW"));
    EmulatedKernel * kernel = emulator_kernel(source.c_str(), std::string(image, text).c_str());
    const size_t parameter_bytes = strtoul(strstr(text, size) + strlen(size), nullptr, 10);
    *module = new Function{contexts.back(), kernel, parameter_bytes, is_faulty && !old, launcher_for(source)};
    return kernel ? 0 : 200;
}

int cuModuleGetFunction(Function ** function, Function * module, const char * name) {
    DEMAND(name == std::string("entry"));
    return *function = module, 0;
}

int cuFuncSetAttribute(Function * function, int attribute, int value) {
    constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8, PREFERRED_SHARED_MEMORY_CARVEOUT = 9;
    IN_A_CONTEXT;
    if (attribute == PREFERRED_SHARED_MEMORY_CARVEOUT) return DEMAND(value >= 0 && value <= 100), 0;
    DEMAND(attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= max_shared_bytes());
    return function->max_dynamic_shared_bytes = value, 0;
}

int cuLaunchKernel(Function * function, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth,
                   unsigned shared_bytes, Stream * stream, void ** arguments, void ** extra) {
    IN_A_CONTEXT;
    return stream->add(Launch{function, {x, y, z}, {width, height, depth}, shared_bytes, arguments, extra}.step());
}

int cuGraphCreate(Graph ** graph, unsigned) { IN_A_CONTEXT; return *graph = new Graph, 0; }
int cuGraphDestroy(Graph * graph) { IN_A_CONTEXT; return delete graph, 0; }
int cuGraphInstantiateWithFlags(Graph ** executable, Graph * graph, unsigned long long) { IN_A_CONTEXT; return *executable = new Graph(*graph), 0; }
int cuGraphExecDestroy(Graph * executable) { IN_A_CONTEXT; return delete executable, 0; }
int cuGraphAddEmptyNode(size_t * node, Graph * graph, const size_t * after, size_t count) { return graph->add(node, [] {}, after, count); }

int cuGraphAddKernelNode_v2(size_t * node, Graph * graph, const size_t * after, size_t count, const Launch * launch) {
    IN_A_CONTEXT;
    return graph->add(node, launch->step(), after, count);
}

int cuGraphLaunch(Graph * executable, Stream * stream) {
    IN_A_CONTEXT;
    std::vector<bool> is_queued(executable->nodes.size());
    for (size_t node = is_queued.size(); node > 0; node--) executable->queue(node, *stream, is_queued);
    return mock_graph_launches++, 0;
}

}
