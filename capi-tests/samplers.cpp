// Chains, custom samplers, and backend samplers, which run inside the graph.
#include "support/runs.h"

static llama_sampler_ptr chain(std::initializer_list<llama_sampler *> members) {
    llama_sampler_ptr made(llama_sampler_chain_init(llama_sampler_chain_default_params()));
    for (llama_sampler * member : members) llama_sampler_chain_add(made.get(), member);
    return made;
}

static std::vector<llama_token> draw(const llama_sampler_ptr & sampler, const llama_context_ptr & context) {
    std::vector<llama_token> tokens(8);
    for (llama_token & token : tokens) token = llama_sampler_sample(sampler.get(), context.get(), -1);
    return tokens;
}

// A context that has decoded one token, with a backend sampler if one is given.
static llama_context_ptr prompted(llama_sampler * attached = nullptr) {
    llama_context_ptr context = start(plain_model());
    CHECK(!attached || llama_set_sampler(context.get(), 0, attached));
    CHECK(process(context, {{0, 0, 1}}) == 0);
    return context;
}

static llama_token & count(const llama_sampler * sampler) {
    return *static_cast<llama_token *>(sampler->ctx);
}

// A custom sampler: it selects the token in its context, and counts up with each that is accepted.
static llama_sampler * counter(llama_token first) {
    static llama_sampler_i table = [] {
        llama_sampler_i table{};
        table.accept = [](llama_sampler * self, llama_token) { count(self)++; };
        table.apply = [](llama_sampler * self, llama_token_data_array * list) { list->selected = count(self); };
        table.clone = [](const llama_sampler * self) { return counter(count(self)); };
        table.free = [](llama_sampler * self) { delete &count(self); };
        return table;
    }();
    return llama_sampler_init(&table, new llama_token(first));
}

static void cloning_copying_and_resetting() {
    const llama_context_ptr context = prompted();
    const auto random = [] { return chain({llama_sampler_init_penalties(N_VOCAB, 4, 2, 0, 0), llama_sampler_init_dist(7)}); };
    for (const auto & make : std::vector<std::function<llama_sampler_ptr()>>{random, [] { return chain({counter(3)}); }}) {
        const llama_sampler_ptr original = make(), target = make();
        const std::vector<llama_token> first = draw(original, context);
        const llama_sampler_ptr clone(llama_sampler_clone(original.get()));
        llama_sampler_copy(original.get(), target.get());
        const std::vector<llama_token> second = draw(original, context);
        CHECK(second != first && draw(clone, context) == second && draw(target, context) == second);
    }
    const llama_sampler_ptr sampler = random();
    const std::vector<llama_token> first = draw(sampler, context);
    llama_sampler_copy(chain({llama_sampler_init_top_k(1), llama_sampler_init_dist(8)}).get(), sampler.get());
    CHECK(logged("different kinds"));
    llama_sampler_reset(sampler.get());
    CHECK(draw(sampler, context) == first);
    CHECK(llama_sampler_get_seed(sampler.get()) == 7 && llama_perf_sampler(sampler.get()).n_sample == 16);
}

static void members_of_a_chain() {
    const llama_context_ptr context = prompted();
    const llama_sampler_ptr sampler = chain({llama_sampler_init_top_k(0), nullptr, counter(5)});
    llama_sampler * first = llama_sampler_chain_get(sampler.get(), 0);
    CHECK(llama_sampler_name(first) == std::string("?top-k") && !llama_sampler_chain_get(first, -1));
    for (llama_sampler * again : {first, sampler.get()}) {
        llama_sampler_chain_add(sampler.get(), again);
        CHECK(logged("in the chain already") && llama_sampler_chain_n(sampler.get()) == 3);
    }
    CHECK(llama_sampler_sample(sampler.get(), context.get(), -1) == LLAMA_TOKEN_NULL);
    CHECK(!llama_sampler_chain_remove(sampler.get(), 1) && !llama_sampler_chain_remove(sampler.get(), -1));
    CHECK(llama_sampler_sample(sampler.get(), context.get(), -1) == 5);
    CHECK(llama_sampler_sample(chain({counter(N_VOCAB)}).get(), context.get(), -1) == LLAMA_TOKEN_NULL);
}

// Makes a logit finite, with minus infinity at 0 like a token that is absent.
static float squashed(float logit) {
    return std::atan(logit) - std::atan(-INFINITY);
}

static Floats left_by_graph(const llama_sampler_ptr & sampler) {
    const llama_context_ptr context = prompted(sampler.get());
    CHECK(llama_sampler_name(llama_sampler_chain_get(sampler.get(), 1))[0] == '+');
    const llama_token * ids = llama_get_sampled_candidates_ith(context.get(), -1);
    const float * logits = llama_get_sampled_logits_ith(context.get(), -1);
    Floats left(N_VOCAB);
    for (size_t at = llama_get_sampled_logits_count_ith(context.get(), -1); at--;) left[ids[at]] = squashed(logits[at]);
    return left;
}

static Floats left_by_cpu(const llama_sampler_ptr & sampler) {
    static const Floats logits = floats(llama_get_logits_ith(prompted().get(), -1), N_VOCAB);
    std::vector<llama_token_data> all;
    for (llama_token id = 0; id < N_VOCAB; id++) all.push_back({id, logits[id], 0});
    llama_token_data_array list{all.data(), all.size(), -1, false};
    llama_sampler_apply(sampler.get(), &list);
    Floats left(N_VOCAB);
    for (size_t at = 0; at < list.size; at++) left[all[at].id] = squashed(all[at].logit);
    return left;
}

// Each sampler runs first, where a logit's index is its token, and after a filter, where it is not.
static void the_graph_agrees_with_the_cpu() {
    static const llama_logit_bias biases[] = {{3, 9}, {5, -INFINITY}, {N_VOCAB + 7, 1}};
    const std::function<llama_sampler *()> samplers[] = {
        [] { return llama_sampler_init_top_k(1000); },
        [] { return llama_sampler_init_top_p(0.5f, 1); },
        [] { return llama_sampler_init_top_p(0, 0); },
        [] { return llama_sampler_init_min_p(0.3f, 0); },
        [] { return llama_sampler_init_min_p(1, 0); },
        [] { return llama_sampler_init_temp(0); },
        [] { return llama_sampler_init_temp_ext(0.8f, 0.4f, 1.5f); },
        [] { return llama_sampler_init_logit_bias(N_VOCAB, 3, biases); },
        [] { return llama_sampler_init_penalties(N_VOCAB, 200, 1.5f, 0.2f, 0.3f); },
    };
    for (const auto & make : samplers) {
        for (int k : {0, 60}) {
            const auto primed = [&] {
                llama_sampler_ptr sampler = chain({llama_sampler_init_top_k(k), make()});
                for (int at = 0; at < 70; at++) llama_sampler_accept(sampler.get(), token_at(at));
                return sampler;
            };
            CHECK(near(left_by_cpu(primed()), left_by_graph(primed())));
        }
    }
}

static void the_graph_draws_what_the_cpu_draws() {
    std::vector<llama_token> texts[2];
    for (bool in_graph : {false, true}) {
        const llama_sampler_ptr sampler = chain({llama_sampler_init_temp(0.7f), llama_sampler_init_dist(11)});
        const llama_context_ptr context = prompted(in_graph ? sampler.get() : nullptr);
        for (llama_pos at = 1; at < 12; at++) {
            CHECK((llama_get_sampled_token_ith(context.get(), -1) != LLAMA_TOKEN_NULL) == in_graph);
            texts[in_graph].push_back(llama_sampler_sample(sampler.get(), context.get(), -1));
            CHECK(process(context, {{0, at, at + 1}}) == 0);
        }
    }
    CHECK(texts[0] == texts[1]);
}

int main(int argc, char ** argv) {
    return run_tests({
        {"cloning, copying and resetting", cloning_copying_and_resetting},
        {"members of a chain", members_of_a_chain},
        {"the graph agrees with the CPU", the_graph_agrees_with_the_cpu},
        {"the graph draws what the CPU draws", the_graph_draws_what_the_cpu_draws},
    }, argc, argv);
}
