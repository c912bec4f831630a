include("${CMAKE_CURRENT_LIST_DIR}/../ggml/ggml-config-version.cmake")
