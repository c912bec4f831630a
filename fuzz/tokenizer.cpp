// A vocabulary, and a text for it under the key `text`.
#include "support/headers.h"

static void round_trip(const llama_vocab * vocab, const Bytes & text, bool special) {
    const int32_t needed = llama_tokenize(vocab, text.data(), text.size(), nullptr, 0, special, special);
    if (needed == INT_MIN) return;
    std::vector<llama_token> tokens(-needed);
    CHECK(llama_tokenize(vocab, text.data(), text.size(), tokens.data(), tokens.size(), special, special) == -needed);
    for (const llama_token token : tokens) CHECK(token >= 0 && token < llama_vocab_n_tokens(vocab));
    Bytes back(-llama_detokenize(vocab, tokens.data(), tokens.size(), nullptr, 0, special, special), 0);
    CHECK(llama_detokenize(vocab, tokens.data(), tokens.size(), back.data(), back.size(), special, special) == int32_t(back.size()));
}

static bool attempt(const Bytes & input) {
    const Metadata header = parse_header(input);
    const int64_t key = header ? gguf_find_key(header.get(), "text") : -1;
    if (key < 0 || gguf_get_kv_type(header.get(), key) != GGUF_TYPE_ARRAY || gguf_get_arr_type(header.get(), key) != GGUF_TYPE_UINT8) return false;
    const size_t length = gguf_get_arr_n(header.get(), key);
    const Bytes text = length ? Bytes(static_cast<const char *>(gguf_get_arr_data(header.get(), key)), length) : "";
    const llama_model_ptr model = load_vocabulary(input);
    if (!model) return false;

    const llama_vocab * vocab = llama_model_get_vocab(model.get());
    for (const llama_token role : {llama_vocab_bos(vocab), llama_vocab_eos(vocab), llama_vocab_sep(vocab), llama_vocab_nl(vocab), llama_vocab_pad(vocab)}) {
        CHECK(role >= LLAMA_TOKEN_NULL && role < llama_vocab_n_tokens(vocab));
    }
    Bytes pieces;
    for (llama_token token = 0; token < std::min(llama_vocab_n_tokens(vocab), 24); token++) {
        char piece[64];
        pieces.append(piece, std::max(0, llama_token_to_piece(vocab, token, piece, sizeof piece, token % 2, true)));
    }
    round_trip(vocab, text, false), round_trip(vocab, text, true), round_trip(vocab, pieces, true);
    return errors.empty();
}

static std::vector<Bytes> seeds() {
    std::vector<Metadata> files;
    for (const char * family : {"llama", "gemma4", "hybriddna", "bert", "t5", "rwkv", "plamo2", "plamo3"}) files.push_back(vocabulary(family));
    std::istringstream pres("default falcon starcoder chameleon llama3 jais-2 k2-horizon kimi-k2 qwen2 qwen35 seed-coder exaone-moe tekken "
                            "tekken-num3 nemotron-3.5-embed gpt-4o tiny_aya youtu flint deepseek-llm deepseek-coder deepseek-v3");
    for (std::string pre; pres >> pre;) files.push_back(vocabulary("gpt2", pre));

    // A precompiled charsmap: the size of its trie, a trie that takes "a" to the first replacement, and that replacement.
    std::vector<uint32_t> map(1 + 256 + 1);
    map[0] = 1024, map[1 + 'a'] = 'a' | 1 << 8 | 1 << 10, map[1 + ('a' ^ 1)] = 1u << 31, map.back() = 'b';
    files.push_back(vocabulary("t5"));
    gguf_set_arr_data(files.back().get(), "tokenizer.ggml.precompiled_charsmap", GGUF_TYPE_UINT8, map.data(), 4 * map.size());

    const Bytes text = "<s> ab É e\xcc\x81 語かな 12345's\r\n\n  <think>!? <dna>ACGTACG</dna>\xff😀";
    std::vector<Bytes> all;
    for (const Metadata & file : files) {
        // Leaves the mutator the keys that matter.
        for (const char * key : {"llama.vocab_size", "llama.feed_forward_length", "llama.attention.head_count_kv", "llama.attention.layer_norm_epsilon"}) gguf_remove_key(file.get(), key);
        gguf_set_arr_data(file.get(), "text", GGUF_TYPE_UINT8, text.data(), text.size());
        all.push_back(header_bytes(file));
    }
    return all;
}
