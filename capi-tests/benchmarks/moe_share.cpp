// Times generation with fixed CPU shares of the MoE cache's misses, and with the measured one. See docs/moe-cache.md.
//
// The contexts take turns token by token on one text, so that a busy machine slows them alike.
#include <chrono>

#include "../support/devices.h"

struct Entrant {
    std::string share;
    llama_context_ptr context;
    double seconds = 0;
};

static void compare(const std::string & path, size_t cache_mib, int n_tokens) {
    const auto model = load_on({test_devices()[0]}, path, keep_experts_on_host);
    std::vector<Entrant> entrants;
    for (const char * share : {"0", "0.25", "0.5", "0.75", "0.9", "1", "auto"}) {
        setenv("GUANACO_MOE_CPU_SHARE", share[0] == 'a' ? share : "", true);
        entrants.push_back({share, start(model.get(), [&](auto & params) {
            params.n_seq_max = params.n_threads = 1, params.n_ctx = n_tokens, params.n_ubatch = 1;
            params.moe_cache_size = cache_mib << 20, params.moe_cache_cpu_share = atof(share);
        })});
    }
    const llama_sampler_ptr sampler(llama_sampler_init_dist(1));
    llama_token token = llama_vocab_bos(llama_model_get_vocab(model.get()));
    const int n_warming = n_tokens / 4;
    for (int step = 0; step < n_tokens; step++) {
        for (Entrant & entrant : entrants) {
            const auto started = std::chrono::steady_clock::now();
            CHECK(llama_decode(entrant.context.get(), llama_batch_get_one(&token, 1)) == 0);
            llama_synchronize(entrant.context.get());
            if (step >= n_warming) entrant.seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
        }
        token = llama_sampler_sample(sampler.get(), entrants[0].context.get(), -1);
    }
    double best = INFINITY;
    for (const Entrant & entrant : entrants) {
        printf("share %-4s %7.2f ms a token\n", entrant.share.c_str(), 1000 * entrant.seconds / (n_tokens - n_warming));
        if (entrant.share != "auto") best = std::min(best, entrant.seconds);
    }
    printf("auto takes %.2f times as long as the best fixed share\n", entrants.back().seconds / best);
}

int main(int argc, char ** argv) {
    if (argc != 4) return fprintf(stderr, "usage: %s MODEL.gguf CACHE_MIB TOKENS\n", argv[0]), 2;
    return run_tests({{"comparison", [&] { compare(argv[1], atoi(argv[2]), atoi(argv[3])); }}}, 1, argv);
}
