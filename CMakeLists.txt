# Guanaco as a part of a CMake project, through add_subdirectory or FetchContent. It has the targets that llama.cpp
# has there, and cargo builds what they stand for.
cmake_minimum_required(VERSION 3.18)
project(guanaco LANGUAGES NONE)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
    message(FATAL_ERROR "Guanaco's CMake targets need Linux")
endif()

find_program(GUANACO_CARGO cargo HINTS "$ENV{HOME}/.cargo/bin" DOC "Rust's build tool, from https://rustup.rs" REQUIRED)
set(cargo_folder "${CMAKE_CURRENT_BINARY_DIR}/cargo")
if(DEFINED ENV{CARGO_TARGET_DIR})
    get_filename_component(cargo_folder "$ENV{CARGO_TARGET_DIR}" ABSOLUTE)
endif()
set(GUANACO_TARGET_DIR "${cargo_folder}" CACHE PATH "Where cargo builds Guanaco")
set(libraries "${GUANACO_TARGET_DIR}/dist/lib")

add_custom_target(guanaco-libraries ALL
    COMMAND "${CMAKE_COMMAND}" -E env "CARGO_TARGET_DIR=${GUANACO_TARGET_DIR}" "${GUANACO_CARGO}" xtask dist
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    BYPRODUCTS "${libraries}/libllama.so.1" "${libraries}/libggml.so.1"
    USES_TERMINAL VERBATIM)

foreach(name IN ITEMS llama ggml ggml-base ggml-cpu ggml-rpc)
    # libggml has all of ggml.
    string(REGEX REPLACE "-.*" "" library ${name})
    add_library(${name} SHARED IMPORTED GLOBAL)
    add_dependencies(${name} guanaco-libraries)
    set_target_properties(${name} PROPERTIES
        IMPORTED_LOCATION "${libraries}/lib${library}.so.1"
        IMPORTED_SONAME "lib${library}.so.1"
        INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_SOURCE_DIR}/include")
    if(library STREQUAL "ggml")
        add_library(ggml::${name} ALIAS ${name})
    endif()
endforeach()
set_target_properties(llama PROPERTIES INTERFACE_LINK_LIBRARIES ggml)

install(DIRECTORY "${libraries}" "${GUANACO_TARGET_DIR}/dist/include" DESTINATION . USE_SOURCE_PERMISSIONS)
