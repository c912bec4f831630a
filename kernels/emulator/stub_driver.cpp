// The toolkit's libcuda.so, which is only for linking, and which users have on their library path.
extern "C" int cuInit(unsigned) {
    constexpr int STUB_LIBRARY = 34;
    return STUB_LIBRARY;
}
