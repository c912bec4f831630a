// C++ exceptions from callbacks and from backends, and panics in libggml.
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <utility>

#include "support/devices.h"
#include "support/processes.h"

static bool armed;

static void trip() {
    if (armed) throw std::runtime_error("tripped");
}

// Whether `call` gives true while the callbacks throw, with the exception's message in the log.
static bool when_armed(const std::function<bool()> & call) {
    armed = true;
    const bool result = call();
    armed = false;
    const bool named = std::any_of(errors.begin(), errors.end(), [](auto & line) { return line.find("tripped") != line.npos; });
    errors.clear();
    return result && named;
}

static void loading() {
    const std::string path = Blueprint().write("plain");
    llama_model_params params = llama_model_default_params();
    params.progress_callback = [](float, void *) { return trip(), true; };
    CHECK(when_armed([&] { return !load(path, params); }));
    CHECK(load(path, params));

    params.progress_callback = [](float, void *) -> bool { throw 7; };
    // A program may call from inside a handler of its own.
    try {
        throw 1;
    } catch (int) {
        CHECK(!load(path, params) && logged("not a std::exception"));
    }
    const auto fill = [](ggml_tensor *, void *) { trip(); };
    CHECK(when_armed([&] { return !llama_model_init_from_user(Blueprint().header().get(), fill, nullptr, llama_model_default_params()); }));
}

static void logging() {
    const Floats expected = converse(start(plain_model()));
    const Log restored;
    llama_log_set([](ggml_log_level, const char *, void *) { throw std::runtime_error("no log"); }, nullptr);
    CHECK(converse(start(load(Blueprint().write("plain")).get())) == expected);
    CHECK(!load("missing.gguf"));
}

static void decoding() {
    const std::function<void(llama_context_params &)> callbacks[] = {
        [](auto & params) { params.abort_callback = [](void *) { return trip(), false; }; },
        [](auto & params) { params.cb_eval = [](ggml_tensor *, bool, void *) { return trip(), false; }; },
        [](auto & params) { params.cb_eval = [](ggml_tensor *, bool ask, void *) { return ask || (trip(), true); }; },
    };
    for (const auto & set_callback : callbacks) {
        const auto undisturbed = start(plain_model(), set_callback);
        const auto context = start(plain_model(), set_callback);
        decode(undisturbed, {{0, 0, 8}}), decode(context, {{0, 0, 8}});
        CHECK(when_armed([&] { return process(context, {{0, 8, 12}}) == -3; }));
        CHECK(last_position(context, 0) == 7);
        CHECK(decode(context, {{0, 8, 12}}) == decode(undisturbed, {{0, 8, 12}}));
    }
}

static void sampling() {
    static llama_sampler_i table{};
    table.name = [](const llama_sampler *) { return trip(), "custom"; };
    table.accept = [](llama_sampler *, llama_token) { trip(); };
    table.apply = [](llama_sampler *, llama_token_data_array *) { trip(); };
    table.reset = table.free = [](llama_sampler *) { trip(); };
    table.clone = [](const llama_sampler *) { return trip(), llama_sampler_init(&table, nullptr); };
    table.copy_state = [](const llama_sampler *, llama_sampler *) { trip(); };
    table.backend_init = [](llama_sampler *, ggml_backend_buffer_type_t, uint32_t) { return trip(), true; };
    table.backend_apply = [](llama_sampler *, ggml_context *, ggml_cgraph *, llama_sampler_data *) { trip(); };
    table.backend_set_input = [](llama_sampler *) { trip(); };

    llama_sampler * custom = llama_sampler_init(&table, nullptr);
    llama_sampler_ptr chain(llama_sampler_chain_init({}));
    llama_sampler_chain_add(chain.get(), llama_sampler_init_greedy());
    llama_sampler_chain_add(chain.get(), custom);
    llama_sampler_ptr twin(llama_sampler_clone(chain.get()));
    const auto context = start(plain_model());
    decode(context, {{0, 0, 4}});
    const llama_token expected = llama_sampler_sample(chain.get(), context.get(), -1);

    CHECK(when_armed([&] { return llama_sampler_sample(chain.get(), context.get(), -1) == LLAMA_TOKEN_NULL; }));
    CHECK(when_armed([&] { return llama_sampler_name(custom) == std::string("(null)"); }));
    CHECK(when_armed([&] { return !llama_sampler_clone(chain.get()); }));
    CHECK(when_armed([&] { return llama_sampler_accept(chain.get(), 1), true; }));
    CHECK(when_armed([&] { return llama_sampler_reset(chain.get()), true; }));
    CHECK(when_armed([&] { return llama_sampler_copy(twin.get(), chain.get()), true; }));
    CHECK(when_armed([&] { return twin.reset(), true; }));
    CHECK(when_armed([&] { return !llama_set_sampler(context.get(), 0, chain.get()); }));
    CHECK(llama_sampler_sample(chain.get(), context.get(), -1) == expected);

    // Once while the graph is built, and once while its inputs are set.
    CHECK(llama_set_sampler(context.get(), 0, chain.get()));
    for (llama_pos at : {4, 5}) {
        CHECK(when_armed([&] { return process(context, {{0, at, at + 1}}) == -3; }));
        CHECK(last_position(context, 0) == at - 1 && process(context, {{0, at, at + 1}}) == 0);
    }
}

static void training() {
    llama_model_params params = llama_model_default_params();
    params.load_mode = LLAMA_LOAD_MODE_NONE;
    const auto model = load(Blueprint().write("plain"), params);
    const auto context = start(model.get(), [](auto & params) { params.n_batch = params.n_ubatch = 32; });
    const auto filter = [](const ggml_tensor *, void *) { return trip(), true; };
    const auto schedule = [](void *) { return trip(), ggml_opt_get_default_optimizer_params(nullptr); };
    const auto init = [&] { return llama_opt_init(context.get(), model.get(), {32, filter, nullptr, schedule, nullptr, GGML_OPT_OPTIMIZER_TYPE_ADAMW}), true; };
    CHECK(when_armed(init));
    CHECK(init() && errors.empty());

    const std::unique_ptr<ggml_opt_dataset, void (*)(ggml_opt_dataset_t)> dataset(
        ggml_opt_dataset_init(GGML_TYPE_I32, GGML_TYPE_I32, 32, 32, 1, 1), ggml_opt_dataset_free);
    ggml_set_zero(ggml_opt_dataset_data(dataset.get())), ggml_set_zero(ggml_opt_dataset_labels(dataset.get()));
    const auto report = [](bool, ggml_opt_context_t, ggml_opt_dataset_t, ggml_opt_result_t, int64_t, int64_t, int64_t) { trip(); };
    const auto epoch = [&](int n_trained) { return llama_opt_epoch(context.get(), dataset.get(), nullptr, nullptr, n_trained, nullptr, report), true; };
    const Floats before = converse(start(model.get()));
    CHECK(when_armed([&] { return epoch(1); }) && when_armed([&] { return epoch(0); }));
    CHECK(converse(start(model.get())) == before);
    CHECK(epoch(1) && errors.empty() && converse(start(model.get())) != before);
}

static void ggml_callbacks() {
    const ggml_context_ptr context(ggml_init({1 << 20, nullptr, false}));
    ggml_tensor * input = ggml_new_f32(context.get(), 2);
    const auto on_last_task = [](ggml_tensor * result, const ggml_tensor *, int task, int n_tasks, void *) {
        if (task == n_tasks - 1) trip(), ggml_set_f32(result, 5);
    };
    ggml_tensor * custom = ggml_map_custom1(context.get(), input, on_last_task, GGML_N_TASKS_MAX, nullptr);
    ggml_cgraph * graph = ggml_new_graph(context.get());
    ggml_build_forward_expand(graph, custom);
    CHECK(when_armed([&] { return ggml_graph_compute_with_ctx(context.get(), graph, 4) == GGML_STATUS_FAILED; }));
    CHECK(ggml_graph_compute_with_ctx(context.get(), graph, 4) == GGML_STATUS_SUCCESS && ggml_get_f32_1d(custom, 0) == 5);

    ggml_graph_clear(graph);
    ggml_build_forward_expand(graph, ggml_sqr(context.get(), input));
    ggml_cplan plan = ggml_graph_plan(graph, 2, nullptr);
    plan.abort_callback = [](void *) { return trip(), false; };
    CHECK(when_armed([&] { return ggml_graph_compute(graph, &plan) == GGML_STATUS_FAILED; }));

    const ggml_context_ptr unallocated(ggml_init({1 << 20, nullptr, true}));
    ggml_graph_clear(graph);
    ggml_build_forward_expand(graph, ggml_arange(unallocated.get(), 0, 4, 1));
    const ggml_backend_ptr cpu(ggml_backend_cpu_init());
    ggml_backend_t backends[] = {cpu.get()};
    const ggml_backend_sched_ptr sched(ggml_backend_sched_new(backends, nullptr, 1, GGML_DEFAULT_GRAPH_SIZE, false, false));
    ggml_backend_sched_set_eval_callback(sched.get(), [](ggml_tensor *, bool, void *) { return trip(), true; }, nullptr);
    CHECK(when_armed([&] { return ggml_backend_sched_graph_compute(sched.get(), graph) == GGML_STATUS_FAILED; }));
    CHECK(ggml_backend_sched_graph_compute(sched.get(), graph) == GGML_STATUS_SUCCESS);

    const auto read = [](void *, void *, uint64_t, size_t) { return trip(), size_t(0); };
    CHECK(when_armed([&] { return !gguf_init_from_callback(read, nullptr, 0, 1000, {true, nullptr}); }));

    // A program can turn a wrong shape into an exception of its own.
    const ggml_abort_callback_t before = ggml_set_abort_callback([](const char * message) { throw std::string(message); });
    std::string caught;
    try {
        ggml_reshape_1d(context.get(), input, 3);
    } catch (const std::string & message) {
        caught = message;
    }
    ggml_set_abort_callback(before);
    CHECK(!caught.empty());

    const Log restored;
    ggml_log_set([](ggml_log_level, const char *, void *) { throw std::runtime_error("no log"); }, nullptr);
    CHECK(!gguf_init_from_file("missing.gguf", {true, nullptr}));
}

// A tensor of no known type makes libggml panic.
static void panics() {
    const ggml_context_ptr context(ggml_init({1 << 20, nullptr, true}));
    ggml_tensor * tensor = ggml_sqr(context.get(), ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, 4));
    ggml_cgraph * graph = ggml_new_graph(context.get());
    ggml_build_forward_expand(graph, tensor);
    const ggml_backend_ptr cpu(ggml_backend_cpu_init());
    const ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors(context.get(), cpu.get()));

    tensor->type = GGML_TYPE_COUNT;
    CHECK(ggml_backend_graph_compute(cpu.get(), graph) == GGML_STATUS_FAILED);
    in_child([&] {
        ggml_set_abort_callback([](const char * message) { _exit(!strstr(message, "ggml_nbytes panicked")); });
        ggml_nbytes(tensor);
        _exit(1);
    });
    tensor->type = GGML_TYPE_F32;
    CHECK(ggml_backend_graph_compute(cpu.get(), graph) == GGML_STATUS_SUCCESS);
}

// Makes one call to one function of a device throw. Each object of a backend is, or starts with, a table of functions
// whose arguments are integers and pointers, so one wrapper can forward the call to any.
namespace faults {

using Function = void * (*)(void *, void *, void *, void *, void *, void *, void *, void *);

enum { DEVICE = 0, BUFFER_TYPE = 15, BUFFER = 23, BACKEND = 37, N_SLOTS = 53 };
enum { INIT_BACKEND = DEVICE + 5, ALLOC_BUFFER = BUFFER_TYPE + 1, GET_BASE = BUFFER + 1 };

Function originals[N_SLOTS];
int n_calls[N_SLOTS];
int faulty_slot = -1;
int faulty_call;

void intercept(void * table, int first, int end);

template <int SLOT> void * stand_in(void * a, void * b, void * c, void * d, void * e, void * f, void * g, void * h) {
    const bool is_faulty = n_calls[SLOT]++ == faulty_call && SLOT == faulty_slot;
    const bool frees = SLOT == BUFFER || SLOT == BACKEND + 1;
    if (is_faulty && !frees) throw std::runtime_error("device lost");
    void * result = originals[SLOT](a, b, c, d, e, f, g, h);
    if (is_faulty) throw std::runtime_error("device lost");
    if (SLOT == INIT_BACKEND && result) intercept(static_cast<Function *>(result) + 1, BACKEND, N_SLOTS);
    if (SLOT == ALLOC_BUFFER && result) intercept(result, BUFFER, BACKEND);
    return result;
}

template <int... SLOTS> constexpr std::array<Function, N_SLOTS> stand_ins(std::integer_sequence<int, SLOTS...>) {
    return {stand_in<SLOTS>...};
}

void intercept(void * table, int first, int end) {
    for (int slot = first; slot < end; slot++) {
        Function & entry = static_cast<Function *>(table)[slot - first];
        // A backend knows its own objects by the addresses of these.
        const bool identifies = slot == DEVICE || slot == BUFFER_TYPE || slot == GET_BASE || slot == BACKEND;
        if (entry && !identifies) originals[slot] = std::exchange(entry, stand_ins(std::make_integer_sequence<int, N_SLOTS>())[slot]);
    }
}

}  // namespace faults

// The logits after a prompt, a saved and restored state, and one more token. Each call is tried twice, and the result
// is empty if one fails both times.
static Floats use_device(ggml_backend_dev_t device, const std::string & path) {
    const auto twice = [](auto call) { return call() || call(); };
    ggml_backend_dev_t devices[] = {device, nullptr};
    llama_model_params params = llama_model_default_params();
    params.devices = devices;
    llama_model_ptr model;
    llama_context_ptr context;
    std::vector<uint8_t> state(1 << 20);
    size_t size = 0;
    const float * logits = nullptr;
    const bool done = twice([&] { return model.reset(llama_model_load_from_file(path.c_str(), params)), bool(model); })
        && twice([&] { return context.reset(llama_init_from_model(model.get(), small_params())), bool(context); })
        && twice([&] { return process(context, {{0, 0, 4}}) == 0; })
        && twice([&] { return size = llama_state_seq_get_data(context.get(), state.data(), state.size(), 0); })
        && twice([&] { return llama_state_seq_set_data(context.get(), state.data(), size, 1); })
        && twice([&] { return process(context, {{1, 4, 5}}) == 0; })
        && twice([&] { return logits = llama_get_logits(context.get()); });
    return done ? floats(logits, N_VOCAB) : Floats();
}

static void a_backend() {
    using namespace faults;
    const ggml_backend_dev_t device = test_devices()[0];
    const std::string path = Blueprint{"llama", {{".block_count", 1}}}.write("shallow");
    intercept(ggml_backend_dev_buffer_type(device), BUFFER_TYPE, BUFFER);
    intercept(device, DEVICE, BUFFER_TYPE);
    const Floats expected = use_device(device, path);
    const std::vector<int> totals(n_calls, n_calls + N_SLOTS);
    CHECK(!expected.empty() && errors.empty());
    int n_recovered = 0;
    for (faulty_slot = 0; faulty_slot < N_SLOTS; faulty_slot++) {
        const int total = totals[faulty_slot];
        for (faulty_call = total - 1; faulty_call >= 0; faulty_call -= 1 + total / 12) {
            std::fill_n(n_calls, N_SLOTS, 0);
            errors.clear();
            const Floats logits = use_device(device, path);
            if (logits.empty() ? errors.empty() : !near(logits, expected)) {
                throw Failure{"a fault in call " + std::to_string(faulty_call) + " of function " + std::to_string(faulty_slot)};
            }
            n_recovered += !logits.empty() && !errors.empty();
        }
    }
    CHECK(n_recovered > 20);
}

int main(int argc, char ** argv) {
    return run_tests({
        {"loading", loading}, {"logging", logging}, {"decoding", decoding}, {"sampling", sampling}, {"training", training},
        {"a backend", a_backend}, {"ggml's callbacks", ggml_callbacks}, {"panics", panics},
    }, argc, argv);
}
