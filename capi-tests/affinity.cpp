// How many threads compute, and on which CPUs, when the host has pinned its own.
#include <dlfcn.h>
#include <ggml-cpu.h>
#include <sched.h>

#include <filesystem>
#include <fstream>

#include "support/processes.h"

using Workers = std::vector<std::vector<int>>;

static std::vector<int> cpus_of(pid_t thread) {
    cpu_set_t set;
    CHECK(sched_getaffinity(thread, sizeof set, &set) == 0);
    std::vector<int> cpus;
    for (int cpu = 0; cpu < GGML_MAX_N_THREADS; cpu++) {
        if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
    }
    return cpus;
}

static void run_on(const std::vector<int> & cpus) {
    cpu_set_t set;
    CPU_ZERO(&set);
    for (int cpu : cpus) CPU_SET(cpu, &set);
    CHECK(sched_setaffinity(0, sizeof set, &set) == 0);
}

// Computes a mul_mat on a thread pool, and returns the CPUs of each thread that the pool has started.
static Workers workers_of(ggml_threadpool * pool, int n_threads) {
    ggml_context * context = ggml_init({8 << 20, nullptr, false});
    ggml_tensor * matrix = ggml_set_f32(ggml_new_tensor_2d(context, GGML_TYPE_F32, 512, 512), 1);
    ggml_cgraph * graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, ggml_mul_mat(context, matrix, matrix));
    ggml_cplan plan = ggml_graph_plan(graph, n_threads, pool);
    CHECK(ggml_graph_compute(graph, &plan) == GGML_STATUS_SUCCESS);
    ggml_free(context);

    // A worker sets its affinity as it starts, and only then goes to sleep.
    ggml_threadpool_pause(pool);
    Workers workers;
    for (const auto & task : std::filesystem::directory_iterator("/proc/self/task")) {
        const pid_t thread = std::stoi(task.path().filename());
        std::string id, name, state = "R";
        while (thread != getpid() && state != "S" && std::ifstream(task.path() / "stat") >> id >> name >> state) usleep(1000);
        if (state == "S" && name.find("ggml") != name.npos) workers.push_back(cpus_of(thread));
    }
    return workers;
}

static ggml_threadpool * new_pool(int n_threads, const std::vector<int> & mask = {}) {
    ggml_threadpool_params params = ggml_threadpool_params_default(n_threads);
    for (int cpu : mask) params.cpumask[cpu] = true;
    return ggml_threadpool_new(&params);
}

// Gives the test two CPUs in a process of its own.
static std::function<void()> on_two_cpus(void (*test)(const std::vector<int> & cpus)) {
    return [test] {
        in_child([test] {
            std::vector<int> cpus = cpus_of(0);
            if (cpus.size() < 2) return skipped("there is one CPU");
            cpus.resize(2);
            run_on(cpus);
            test(cpus);
        });
    };
}

static void a_mask_outranks_the_callers_affinity(const std::vector<int> & cpus) {
    run_on({cpus[0]});
    CHECK(workers_of(new_pool(4, {cpus[0], cpus[1], GGML_MAX_N_THREADS - 1}), 4) == Workers{cpus});
}

static void a_pinned_caller_limits_only_itself(const std::vector<int> & cpus) {
    run_on({cpus[0]});
    ggml_threadpool * pool = new_pool(4);
    CHECK(workers_of(pool, 4).empty());
    run_on(cpus);
    CHECK(workers_of(pool, 4) == Workers{cpus});
}

static void openmp_binds_only_the_hosts_thread(const std::vector<int> & cpus) {
    setenv("OMP_PROC_BIND", "true", true);
    if (!dlopen("libgomp.so.1", RTLD_NOW | RTLD_LOCAL)) return skipped("there is no libgomp");
    CHECK(cpus_of(0).size() == 1);
    CHECK(workers_of(new_pool(4), 4) == Workers{cpus});
}

int main(int argc, char ** argv) {
    return run_tests({
        {"a mask outranks the caller's affinity", on_two_cpus(a_mask_outranks_the_callers_affinity)},
        {"a pinned caller limits only itself", on_two_cpus(a_pinned_caller_limits_only_itself)},
        {"OpenMP binds only the host's thread", on_two_cpus(openmp_binds_only_the_hosts_thread)},
    }, argc, argv);
}
