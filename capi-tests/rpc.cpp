// Models on servers, which are child processes on the loopback interface.
#include <arpa/inet.h>
#include <ggml-rpc.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <thread>
#include <utility>

#include "support/architectures.h"
#include "support/devices.h"

static std::string free_address() {
    const int probe = socket(AF_INET, SOCK_STREAM, 0);
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    socklen_t size = sizeof address;
    CHECK(bind(probe, (sockaddr *) &address, size) == 0 && getsockname(probe, (sockaddr *) &address, &size) == 0);
    close(probe);
    return "127.0.0.1:" + std::to_string(ntohs(address.sin_port));
}

struct Server {
    pid_t process;
    ggml_backend_dev_t device = nullptr;

    Server() {
        const std::string address = free_address();
        if ((process = fork()) == 0) {
            alarm(120);
            ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
            ggml_backend_rpc_start_server(address.c_str(), nullptr, 1, 1, &cpu);
            _exit(1);
        }
        for (int attempt = 0; attempt < 1000 && !device; attempt++, usleep(10000)) {
            if (const auto found = ggml_backend_rpc_add_server(address.c_str())) device = ggml_backend_reg_dev_get(found, 0);
        }
        CHECK(device);
        errors.clear();
    }

    // Returns once the signal has had its effect.
    void send(int signal) const {
        siginfo_t info;
        kill(process, signal);
        waitid(P_PID, process, &info, WEXITED | WSTOPPED | WNOWAIT);
    }

    ~Server() {
        kill(process, SIGKILL);
        waitpid(process, nullptr, 0);
    }
};

// The server must not refuse any node that a model makes.
static void every_architecture_runs_on_a_server() {
    const Server server;
    std::string failed;
    for (const auto & [name, blueprint] : blueprints()) {
        const auto model = load_on({server.device}, blueprint.write(name));
        const auto context = start(model.get(), [](auto & params) { params.n_seq_max = 1, params.n_ctx = 256; });
        const bool encodes = llama_model_has_encoder(model.get()), decodes = llama_model_has_decoder(model.get());
        if ((encodes && process(context, {{0, 0, 4}}, LLAMA_PROCESS_TYPE_ENCODE) != 0) || (decodes && process(context, {{0, 0, 4}}) != 0)) {
            failed += " " + name;
        }
        std::filesystem::remove(name + ".gguf");
    }
    if (!failed.empty()) throw Failure{"these failed:" + failed};
}

static void two_servers_share_a_model_by_layers_or_by_tensors() {
    const Server first, second;
    const std::string path = blueprints().at("llama").write("llama");
    const Floats expected = converse(start(load(path).get()));
    for (const auto mode : {LLAMA_SPLIT_MODE_LAYER, LLAMA_SPLIT_MODE_TENSOR}) {
        const auto model = load_on({first.device, second.device}, path, [&](auto & params) { params.split_mode = mode; });
        CHECK(near(expected, converse(start(model.get(), [](auto & params) { params.n_ubatch = 8; }))));
    }
}

// The signal comes when the first layer's first nodes have been sent. The other server, which has the output, stays up.
static void a_lost_server_fails_the_decode(int signal, llama_split_mode mode, bool alone) {
    setenv("GUANACO_RPC_TIMEOUT", signal == SIGSTOP ? "2" : "300", true);
    const Server victim, other;
    std::function<void()> strike;
    const auto model = load_on(alone ? Devices{victim.device} : Devices{victim.device, other.device},
                               blueprints().at("llama").write("llama"), [&](auto & params) { params.split_mode = mode; });
    const auto context = start(model.get(), [&](auto & params) {
        params.cb_eval_user_data = &strike;
        params.cb_eval = [](ggml_tensor * node, bool asks, void * strike) {
            auto & action = *static_cast<std::function<void()> *>(strike);
            if (asks) return action && strcmp(node->name, "ffn_norm-0") == 0;
            std::exchange(action, {})();
            return true;
        };
    });
    decode(context, {{0, 0, 8}});
    strike = [&] { victim.send(signal); };
    CHECK(process(context, {{0, 8, 9}}) == -3 && !strike);
    CHECK(errors.size() >= 2 && errors[0].find("RPC server") != std::string::npos);
    CHECK(last_position(context, 0) == 7 && process(context, {{0, 8, 9}}) == -3);
}

// A model and a context on one server, with eight tokens decoded.
struct Remote {
    Server server;
    std::string path = blueprints().at("llama").write("llama");
    llama_model_ptr model = load_on({server.device}, path);
    llama_context_ptr context = start(model.get());

    Remote() { decode(context, {{0, 0, 8}}); }
};

static std::string contents(const std::string & path) {
    std::stringstream bytes;
    bytes << std::ifstream(path, std::ios::binary).rdbuf();
    return bytes.str();
}

// Each call is the first after the loss, so it has to find that out itself. SIGPIPE would end the test.
static void a_lost_server_fails_every_transfer() {
    using Bytes = std::vector<uint8_t>;
    Bytes whole, sequence;
    size_t n_tokens;
    llama_token token;
    const Floats direction(N_EMBD * N_LAYER, 0.5f);
    const auto get = [](Remote & remote, llama_state_seq_flags flags) {
        Bytes state(llama_state_seq_get_size_ext(remote.context.get(), 0, flags));
        state.resize(llama_state_seq_get_data_ext(remote.context.get(), state.data(), state.size(), 0, flags));
        return state;
    };
    write_gguf("lora.gguf", metadata("llama", {{"general.type", std::string("adapter")}, {"adapter.type", std::string("lora")}}), {
        {"blk.0.attn_output.weight.lora_a", seeded("a", {N_EMBD, 2})}, {"blk.0.attn_output.weight.lora_b", seeded("b", {2, N_EMBD})},
    });
    const std::vector<std::pair<std::string, std::function<bool(Remote &)>>> calls{
        {"get", [&](Remote & it) {
            Bytes state(llama_state_get_size(it.context.get()));
            return llama_state_get_data(it.context.get(), state.data(), state.size()) > 0 && (whole = state, true);
        }},
        {"set", [&](Remote & it) { return llama_state_set_data(it.context.get(), whole.data(), whole.size()) > 0; }},
        {"seq_get", [&](Remote & it) { const Bytes state = get(it, 0); return !state.empty() && (sequence = state, true); }},
        {"seq_get on the device", [&](Remote & it) { return !get(it, LLAMA_STATE_SEQ_FLAGS_ON_DEVICE).empty(); }},
        {"seq_set", [&](Remote & it) { return llama_state_seq_set_data(it.context.get(), sequence.data(), sequence.size(), 1) > 0; }},
        {"save", [&](Remote & it) { return llama_state_save_file(it.context.get(), "saved", nullptr, 0); }},
        {"load", [&](Remote & it) { return llama_state_load_file(it.context.get(), "saved", &token, 1, &n_tokens); }},
        {"seq_save", [&](Remote & it) { return llama_state_seq_save_file(it.context.get(), "saved", 0, nullptr, 0) > 0; }},
        {"seq_load", [&](Remote & it) { return llama_state_seq_load_file(it.context.get(), "saved", 1, &token, 1, &n_tokens) > 0; }},
        {"seq_cp", [&](Remote & it) { return llama_memory_seq_cp(llama_get_memory(it.context.get()), 0, 1, -1, -1), errors.empty(); }},
        {"model_save", [&](Remote & it) { return llama_model_save_to_file(it.model.get(), "saved"), errors.empty(); }},
        {"adapter", [&](Remote & it) { return llama_adapter_lora_init(it.model.get(), "lora.gguf") != nullptr; }},
        {"control vector", [&](Remote & it) { return llama_set_adapter_cvec(it.context.get(), direction.data(), direction.size(), N_EMBD, 1, 2) == 0; }},
        {"context", [&](Remote & it) { return bool(llama_context_ptr(llama_init_from_model(it.model.get(), small_params()))); }},
    };
    for (const auto & [name, call] : calls) {
        Remote remote;
        if (!call(remote)) throw Failure{name + " failed on a live server"};
        const std::string good = contents("saved");
        remote.server.send(SIGKILL);
        if (call(remote) || errors.empty() || contents("saved") != good) throw Failure{name + " did not fail cleanly"};
    }
}

// The last weights are only queued when the server dies.
static void a_lost_server_fails_the_load() {
    Server server;
    llama_model_params params = llama_model_default_params();
    ggml_backend_dev_t devices[] = {server.device, nullptr};
    params.devices = devices;
    params.progress_callback_user_data = &server;
    params.progress_callback = [](float done, void * server) {
        if (done > 0.9f) static_cast<Server *>(server)->send(SIGKILL);
        return true;
    };
    CHECK(!llama_model_ptr(llama_model_load_from_file(blueprints().at("llama").write("llama").c_str(), params)));
}

// The server dies when all is computed, and nothing has been read.
static void lost_results_fail_the_decode(bool embeddings, enum llama_pooling_type pooling) {
    struct Plan { Server server; const char * last_node; } plan{{}, pooling == LLAMA_POOLING_TYPE_NONE ? "result_output" : "result_embd_pooled"};
    const auto model = load_on({plan.server.device}, blueprints().at("llama").write("llama"));
    const auto context = start(model.get(), [&](auto & params) {
        params.embeddings = embeddings, params.pooling_type = pooling;
        params.cb_eval_user_data = &plan;
        params.cb_eval = [](ggml_tensor * node, bool asks, void * data) {
            const Plan & plan = *static_cast<Plan *>(data);
            if (asks) return strcmp(node->name, plan.last_node) == 0;
            plan.server.send(SIGKILL);
            return true;
        };
    });
    CHECK(process(context, {{0, 0, 4}}) == -3 && last_position(context, 0) == -1);
    CHECK(!llama_get_logits(context.get()) && !llama_get_embeddings(context.get()) && !llama_get_embeddings_seq(context.get(), 0));
}

// With a wait that each signal restarted, or a full timeout for each new connection, the alarm would end the test.
static void signals_and_reconnections_do_not_extend_the_timeout() {
    setenv("GUANACO_RPC_TIMEOUT", "2", true);
    Remote remote;
    unsetenv("GUANACO_RPC_TIMEOUT");
    signal(SIGUSR1, [](int) {});
    std::atomic<bool> is_done{false};
    std::thread signaller([&, victim = pthread_self()] {
        while (!is_done) usleep(50000), pthread_kill(victim, SIGUSR1);
    });
    remote.server.send(SIGSTOP);
    alarm(100);
    const int status = process(remote.context, {{0, 8, 9}});
    size_t free = 0, total = 0;
    for (int attempt = 0; attempt < 1000; attempt++) ggml_backend_dev_memory(remote.server.device, &free, &total);
    is_done = true;
    signaller.join();
    CHECK(status == -3 && total == 0);
    kill(remote.server.process, SIGCONT);
    while (total == 0) usleep(10000), ggml_backend_dev_memory(remote.server.device, &free, &total);
    alarm(0);
    decode(start(load_on({remote.server.device}, remote.path).get()), {{0, 0, 8}});
}

static void a_forked_child_spares_its_parent() {
    Remote remote;
    const Floats expected = decode(remote.context, {{0, 8, 9}});
    const std::function<bool()> actions[] = {
        [&] { return process(remote.context, {{0, 8, 12, 1}}) == -3; },
        [&] { return !llama_state_save_file(remote.context.get(), "saved", nullptr, 0); },
        [&] { return llama_memory_clear(llama_get_memory(remote.context.get()), true), true; },
        [&] { return remote.context.reset(), remote.model.reset(), true; },
        [&] { return decode(start(load_on({remote.server.device}, remote.path).get()), {{0, 0, 9}}).back() == expected.back(); },
    };
    for (const auto & action : actions) {
        CHECK(llama_memory_seq_rm(llama_get_memory(remote.context.get()), 0, 8, -1));
        const pid_t child = fork();
        if (child == 0) exit(!action());
        int status = 0;
        CHECK(waitpid(child, &status, 0) == child && status == 0);
        CHECK(decode(remote.context, {{0, 8, 9}}) == expected);
    }
}

int main(int argc, char ** argv) {
    setvbuf(stdout, nullptr, _IONBF, 0);
    return run_tests({
        {"architectures", every_architecture_runs_on_a_server},
        {"two", two_servers_share_a_model_by_layers_or_by_tensors},
        {"killed alone", [] { a_lost_server_fails_the_decode(SIGKILL, LLAMA_SPLIT_MODE_LAYER, true); }},
        {"killed first", [] { a_lost_server_fails_the_decode(SIGKILL, LLAMA_SPLIT_MODE_LAYER, false); }},
        {"killed shard", [] { a_lost_server_fails_the_decode(SIGKILL, LLAMA_SPLIT_MODE_TENSOR, false); }},
        {"killed before a transfer", a_lost_server_fails_every_transfer},
        {"killed while loading", a_lost_server_fails_the_load},
        {"killed before the logits", [] { lost_results_fail_the_decode(false, LLAMA_POOLING_TYPE_NONE); }},
        {"killed before the embeddings", [] { lost_results_fail_the_decode(true, LLAMA_POOLING_TYPE_NONE); }},
        {"killed before mean pooling", [] { lost_results_fail_the_decode(true, LLAMA_POOLING_TYPE_MEAN); }},
        {"forked", a_forked_child_spares_its_parent},
        {"stalled", [] { a_lost_server_fails_the_decode(SIGSTOP, LLAMA_SPLIT_MODE_LAYER, false); }},
        {"stalled under signals", signals_and_reconnections_do_not_extend_the_timeout},
    }, argc, argv);
}
