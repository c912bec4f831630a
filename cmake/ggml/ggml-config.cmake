# find_package(ggml). Set GUANACO_STATIC first to link the archive instead of the shared library.

get_filename_component(_ggml_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_ggml_prefix "${_ggml_prefix}/../../.." ABSOLUTE)
set(GGML_INCLUDE_DIR "${_ggml_prefix}/include")
set(GGML_LIB_DIR "${_ggml_prefix}/lib")
set(GGML_AVAILABLE_BACKENDS ggml-cpu ggml-rpc)
set(GGML_SHARED_LIB ON)
if(GUANACO_STATIC)
    set(GGML_SHARED_LIB OFF)
endif()

# Makes `target` stand for libNAME.
function(guanaco_import target name)
    if(TARGET ${target})
        return()
    elseif(GUANACO_STATIC)
        add_library(${target} STATIC IMPORTED)
        set_target_properties(${target} PROPERTIES
            IMPORTED_LOCATION "${GGML_LIB_DIR}/lib${name}.a"
            INTERFACE_LINK_LIBRARIES "${ARGN};stdc++;pthread;dl;m;rt")
    else()
        add_library(${target} SHARED IMPORTED)
        set_target_properties(${target} PROPERTIES
            IMPORTED_LOCATION "${GGML_LIB_DIR}/lib${name}.so.1"
            IMPORTED_SONAME "lib${name}.so.1"
            INTERFACE_LINK_LIBRARIES "${ARGN}")
    endif()
    set_target_properties(${target} PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${GGML_INCLUDE_DIR}")
endfunction()

# One library has all of these.
foreach(_ggml_part IN ITEMS ggml ggml-base all ${GGML_AVAILABLE_BACKENDS})
    guanaco_import(ggml::${_ggml_part} ggml)
endforeach()
