// A stand-in for NVRTC 13. Its "machine code" is a line of options for the emulator, and then the text. It also leaves
// each text in the folder that MOCK_CUDA_TEXTS names, for the real NVRTC.
#include <algorithm>
#include <cstring>
#include <fstream>
#include <string>

namespace {

constexpr int ARCHITECTURES[] = {75, 80, 86, 89, 90};

struct Program {
    std::string text, image;
};

}

extern "C" {

int nvrtcVersion(int * major, int * minor) { return *major = 13, *minor = 0, 0; }
int nvrtcGetNumSupportedArchs(int * count) { return *count = std::size(ARCHITECTURES), 0; }
int nvrtcGetSupportedArchs(int * all) { return memcpy(all, ARCHITECTURES, sizeof ARCHITECTURES), 0; }
int nvrtcCreateProgram(Program ** program, const char * text, const char *, int, void *, void *) { return *program = new Program{text}, 0; }
int nvrtcDestroyProgram(Program ** program) { return delete *program, 0; }
int nvrtcGetProgramLogSize(Program *, size_t * size) { return *size = 1, 0; }
int nvrtcGetProgramLog(Program *, char * log) { return *log = 0; }
int nvrtcGetCUBINSize(Program * program, size_t * size) { return *size = program->image.size() + 1, 0; }
int nvrtcGetCUBIN(Program * program, char * image) { return strcpy(image, program->image.c_str()), 0; }

int nvrtcCompileProgram(Program * program, int count, const char ** options) {
    int architecture = 0;
    if (std::none_of(options, options + count, [&](auto it) { return sscanf(it, "--gpu-architecture=sm_%d", &architecture) == 1; })) return 5;
    program->image = "-D__CUDA_ARCH__=" + std::to_string(architecture >= 80 ? 800 : 750) + "\n" + program->text;
    if (const char * folder = getenv("MOCK_CUDA_TEXTS")) {
        std::ofstream(folder + ("/" + std::to_string(std::hash<std::string>()(program->text)) + ".cu")) << program->text;
    }
    return 0;
}

}
