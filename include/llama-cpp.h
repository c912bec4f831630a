// C++ pointers that own libllama's objects: `llama_model_ptr` and so on.

#pragma once

#include <memory>

#include "ggml-cpp.h"
#include "llama.h"

GGML_DECLARE_OWNER(llama_model, llama_model_free);
GGML_DECLARE_OWNER(llama_context, llama_free);
GGML_DECLARE_OWNER(llama_sampler, llama_sampler_free);
GGML_DECLARE_OWNER(llama_adapter_lora, llama_adapter_lora_free);
GGML_DECLARE_OWNER(llama_batch_ext, llama_batch_ext_free);
