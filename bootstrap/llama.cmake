# Our changes to llama.cpp's build. CMake includes this file after llama.cpp's project() call.

# llama-cpp-python forces the next two options on in CMake's cache. A plain variable hides the cached one.
if (SKBUILD)
    set(LLAMA_BUILD_COMMON OFF)  # It is a third of the build, and only llama.cpp's own tools use it.
endif()
if (DEFINED PIE_METAL)
    set(GGML_METAL ${PIE_METAL})
endif()

function(pie_adjust_targets)
    # In GCC up to 13.2, _tile_loadconfig declares only 8 of its argument's 64 bytes as read. Dead store
    # elimination then drops the rest of ggml's tile configuration, and the first AMX instruction faults.
    # llama.cpp tracks this as #20824. Other compilers do not have the fault, or these flags.
    if (CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
        set_property(SOURCE ggml/src/ggml-cpu/amx/mmq.cpp DIRECTORY ggml/src
                     APPEND PROPERTY COMPILE_OPTIONS -fno-tree-dse -fno-dse)
    endif()

    # These two shorten the build, and leave the code that a decode runs as it is.
    if (NOT MSVC)
        target_precompile_headers(llama PRIVATE src/llama-model.h <algorithm> <cmath> <random> <sstream>)
        set_source_files_properties(src/unicode-data.cpp DIRECTORY src
                                    PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)
    endif()
endfunction()
cmake_language(DEFER CALL pie_adjust_targets)
