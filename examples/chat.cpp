// A chat in the terminal: one line for each turn, until the input ends.
//
//     c++ -std=c++17 chat.cpp -I DIST/include -L DIST/lib -lllama -lggml -o chat
//     ./chat MODEL.gguf
#include <llama-cpp.h>

#include <algorithm>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

using Tokens = std::vector<llama_token>;

class Chat {
public:
    explicit Chat(const char * path) : model(llama_model_load_from_file(path, llama_model_default_params())) {
        if (!model) throw std::runtime_error("cannot load the model");
        vocab = llama_model_get_vocab(model.get());
        llama_context_params params = llama_context_default_params();
        params.n_ctx = 0;  // The training context size. The KV cache takes memory only as it fills.
        context.reset(llama_init_from_model(model.get(), params));
        if (!context) throw std::runtime_error("cannot make a context");

        sampler.reset(llama_sampler_chain_init(llama_sampler_chain_default_params()));
        llama_sampler_chain_add(sampler.get(), llama_sampler_init_min_p(0.05f, 1));
        llama_sampler_chain_add(sampler.get(), llama_sampler_init_temp(0.7f));
        llama_sampler_chain_add(sampler.get(), llama_sampler_init_dist(LLAMA_DEFAULT_SEED));
    }

    void answer(const std::string & question) {
        turns.push_back(question);
        Tokens tokens = tokenize(transcript());
        std::string reply;
        for (;;) {
            decode(tokens);
            const llama_token token = llama_sampler_sample(sampler.get(), context.get(), -1);
            if (token == LLAMA_TOKEN_NULL || llama_vocab_is_eog(vocab, token)) break;
            std::string piece(-std::min(0, llama_token_to_piece(vocab, token, nullptr, 0, 0, false)), '\0');
            llama_token_to_piece(vocab, token, piece.data(), piece.size(), 0, false);
            std::cout << piece << std::flush;
            reply += piece;
            tokens.push_back(token);
        }
        turns.push_back(reply);
    }

private:
    std::string transcript() const {
        std::vector<llama_chat_message> messages;
        for (const std::string & turn : turns) messages.push_back({messages.size() % 2 ? "assistant" : "user", turn.c_str()});
        const char * format = llama_model_chat_template(model.get(), nullptr);
        const int length = llama_chat_apply_template(format, messages.data(), messages.size(), true, nullptr, 0);
        if (length < 0) throw std::runtime_error("the model's chat template is not a built-in one");
        std::string text(length, '\0');
        llama_chat_apply_template(format, messages.data(), messages.size(), true, text.data(), length);
        return text;
    }

    Tokens tokenize(const std::string & text) const {
        Tokens tokens(-llama_tokenize(vocab, text.data(), text.size(), nullptr, 0, true, true));
        llama_tokenize(vocab, text.data(), text.size(), tokens.data(), tokens.size(), true, true);
        return tokens;
    }

    // Makes the KV cache hold `tokens`: keeps the common prefix, and decodes the rest.
    void decode(Tokens & tokens) {
        size_t kept = std::mismatch(cached.begin(), cached.end(), tokens.begin(), tokens.end() - 1).first - cached.begin();
        llama_memory_seq_rm(llama_get_memory(context.get()), 0, kept, -1);
        for (size_t count; kept < tokens.size(); kept += count) {
            count = std::min<size_t>(tokens.size() - kept, llama_n_batch(context.get()));
            const int status = llama_decode(context.get(), llama_batch_get_one(&tokens[kept], count));
            if (status != 0) throw std::runtime_error(status == 1 ? "the context is full" : "cannot decode");
        }
        cached = tokens;
    }

    llama_model_ptr model;
    llama_context_ptr context;
    llama_sampler_ptr sampler;
    const llama_vocab * vocab;
    std::vector<std::string> turns;
    Tokens cached;
};

int main(int argc, char ** argv) try {
    if (argc != 2) throw std::runtime_error("usage: chat MODEL.gguf");
    llama_log_set([](ggml_log_level level, const char * text, void *) {
        if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
    }, nullptr);
    llama_backend_init();
    Chat chat(argv[1]);
    for (std::string line; std::cout << "> " << std::flush, std::getline(std::cin, line); std::cout << "\n") {
        chat.answer(line);
    }
} catch (const std::exception & error) {
    std::cerr << "chat: " << error.what() << "\n";
    return 1;
}
