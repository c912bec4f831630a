// What a client sends after HELLO. The server is a thread of this process, on the loopback interface.
#include <arpa/inet.h>
#include <ggml-rpc.h>

#include <future>
#include <thread>
#include <utility>

#include "../capi-tests/support/operators.h"
#include "support/requests.h"

// The line that the server logs last about a client.
static std::promise<std::string> last_log_line;

static int connect_to(const sockaddr_in & address) {
    const int connection = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(connection, reinterpret_cast<const sockaddr *>(&address), sizeof address) == 0) return connection;
    close(connection);
    return -1;
}

// Returns the address of the server, which is started once.
static const sockaddr_in & server() {
    static const sockaddr_in address = [] {
        // While this socket holds the port, only a socket that also sets SO_REUSEADDR can take it.
        const int holder = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
        setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
        sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
        socklen_t size = sizeof address;
        CHECK(bind(holder, (sockaddr *) &address, size) == 0 && getsockname(holder, (sockaddr *) &address, &size) == 0);
        ggml_log_set([](ggml_log_level, const char * text, void *) {
            if (strstr(text, "closed the connection of") || strstr(text, "has left")) std::exchange(last_log_line, {}).set_value(text);
        }, nullptr);
        std::thread([endpoint = "127.0.0.1:" + std::to_string(ntohs(address.sin_port))] {
            ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
            ggml_backend_rpc_start_server(endpoint.c_str(), nullptr, 1, 1, &cpu);
            abort();
        }).detach();
        return address;
    }();
    return address;
}

// A client may take the machine's memory. Here it asks for little, or for more than there is.
static void limit_allocation(Request & request) {
    if (request.command != ALLOCATE || request.body.size() != 12) return;
    const auto size = unpack<uint64_t>(request.body, 4);
    if (size < 1ull << 50) request.body.replace(4, 8, pack(size % (1 << 20)));
}

static bool attempt(const Bytes & input) {
    Conversation conversation(input);
    for (Request & request : conversation.requests) limit_allocation(request);
    // An unknown command has the server hang up first, so that no port is left waiting.
    const bool is_cut = !conversation.rest.empty();
    if (!is_cut) conversation.requests.push_back({255, ""});
    const Bytes sent = Request{HELLO, Bytes(24, 0)}.bytes() + conversation.bytes();

    std::future<std::string> last_line = last_log_line.get_future();
    int connection;
    for (int tries = 0; (connection = connect_to(server())) < 0; usleep(10000)) CHECK(++tries < 1000);
    send(connection, sent.data(), sent.size(), MSG_NOSIGNAL);
    if (is_cut) shutdown(connection, SHUT_WR);
    for (static char reply[1 << 16]; recv(connection, reply, sizeof reply, 0) > 0;) {}
    const linger at_once{true, 0};
    setsockopt(connection, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    close(connection);
    // A client's thread that has panicked logs nothing.
    CHECK(last_line.wait_for(std::chrono::seconds(20)) == std::future_status::ready);
    return last_line.get().find("no command 255") != std::string::npos;
}

// The arena `c` stands for the client's first buffer.
static Description describe(const ggml_tensor * tensor) {
    const auto id = [](const void * address) {
        return address ? FIRST_BUFFER + (static_cast<const char *>(address) - static_cast<char *>(ggml_get_mem_buffer(c))) : 0;
    };
    Description described{id(tensor), tensor->type, FIRST_BUFFER, {}, {}, tensor->op, {}, tensor->flags, {}, id(tensor->view_src), tensor->view_offs, id(tensor->data), {}, 1};
    for (int dim = 0; dim < GGML_MAX_DIMS; dim++) described.ne[dim] = tensor->ne[dim], described.nb[dim] = tensor->nb[dim];
    for (int at = 0; at < GGML_MAX_SRC; at++) described.src[at] = id(tensor->src[at]);
    memcpy(described.op_params, tensor->op_params, sizeof tensor->op_params);
    return described;
}

// Computes one operator on numbers near 0.01, and on the indices that it was built with.
static Bytes computation(ggml_tensor * result) {
    const uint64_t size = ggml_used_mem(c), uid = 7;
    ggml_cgraph * graph = ggml_new_graph(c);
    ggml_build_forward_expand(graph, result);
    Conversation conversation;
    conversation.requests = {{ALLOCATE, pack(0, size)}, {CLEAR, pack(FIRST_BUFFER, '\x3c')}};
    Bytes nodes, tensors;
    for (int at = 0; at < ggml_graph_n_nodes(graph); at++) nodes += pack(describe(ggml_graph_node(graph, at)).id);
    for (ggml_tensor * tensor = ggml_get_first_tensor(c); tensor; tensor = ggml_get_next_tensor(c, tensor)) {
        tensors += pack(describe(tensor));
        if (tensor->type != GGML_TYPE_I32 || tensor->op != GGML_OP_NONE) continue;
        conversation.requests.push_back({SET, pack(describe(tensor), false, 0ull) + Bytes(static_cast<char *>(tensor->data), ggml_nbytes(tensor))});
    }
    conversation.requests.push_back({COMPUTE, pack(0, uid, ggml_graph_n_nodes(graph)) + nodes + pack(int(tensors.size() / sizeof(Description))) + tensors});
    conversation.requests.push_back({RECOMPUTE, pack(0, uid)});
    return conversation.bytes();
}

static Bytes transfers() {
    const Description a = describe(any({8, 4})), b = describe(any({8, 4})), mul_mat_result = describe(OP(mul_mat, any({8, 4}), any({8, 4})));
    Conversation conversation;
    conversation.requests = {
        {COUNT_DEVICES, ""}, {GET_MEMORY, pack(0)}, {GET_ALIGNMENT, pack(0)}, {GET_MAX_SIZE, pack(0)},
        {ALLOCATE, pack(0, ggml_used_mem(c))}, {GET_BASE, pack(FIRST_BUFFER)}, {INIT_TENSOR, pack(a)},
        {GET_ALLOC_SIZE, pack(0, mul_mat_result, a, b) + Bytes((GGML_MAX_SRC - 2) * sizeof(Description), 0)},
        {FILL, pack(a, 4ull, 8ull, '\1')}, {SET, pack(a, true, 4ull) + "data"}, {SET_FROM_CACHE, pack(a, 0ull, 1ull)},
        {SET_ROWS, pack(a, 4ull, 4ull, 2ull, 32ull) + "two rows"}, {GET_ROWS, pack(a, 4ull, 4ull, 2ull, 32ull)},
        {COPY_TENSOR, pack(a, b)}, {GET, pack(b, 0ull, 128ull)},
        {JOIN_GROUP, Bytes(80, 0)}, {LEAVE_GROUP, pack(0)}, {FREE, pack(FIRST_BUFFER)},
    };
    return conversation.bytes();
}

static std::vector<Bytes> seeds() {
    const ggml_context_ptr arena(c = ggml_init({4 << 20, nullptr, false}));
    std::vector<Bytes> all{transfers()};
    for (const auto & [name, build] : cases) {
        ggml_reset(c);
        all.push_back(computation(build()));
    }
    return all;
}
