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
            expect_recorded(RECORDED, name, results(load(blueprint.write(name)).get(), blueprint), 0.02);
        });
    }
    return run_tests(tests, argc, argv);
}
