// Before b8646, LoRA adapters were added to a context and removed from it one by one. libllama takes the whole list.

#include "adapters.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "engine.h"

namespace {

struct Entry {
    llama_adapter_lora * adapter;
    float scale;
};

using List = std::vector<Entry>;

// They are never destroyed, since an app may free a context in an exit handler.
std::mutex & lock = *new std::mutex;
std::map<llama_context *, List> & lists = *new std::map<llama_context *, List>;

List list_of(llama_context * context) {
    const std::lock_guard guard(lock);
    return lists[context];
}

List::iterator find(List & list, llama_adapter_lora * adapter) {
    return std::find_if(list.begin(), list.end(), [&](const Entry & entry) { return entry.adapter == adapter; });
}

int32_t set_adapters(llama_context * context, const List & list) {
    std::vector<llama_adapter_lora *> adapters;
    std::vector<float> scales;
    for (const Entry & entry : list) {
        adapters.push_back(entry.adapter);
        scales.push_back(entry.scale);
    }
    const int32_t status = llama_set_adapters_lora(context, adapters.data(), adapters.size(), scales.data());
    if (status == 0) {
        const std::lock_guard guard(lock);
        lists[context] = list;
    }
    return status;
}

} // namespace

void forget_adapters(llama_context * context) {
    const std::lock_guard guard(lock);
    lists.erase(context);
}

extern "C" int32_t llama_set_adapter_lora(llama_context * context, llama_adapter_lora * adapter, float scale) {
    List list = list_of(context);
    if (const auto entry = find(list, adapter); entry != list.end()) {
        entry->scale = scale;
    } else {
        list.push_back({adapter, scale});
    }
    return set_adapters(context, list);
}

extern "C" int32_t llama_rm_adapter_lora(llama_context * context, llama_adapter_lora * adapter) {
    List list = list_of(context);
    const auto entry = find(list, adapter);
    if (entry == list.end()) return -1;
    list.erase(entry);
    return set_adapters(context, list);
}

extern "C" void llama_clear_adapter_lora(llama_context * context) { set_adapters(context, {}); }

extern "C" void llama_adapter_lora_free(llama_adapter_lora * adapter) {
    {
        const std::lock_guard guard(lock);
        for (auto & [context, list] : lists) {
            if (const auto entry = find(list, adapter); entry != list.end()) list.erase(entry);
        }
    }
    ENGINE(llama_adapter_lora_free)(adapter);
}
