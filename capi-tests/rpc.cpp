// Models on servers, which are child processes on the loopback interface.
#include <arpa/inet.h>
#include <ggml-rpc.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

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

// The signal comes when the first layer's first nodes have been sent. The other server, which has the output, is well.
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

int main(int argc, char ** argv) {
    return run_tests({
        {"architectures", every_architecture_runs_on_a_server},
        {"two", two_servers_share_a_model_by_layers_or_by_tensors},
        {"killed alone", [] { a_lost_server_fails_the_decode(SIGKILL, LLAMA_SPLIT_MODE_LAYER, true); }},
        {"killed first", [] { a_lost_server_fails_the_decode(SIGKILL, LLAMA_SPLIT_MODE_LAYER, false); }},
        {"killed slice", [] { a_lost_server_fails_the_decode(SIGKILL, LLAMA_SPLIT_MODE_TENSOR, false); }},
        {"stalled", [] { a_lost_server_fails_the_decode(SIGSTOP, LLAMA_SPLIT_MODE_LAYER, false); }},
    }, argc, argv);
}
