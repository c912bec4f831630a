// A mock of llama.cpp's libraries, and of its CPU plug-in. A macro chooses which.
#include <stdlib.h>

#ifndef OWNER
#define OWNER "theirs"
#endif

#if defined IS_LLAMA
const char * llama_version(void) { return OWNER; }
void llama_of_the_future(void) {}
#elif defined IS_GGML_BASE
const char * ggml_commit(void) { return OWNER; }
const char * ggml_backend_dev_name(void * device) { abort(); }
const char * ggml_backend_dev_description(void * device) { abort(); }
#elif defined IS_GGML
void * ggml_backend_load(const char * path) { abort(); }
void * ggml_backend_dev_get(size_t index) { abort(); }
void ggml_backend_load_all(void) {}
size_t ggml_backend_dev_count(void) { return 0; }
#elif defined IS_PLUGIN
int ggml_backend_score(void) { return 1000; }
void * ggml_backend_init(void) { abort(); }
#endif
