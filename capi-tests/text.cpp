// Buffer sizes and errors of the functions that tokenize, detokenize and apply chat templates.
#include <climits>

#include "support/models.h"

static const llama_vocab * vocab() {
    static const llama_model_ptr model = [] {
        const char * tokens[] = {"<unk>", "<s>", "</s>", "▁", "a", "▁a"};
        const Settings settings = {{"tokenizer.ggml.model", std::string("llama")},
                                   {"tokenizer.ggml.token_type", std::vector<int>{2, 3, 3, 1, 1, 1}}};
        const Metadata file = Blueprint{"llama", settings}.header();
        gguf_set_arr_str(file.get(), "tokenizer.ggml.tokens", tokens, 6);
        write_gguf("vocabulary.gguf", file, {});
        llama_model_params params = llama_model_default_params();
        params.vocab_only = true;
        return load("vocabulary.gguf", params);
    }();
    CHECK(model);
    return llama_model_get_vocab(model.get());
}

static void a_short_buffer_gives_the_size() {
    std::vector<llama_token> tokens(3, -1);
    CHECK(llama_tokenize(vocab(), "a a", 3, nullptr, 0, true, false) == -3);
    CHECK(llama_tokenize(vocab(), "a a", 3, tokens.data(), 2, true, false) == -3 && tokens[0] == -1);
    CHECK(llama_tokenize(vocab(), "a a", 3, tokens.data(), 3, true, false) == 3);
    CHECK(tokens == std::vector<llama_token>{1, 5, 5});

    char text[8] = {};
    CHECK(llama_token_to_piece(vocab(), 5, text, 1, 0, false) == -2);
    CHECK(llama_token_to_piece(vocab(), 5, text, 1, 1, false) == 1);
    CHECK(llama_detokenize(vocab(), tokens.data(), 3, text, 6, false, true) == -7);
    CHECK(llama_detokenize(vocab(), tokens.data(), 3, text, 7, false, true) == 7 && text == std::string("<s> a a"));
}

static void bad_arguments_return_errors() {
    const llama_token beyond = 6;
    char text[8];
    CHECK(llama_tokenize(vocab(), "a", -1, nullptr, 0, false, false) == INT_MIN && logged("out of range"));
    CHECK(llama_token_to_piece(vocab(), beyond, text, sizeof text, 0, true) == 0 && logged("token 6 is not in"));
    CHECK(llama_detokenize(vocab(), &beyond, 1, text, sizeof text, false, false) == 0 && logged("token 6"));
    CHECK(*llama_vocab_get_text(vocab(), -1) == 0 && logged("token -1") && !llama_vocab_is_eog(vocab(), -1));
    CHECK(!llama_sampler_init_grammar(vocab(), "root ::= [a", "root") && logged("line 1, column 12"));
    const llama_vocab * none = llama_model_get_vocab(plain_model());
    CHECK(llama_tokenize(none, "a", 1, nullptr, 0, false, false) == INT_MIN && logged("no tokenizer"));
}

static void a_prompt_is_cut_to_its_buffer() {
    const llama_chat_message chat[] = {{"user", "Hi"}, {"user", nullptr}};
    std::string text(20, '.');
    CHECK(llama_chat_apply_template("vicuna", chat, 1, false, text.data(), 4) == 9 && text.substr(0, 5) == "USER.");
    CHECK(llama_chat_apply_template("vicuna", chat, 1, false, text.data(), 20) == 9);
    CHECK(text.c_str() == std::string("USER: Hi\n"));
    CHECK(llama_chat_apply_template("{{ messages }}", chat, 1, false, nullptr, 0) == -1 && errors.empty());
    CHECK(llama_chat_apply_template(nullptr, chat, 2, false, nullptr, 0) == -1 && logged("content is NULL"));
}

int main(int argc, char ** argv) {
    return run_tests({
        {"a short buffer gives the size", a_short_buffer_gives_the_size},
        {"bad arguments return errors", bad_arguments_return_errors},
        {"a prompt is cut to its buffer", a_prompt_is_cut_to_its_buffer},
    }, argc, argv);
}
