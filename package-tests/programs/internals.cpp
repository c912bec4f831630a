// Uses the C++ internals of llama.cpp v0.9.0 as node-llama-cpp does.
#include <cassert>
#include <cstdint>
#include <string>
#include <vector>

struct llama_grammar;
struct llama_vocab;
enum llm_arch : int { LLM_ARCH_UNKNOWN = 169 };

llama_grammar * llama_grammar_init_impl(const llama_vocab *, const char *, const char *, bool, const char **, size_t, const int *, size_t);
void llama_grammar_free_impl(llama_grammar *);
void llama_grammar_accept(llama_grammar *, uint32_t);
std::vector<std::vector<const void *>> & llama_grammar_get_stacks(llama_grammar *);
std::vector<uint32_t> unicode_cpts_from_utf8(const std::string &);
std::vector<llm_arch> llm_arch_all();
const char * llm_arch_name(llm_arch);
llm_arch llm_arch_from_string(const std::string &);
bool llm_arch_is_recurrent(const llm_arch &);
bool llm_arch_is_hybrid(const llm_arch &);

static llama_grammar * parse(const char * text) { return llama_grammar_init_impl(nullptr, text, "root", false, nullptr, 0, nullptr, 0); }

static std::string match(const std::string & text) {
    llama_grammar * grammar = parse("root ::= \"caf\" [eé] \"s\"?");
    const auto & stacks = llama_grammar_get_stacks(grammar);
    for (const uint32_t code_point : unicode_cpts_from_utf8(text)) llama_grammar_accept(grammar, code_point);
    const std::string outcome = stacks.empty() ? "wrong" : stacks[0].empty() ? "whole" : "partial";
    llama_grammar_free_impl(grammar);
    return outcome;
}

int main() {
    assert(!parse("root ::= missing"));
    assert(match("café") == "whole" && match("cafes") == "whole");
    assert(match("caf") == "partial");
    assert(match("cafè") == "wrong" && match("xcafe") == "wrong" && match("cafess") == "wrong");

    assert(llm_arch_from_string("no such thing") == LLM_ARCH_UNKNOWN);
    assert(llm_arch_all().size() > LLM_ARCH_UNKNOWN);
    for (const llm_arch arch : llm_arch_all()) assert(arch != LLM_ARCH_UNKNOWN && llm_arch_from_string(llm_arch_name(arch)) == arch);
    assert(llm_arch_is_recurrent(llm_arch_from_string("mamba")) && !llm_arch_is_recurrent(llm_arch_from_string("jamba")));
    assert(llm_arch_is_hybrid(llm_arch_from_string("jamba")) && !llm_arch_is_hybrid(llm_arch_from_string("llama")));
}
