# Included in llama.cpp's build by make-llama.cpp.sh, to shorten it: only the arithmetic is
# optimised, and the standard headers are parsed once.
function(shorten_build)
    foreach(target ggml-base ggml-cpu)
        target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:C>:-O2>)
    endforeach()
    target_compile_options(ggml-cpu PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)

    file(CONFIGURE OUTPUT headers.cpp CONTENT "")
    add_library(headers OBJECT ${CMAKE_BINARY_DIR}/headers.cpp)
    target_precompile_headers(headers PRIVATE
        <algorithm> <atomic> <chrono> <cmath> <condition_variable> <filesystem> <fstream>
        <functional> <future> <iostream> <map> <memory> <mutex> <optional> <random> <regex> <set>
        <sstream> <string> <thread> <unordered_map> <unordered_set> <variant> <vector>)
    foreach(target llama llama-common mtmd server-context llama-server-impl llama-perplexity-impl
            llama-quantize-impl llama-completion-impl)
        target_precompile_headers(${target} REUSE_FROM headers)
    endforeach()
    set_target_properties(llama PROPERTIES UNITY_BUILD_BATCH_SIZE 48)
    set_target_properties(llama-common PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 20)
    # These clash with their neighbours in one unit.
    file(GLOB alone common/chat.cpp common/hf-cache.cpp common/json.cpp)
    set_source_files_properties(${alone} TARGET_DIRECTORY llama-common
        PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

cmake_language(DEFER CALL shorten_build)
