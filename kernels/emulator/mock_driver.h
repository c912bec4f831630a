// What the mocks of NVIDIA's libraries share.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <functional>

#define DEMAND(...) ((__VA_ARGS__) ? void() : (fprintf(stderr, "%s demands %s\n", __func__, #__VA_ARGS__), abort()))

// Gives a stream work, which counts as a launch of a kernel with that text.
int queue_library_call(void * stream, const char * text, std::function<void()> work);
