// The functions that take or return a struct whose layout depends on the release.

#include <unordered_map>
#include <vector>

#include "adapters.h"
#include "engine.h"

extern "C" llama_model * guanaco_model_describe(gguf_context * metadata, llama_model_params params);

// A struct that the app passes by value. It is the last argument and lies in memory, and only its own bytes are read.
struct Argument {
    alignas(8) char bytes[sizeof(llama_context_params)];
};

// A struct that the app gets by value. A type that cannot be copied is built right in the caller's memory, so only the
// bytes of the app's struct are written.
struct Result {
    template <typename Ours> Result(Struct of, const Ours & ours) { guanaco_to_app(of, &ours, this); }
    Result(const Result &) = delete;
    ~Result() {}
    char first_byte;
};

static llama_model_params model_params(const Argument & theirs) {
    llama_model_params ours = ENGINE(llama_model_default_params)();
    guanaco_from_app(MODEL_PARAMS, &theirs, &ours);
    return ours;
}

REDEFINE(Result, llama_model_default_params, ()) { return {MODEL_PARAMS, ENGINE(llama_model_default_params)()}; }

REDEFINE(Result, llama_context_default_params, ()) { return {CONTEXT_PARAMS, ENGINE(llama_context_default_params)()}; }

REDEFINE(Result, llama_model_quantize_default_params, ()) {
    return {QUANTIZE_PARAMS, ENGINE(llama_model_quantize_default_params)()};
}

REDEFINE(Result, llama_perf_context, (const llama_context * context)) {
    return {PERF_CONTEXT_DATA, ENGINE(llama_perf_context)(context)};
}

REDEFINE(llama_model *, llama_model_load_from_file, (const char * path, Argument params)) {
    return ENGINE(llama_model_load_from_file)(path, model_params(params));
}

extern "C" llama_model * llama_load_model_from_file(const char * path, Argument params) {
    return ENGINE(llama_model_load_from_file)(path, model_params(params));
}

REDEFINE(llama_model *, llama_model_load_from_file_ptr, (FILE * file, Argument params)) {
    return ENGINE(llama_model_load_from_file_ptr)(file, model_params(params));
}

REDEFINE(llama_model *, llama_model_load_from_splits, (const char ** paths, size_t n_paths, Argument params)) {
    return ENGINE(llama_model_load_from_splits)(paths, n_paths, model_params(params));
}

REDEFINE(llama_model *, llama_model_init_from_user,
         (gguf_context * metadata, llama_model_set_tensor_data_t set_data, void * user_data, Argument params)) {
    const llama_model_params ours = model_params(params);
    // node-llama-cpp patches its llama.cpp to do this, and estimates a model's memory so.
    if (ours.no_alloc && metadata && gguf_get_n_tensors(metadata) > 0) return guanaco_model_describe(metadata, ours);
    return ENGINE(llama_model_init_from_user)(metadata, set_data, user_data, ours);
}

static llama_context * new_context(llama_model * model, const Argument & params) {
    llama_context_params ours = ENGINE(llama_context_default_params)();
    guanaco_from_app(CONTEXT_PARAMS, &params, &ours);
    if (ours.cb_eval) {
        write_log(GGML_LOG_LEVEL_ERROR, "guanaco: cb_eval is refused: the app's llama.cpp numbers ggml's operators "
                                        "differently, so the callback would take one for another");
        return nullptr;
    }
    llama_context * context = ENGINE(llama_init_from_model)(model, ours);
    // An earlier context may have had this address.
    forget_adapters(context);
    return context;
}

REDEFINE(llama_context *, llama_init_from_model, (llama_model * model, Argument params)) {
    return new_context(model, params);
}

extern "C" llama_context * llama_new_context_with_model(llama_model * model, Argument params) {
    return new_context(model, params);
}

// The lists for the quantize parameters, which before b8646 point to C++ containers.
class QuantizeLists {
    struct TensorType {
        std::string pattern;
        ggml_type type;
    };

    std::vector<llama_model_imatrix_data> imatrix;
    std::vector<llama_model_tensor_override> tensor_types;
    std::vector<int32_t> prune_layers;

    template <typename Container> static const Container & container(const void * pointer) {
        return *static_cast<const Container *>(pointer);
    }

public:
    void replace_containers(llama_model_quantize_params & params) {
        if (params.imatrix) {
            for (const auto & [name, values] : container<std::unordered_map<std::string, std::vector<float>>>(params.imatrix)) {
                imatrix.push_back({name.c_str(), values.data(), values.size()});
            }
            imatrix.push_back({});
            params.imatrix = imatrix.data();
        }
        if (params.kv_overrides) {
            // The vector already ends with an empty key.
            params.kv_overrides = container<std::vector<llama_model_kv_override>>(params.kv_overrides).data();
        }
        if (params.tt_overrides) {
            for (const TensorType & entry : container<std::vector<TensorType>>(params.tt_overrides)) {
                tensor_types.push_back({entry.pattern.c_str(), entry.type});
            }
            tensor_types.push_back({nullptr, GGML_TYPE_COUNT});
            params.tt_overrides = tensor_types.data();
        }
        if (params.prune_layers) {
            prune_layers = container<std::vector<int32_t>>(params.prune_layers);
            prune_layers.push_back(-1);
            params.prune_layers = prune_layers.data();
        }
    }
};

REDEFINE(uint32_t, llama_model_quantize, (const char * input, const char * output, const void * params)) {
    if (!params) return ENGINE(llama_model_quantize)(input, output, nullptr);
    llama_model_quantize_params ours = ENGINE(llama_model_quantize_default_params)();
    guanaco_from_app(QUANTIZE_PARAMS, params, &ours);
    QuantizeLists lists;
    if (guanaco_app_is_before("b8646")) lists.replace_containers(ours);
    return ENGINE(llama_model_quantize)(input, output, &ours);
}

// It assumed that the host has memory without end, so it changed something only where there was a GPU.
extern "C" int llama_params_fit(const char *, void *, void *, float *, void *, size_t *, uint32_t, ggml_log_level) {
    enum { SUCCESS, FAILURE };
    if (!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) && !ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU)) {
        return SUCCESS;
    }
    write_log(GGML_LOG_LEVEL_WARN, "guanaco: the settings are not fitted to the GPU's memory: choose -ngl and -c yourself");
    return FAILURE;
}
