// Says whose libraries it has. Its arguments follow, a line each, and their number is its exit status.
#include <stdio.h>

const char * llama_version(void);
const char * ggml_commit(void);
void ggml_backend_load_all(void);
void llama_of_the_future(void);

int main(int argc, char ** argv) {
#ifdef FUTURE
    llama_of_the_future();
#endif
    ggml_backend_load_all();
    printf("%s %s\n", llama_version(), ggml_commit());
    for (int at = 1; at < argc; at++) puts(argv[at]);
    return argc - 1;
}
