// Times decode with fixed CPU shares of the MoE cache's misses, and with the measured one. See docs/testing.md.
//
// The contexts take turns token by token on one text, so that a busy machine slows them alike.
#include <chrono>

#include "../support/devices.h"

struct Candidate {
    std::string share;
    llama_context_ptr context;
    double seconds = 0;
};

static void compare(const std::string & path, size_t cache_mib, int n_tokens) {
    const auto model = load_on({test_devices()[0]}, path, keep_experts_on_host);
    std::vector<Candidate> candidates;
    for (const char * share : {"0", "0.25", "0.5", "0.75", "0.9", "1", "auto"}) {
        setenv("GUANACO_MOE_CPU_SHARE", share[0] == 'a' ? share : "", true);
        candidates.push_back({share, start(model.get(), [&](auto & params) {
            params.n_seq_max = params.n_threads = 1, params.n_ctx = n_tokens, params.n_ubatch = 1;
            params.moe_cache_size = cache_mib << 20, params.moe_cache_cpu_share = atof(share);
        })});
    }
    const llama_sampler_ptr sampler(llama_sampler_init_dist(1));
    llama_token token = llama_vocab_bos(llama_model_get_vocab(model.get()));
    const int n_warmup = n_tokens / 4;
    for (int step = 0; step < n_tokens; step++) {
        for (Candidate & candidate : candidates) {
            const auto started = std::chrono::steady_clock::now();
            CHECK(llama_decode(candidate.context.get(), llama_batch_get_one(&token, 1)) == 0);
            llama_synchronize(candidate.context.get());
            if (step >= n_warmup) candidate.seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
        }
        token = llama_sampler_sample(sampler.get(), candidates[0].context.get(), -1);
    }
    double best = INFINITY;
    for (const Candidate & candidate : candidates) {
        printf("share %-4s %7.2f ms a token\n", candidate.share.c_str(), 1000 * candidate.seconds / (n_tokens - n_warmup));
        if (candidate.share != "auto") best = std::min(best, candidate.seconds);
    }
    printf("auto takes %.2f times as long as the best fixed share\n", candidates.back().seconds / best);
}

int main(int argc, char ** argv) {
    if (argc != 4) return fprintf(stderr, "usage: %s MODEL.gguf CACHE_MIB TOKENS\n", argv[0]), 2;
    return run_tests({{"comparison", [&] { compare(argv[1], atoi(argv[2]), atoi(argv[3])); }}}, 1, argv);
}
