// A mock GPU backend that only lists its device. Macros give its FAMILY, its ENTRY and the device's DESCRIPTION.
// With HIDE_THE_APPS_GPU set, the app's has no device.
#include <stdlib.h>
#include <string.h>

// The layouts of API version 3.
static struct {
    int api_version;
    void * functions[4], * context;
} registration;
static struct {
    void * functions[15], * registration, * context;
} device;

const char * ggml_commit(void);

static const char * family(void) { return FAMILY; }
static size_t device_count(void) { return !(getenv("HIDE_THE_APPS_GPU") && !strcmp(DESCRIPTION, "app")); }
static void * get_device(void) { return &device; }
static const char * name(void) { return FAMILY "0"; }
// It must be bound to our ggml, and not to the one that it was built with.
static const char * description(void) { return strstr(ggml_commit(), "guanaco") ? DESCRIPTION : "on the wrong ggml"; }
static int type_gpu(void) { return 1; }

void * ENTRY(void) {
    registration = (typeof(registration)){3, {family, device_count, get_device}};
    device = (typeof(device)){{name, description, NULL, type_gpu}, &registration};
    return &registration;
}
