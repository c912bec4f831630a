# find_package(llama). Set GUANACO_STATIC first to link the archives instead of the shared libraries.

# The ggml of this installation, whichever other the search path has.
include("${CMAKE_CURRENT_LIST_DIR}/../ggml/ggml-config.cmake")
guanaco_import(llama llama ggml::ggml)

set(LLAMA_VERSION "${${CMAKE_FIND_PACKAGE_NAME}_VERSION}")
set(LLAMA_INCLUDE_DIR "${GGML_INCLUDE_DIR}")
set(LLAMA_LIB_DIR "${GGML_LIB_DIR}")
set(LLAMA_SHARED_LIB ${GGML_SHARED_LIB})
