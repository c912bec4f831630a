// Tests that change the whole process, and so run in a child.
#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

inline void in_child(const std::function<void()> & test) {
    fflush(nullptr);
    const pid_t child = fork();
    if (child == 0) {
        try {
            test();
        } catch (const Failure & failure) {
            fprintf(stderr, "%s\n", failure.what.c_str());
            _exit(1);
        }
        _exit(0);
    }
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child);
    if (status != 0) throw Failure{"the child ended with status " + std::to_string(status)};
}

// For a test that this machine or user cannot run.
inline void skipped(const char * reason) {
    fprintf(stderr, "skipped: %s\n", reason);
}
