#pragma once

struct llama_context;

// Empties the list of LoRA adapters that adapters.cpp keeps for a context.
void forget_adapters(llama_context * context);
