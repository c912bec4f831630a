// MTP (NextN) and draft models, driven as llama.cpp's speculative decoding drives them.
#include "support/drafts.h"
#include "support/results.h"

// From llama-ext.h.
void llama_set_embeddings_layer_inp(llama_context * context, uint32_t layer, bool value);
float * llama_get_embeddings_layer_inp(llama_context * context, uint32_t layer);

const Recorded RECORDED = {
#include "recorded/drafting.inc"
};

constexpr int PROMPT = 20;

// Sets what a token of the batch has besides its id, such as a hidden state.
using Extra = std::function<bool(llama_batch_ext * batch, int index)>;

static llama_embd row(const Floats & rows, int index, size_t n_embd) {
    return {rows.data() + index * n_embd, 1, n_embd};
}

// `add` adds the token or embedding for each position, and `extra` completes it.
static void run(const llama_context_ptr & context, Run span, const std::function<int(llama_batch_ext *, int)> & add, const Extra & extra = {},
                llama_process_type type = LLAMA_PROCESS_TYPE_DECODE) {
    const llama_batch_ext_ptr batch(llama_batch_ext_init(context.get()));
    for (llama_pos at = span.from; at < span.to; at++) {
        const int index = add(batch.get(), at);
        const llama_pos positions[] = {at, at, at, 0};
        CHECK(llama_batch_ext_set_pos(batch.get(), index, positions) && llama_batch_ext_set_output_logits(batch.get(), index, true));
        CHECK(!extra || extra(batch.get(), index));
    }
    CHECK(llama_process(context.get(), type, batch.get()) == 0);
}

// The logits, with 0 for a token that is ruled out.
static Floats run_tokens(const llama_context_ptr & context, Run span, const Extra & extra) {
    run(context, span, [](llama_batch_ext * batch, int at) { return llama_batch_ext_add_token(batch, 0, token_at(at)); }, extra);
    Floats logits = floats(llama_get_logits(context.get()), N_VOCAB * (span.to - span.from));
    std::replace(logits.begin(), logits.end(), -INFINITY, 0.0f);
    return logits;
}

static Floats hidden_states(const llama_context_ptr & context, int count) {
    return floats(llama_get_embeddings_nextn(context.get()), count * llama_model_n_embd_out(llama_get_model(context.get())));
}

static llama_context_ptr start_draft(const llama_context_ptr & target, llama_model * model, llama_context_type type) {
    auto draft = start(model, [&](auto & params) {
        exactly(params);
        params.ctx_type = type, params.ctx_other = target.get();
    });
    llama_set_embeddings_nextn(draft.get(), true, true);
    return draft;
}

static llama_model_ptr load_with_mtp(const std::string & name, const Blueprint & blueprint) {
    llama_model_params params = llama_model_default_params();
    params.load_mtp = true;
    llama_model_ptr model = load(blueprint.write(name), params);
    CHECK(model);
    return model;
}

// Prefills the MTP layer with the target's hidden states, and then drafts from its own. The target's pass through the
// host or stay on the device.
static Floats run_mtp(llama_model * model, bool on_device) {
    const auto target = start(model, exactly), draft = start_draft(target, model, LLAMA_CONTEXT_TYPE_MTP);
    const size_t n_embd = llama_model_n_embd_out(model);
    llama_set_embeddings_nextn(target.get(), true, false);
    if (on_device) CHECK(llama_set_embeddings_nextn_dev(target.get(), true) && llama_set_ctx_state_src(draft.get(), target.get()));
    Floats all = decode(target, {{0, 0, PROMPT}}), given(PROMPT * n_embd);
    if (on_device) CHECK(llama_get_embeddings_nextn_rows(target.get(), 0, PROMPT, given.data()));
    else given = hidden_states(target, PROMPT);
    all = all + given + run_tokens(draft, {0, 1, PROMPT + 1}, [&](llama_batch_ext * batch, int index) {
        return on_device ? llama_batch_ext_set_embd_state_row(batch, index, index) : llama_batch_ext_set_embd_state(batch, index, row(given, index, n_embd));
    });
    const Floats own = hidden_states(draft, PROMPT);
    llama_set_nextn_layer_offset(draft.get(), llama_model_n_layer_nextn(model) - 1);
    if (llama_model_n_layer_nextn(model) > 1) llama_memory_clear(llama_get_memory(draft.get()), true);
    return all + own + run_tokens(draft, {0, PROMPT + 1, PROMPT + 2}, [&](llama_batch_ext * batch, int index) {
        return llama_batch_ext_set_embd_state(batch, index, row(own, PROMPT - 1, n_embd));
    });
}

static llama_context_ptr target_with_layer_inputs() {
    auto target = start(plain_model(), exactly);
    for (int layer = 0; layer < N_LAYER; layer++) llama_set_embeddings_layer_inp(target.get(), layer, true);
    return target;
}

// Hands the target's layer inputs to the draft, through the host.
static void pass_features(const llama_context_ptr & target, const llama_context_ptr & draft, llama_process_type type) {
    Floats features;
    for (int at = 0; at < PROMPT * N_LAYER; at++) {
        features = features + floats(llama_get_embeddings_layer_inp(target.get(), at % N_LAYER) + at / N_LAYER * N_EMBD, N_EMBD);
    }
    const auto add = [&](llama_batch_ext * batch, int at) { return llama_batch_ext_add_embd(batch, 0, row(features, at, N_LAYER * N_EMBD)); };
    run(draft, {0, 0, PROMPT}, add, {}, type);
}

static Floats run_eagle3(llama_model * model) {
    const auto target = target_with_layer_inputs(), draft = start_draft(target, model, LLAMA_CONTEXT_TYPE_DEFAULT);
    decode(target, {{0, 0, PROMPT}});
    pass_features(target, draft, LLAMA_PROCESS_TYPE_ENCODE);
    Floats all;
    for (const Run span : {Run{0, 0, PROMPT}, Run{0, PROMPT, PROMPT + 1}}) {
        const Floats given = hidden_states(draft, PROMPT);
        all = all + given + run_tokens(draft, span, [&](llama_batch_ext * batch, int index) {
            return llama_batch_ext_set_embd_token(batch, index, row(given, span.from ? PROMPT - 1 : index, N_EMBD));
        });
    }
    return all;
}

// The score of each pair of candidates, at the index of the later token. Candidates may come in any order.
static Floats pair_scores(const Floats & lattice) {
    Floats scores(BLOCK * N_VOCAB);
    for (int position = 1; position < BLOCK; position++) {
        const float * own = &lattice[position * N_EMBD];
        for (int pair = 0; pair < CANDIDATES * (position == 1 ? 1 : CANDIDATES); pair++) {
            const float earlier = position == 1 ? 0 : own[pair / CANDIDATES - N_EMBD];
            scores.at(position * N_VOCAB + own[pair % CANDIDATES]) += own[CANDIDATES + pair] * (1 + earlier / N_VOCAB);
        }
    }
    return scores;
}

// A block's logits, and the output of its head.
static std::vector<Floats> run_dflash(llama_model * model, bool on_device) {
    const auto target = target_with_layer_inputs(), draft = start_draft(target, model, LLAMA_CONTEXT_TYPE_DEFAULT);
    const llama_dflash_variant variant = llama_model_dflash_variant(model);
    const bool has_lattice = variant == LLAMA_DFLASH_VARIANT_DFLASH2 || variant == LLAMA_DFLASH_VARIANT_LILICORR;
    llama_set_embeddings_nextn(draft.get(), true, !has_lattice);
    llama_set_causal_attn(draft.get(), false);
    llama_set_embeddings_layer_inp_dev(target.get(), on_device);
    CHECK(llama_supports_embd_row(draft.get()) == on_device);
    decode(target, {{0, 0, PROMPT}});
    if (on_device) run(draft, {0, 0, PROMPT}, [](llama_batch_ext * batch, int at) { return llama_batch_ext_add_embd_row(batch, 0, at); });
    else pass_features(target, draft, LLAMA_PROCESS_TYPE_DECODE);
    const Floats anchors = variant == LLAMA_DFLASH_VARIANT_LILICORR ? hidden_states(draft, PROMPT) : Floats();
    const Floats logits = run_tokens(draft, {0, PROMPT, PROMPT + BLOCK}, [&](llama_batch_ext * batch, int index) {
        return anchors.empty() || llama_batch_ext_set_embd_state(batch, index, row(anchors, PROMPT - 1, N_EMBD));
    });
    if (variant == LLAMA_DFLASH_VARIANT_DFLASH) return {logits};
    return {logits, has_lattice ? pair_scores(hidden_states(draft, BLOCK)) : hidden_states(draft, BLOCK)};
}

static void assisted() {
    const auto big = load(assisted_target().write("assisted")), small = load_with_mtp("assistant", assistant());
    const auto target = start(big.get(), exactly), draft = start_draft(target, small.get(), LLAMA_CONTEXT_TYPE_MTP);
    CHECK(llama_get_ctx_other(draft.get()) == target.get());
    llama_set_embeddings_nextn(target.get(), true, true);
    decode(target, {{0, 0, PROMPT}});
    Floats given = floats(llama_get_embeddings_nextn_ith(target.get(), PROMPT - 1), N_EMBD), all;
    for (int step = 0; step < 2; step++) {
        all = all + run_tokens(draft, {0, PROMPT, PROMPT + 1}, [&](llama_batch_ext * batch, int index) {
            return llama_batch_ext_set_embd_state(batch, index, row(given, 0, N_EMBD));
        });
        all = all + (given = hidden_states(draft, 1));
    }
    expect_recorded(RECORDED, "assistant", all);
    CHECK(last_position(target, 0) == PROMPT - 1);
}

// The encoder has more outputs than a sampler may read, and a context that takes no hidden states is offered one.
static void callers_habits() {
    const auto model = load_with_mtp("eagle3", drafts().at("eagle3"));
    const llama_sampler_ptr chain(llama_sampler_chain_init(llama_sampler_chain_default_params()));
    llama_sampler_chain_add(chain.get(), llama_sampler_init_top_k(10));
    const auto target = target_with_layer_inputs();
    const auto draft = start(model.get(), [&](auto & params) { params.ctx_other = target.get(), params.n_outputs_max_per_seq = 1; });
    CHECK(llama_set_sampler(draft.get(), 0, chain.get()));
    const Floats state(N_EMBD);
    run_tokens(target, {0, 0, PROMPT}, [&](llama_batch_ext * batch, int index) { return !llama_batch_ext_set_embd_state(batch, index, row(state, 0, N_EMBD)); });
    pass_features(target, draft, LLAMA_PROCESS_TYPE_ENCODE);
    CHECK(errors.empty());
}

static void refusals() {
    llama_context_params params = small_params();
    const auto borrower = load_with_mtp("dflash", drafts().at("dflash"));
    CHECK(!llama_context_ptr(llama_init_from_model(borrower.get(), params)) && logged("ctx_other"));
    params.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    CHECK(!llama_context_ptr(llama_init_from_model(plain_model(), params)) && logged("predict"));
    Blueprint astray = drafts().at("eagle3 with its own tokens");
    astray.edit = [edit = astray.edit](Weights & weights) { edit(weights), weights["d2t"].values[3] = N_VOCAB; };
    CHECK(!load(astray.write("astray")) && logged("d2t"));
}

int main(int argc, char ** argv) {
    Tests tests;
    for (const auto & entry : mtp_models()) {
        tests.emplace_back("'" + entry.first + "'", [entry] {
            const auto model = load_with_mtp(entry.first, entry.second);
            const Floats values = run_mtp(model.get(), false);
            expect_recorded(RECORDED, entry.first, values);
            CHECK(near(values, run_mtp(model.get(), true)));
        });
    }
    for (const auto & entry : drafts()) {
        tests.emplace_back("'" + entry.first + "'", [entry] {
            const auto & [name, blueprint] = entry;
            const auto model = load_with_mtp(name, blueprint);
            if (blueprint.architecture == "eagle3") return expect_recorded(RECORDED, name, run_eagle3(model.get()));
            const std::vector<Floats> values = run_dflash(model.get(), false);
            expect_recorded(RECORDED, name, values[0]);
            if (values.size() > 1) expect_recorded(RECORDED, name + ": head", values[1]);
            CHECK(near(values.back(), run_dflash(model.get(), true).back()));
        });
    }
    tests.insert(tests.end(), {{"'assistant'", assisted}, {"habits", callers_habits}, {"refusals", refusals}});
    return run_tests(tests, argc, argv);
}
