#include <ggml-cpu.h>
#include <stdio.h>

int main(void) {
    struct ggml_context * context = ggml_init((struct ggml_init_params){1 << 20, NULL, false});
    struct ggml_tensor * square = ggml_sqr(context, ggml_new_f32(context, 7));
    struct ggml_cgraph * graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, square);
    ggml_graph_compute_with_ctx(context, graph, 1);
    printf("%g\n", ggml_get_f32_1d(square, 0));
    ggml_free(context);
}
