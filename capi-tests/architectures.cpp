// What each architecture computes, against llama.cpp.
#include "support/architectures.h"

#include "support/results.h"

const Recorded RECORDED = {
#include "recorded/architectures.inc"
};

int main(int argc, char ** argv) {
    Tests tests;
    for (const auto & entry : blueprints()) {
        tests.emplace_back("'" + entry.first + "'", [entry] {
            const auto & [name, blueprint] = entry;
            const auto model = load(blueprint.write(name));
            expect_recorded(RECORDED, name, results(model.get(), blueprint), 0.02);
            // llama.cpp aborts on PLM with flash attention, so the values recorded without it are used.
            if (name == "plm" && is_recording) return;
            expect_recorded(RECORDED, name == "plm" ? name : name + " by default", results(model.get(), blueprint, by_default), 0.02);
        });
    }
    return run_tests(tests, argc, argv);
}
