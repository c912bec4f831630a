// GLSL's vectors of four, which CUDA C++ lacks.
typedef unsigned int uint;

template <typename T> struct alignas(4 * sizeof(T)) Four {
    T x, y, z, w;

    Four() = default;
    explicit Four(T all) : x(all), y(all), z(all), w(all) {}
    Four(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}

    T & operator[](uint i) { return i == 0u ? x : i == 1u ? y : i == 2u ? z : w; }

#define OPERATOR(op)                                                                            \
    Four operator op(Four b) const { return Four(x op b.x, y op b.y, z op b.z, w op b.w); }     \
    Four operator op(T b) const { return Four(x op b, y op b, z op b, w op b); }
    OPERATOR(+) OPERATOR(-) OPERATOR(*) OPERATOR(/) OPERATOR(%)
    OPERATOR(&) OPERATOR(|) OPERATOR(^) OPERATOR(<<) OPERATOR(>>)
#undef OPERATOR
};
