// Lists the devices. Its arguments are steps to take first: `count`, `load_all`, or the path of a plug-in to load.
#include <stdio.h>
#include <string.h>

void ggml_backend_load_all(void);
void * ggml_backend_load(const char * path);
size_t ggml_backend_dev_count(void);
void * ggml_backend_dev_get(size_t index);
const char * ggml_backend_dev_name(void * device);
const char * ggml_backend_dev_description(void * device);

int main(int argc, char ** argv) {
    for (int at = 1; at < argc; at++) {
        if (!strcmp(argv[at], "count")) ggml_backend_dev_count();
        else if (!strcmp(argv[at], "load_all")) ggml_backend_load_all();
        else ggml_backend_load(argv[at]);
    }
    for (size_t index = 0; index < ggml_backend_dev_count(); index++) {
        void * device = ggml_backend_dev_get(index);
        const char * name = ggml_backend_dev_name(device);
        if (strcmp(name, "CPU")) printf("%s:%s\n", name, ggml_backend_dev_description(device));
        else puts(name);
    }
}
