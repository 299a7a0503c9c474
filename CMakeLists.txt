cmake_minimum_required(VERSION 3.18)
project(tokenrace LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

# The presets and recipes, which --config takes by name.
install(DIRECTORY configs models DESTINATION engine FILES_MATCHING PATTERN "*.yaml")

# The CUDA sampler is compiled at its first use, for the GPU at hand.
install(DIRECTORY csrc/common csrc/sampler DESTINATION engine/lib/csrc PATTERN cpu EXCLUDE)

# The KV cache's block size, which the attention kernel needs as a constant.
file(STRINGS engine/modeling/forward_batch.py line REGEX "^BLOCK_SIZE = ")
string(REGEX MATCH "[0-9]+" block_size "${line}")

# One library for each instruction set. In a single library, the linker could hand the portable
# code an inline function that was compiled for AVX-512.
function(add_cpu_library instruction_set)
  set(target tokenrace_cpu_${instruction_set})
  add_library(${target} MODULE csrc/sampler/cpu/library.cpp csrc/model/cpu/library.cpp)
  target_include_directories(${target} PRIVATE csrc)
  target_compile_definitions(${target} PRIVATE TOKENRACE_BLOCK_SIZE=${block_size})
  # The contract rounds each operation of a penalty on its own, so nothing is fused unasked.
  target_compile_options(${target} PRIVATE -O3 -ffp-contract=off -Wall -Wextra ${ARGN})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  install(TARGETS ${target} LIBRARY DESTINATION engine/lib)
endfunction()

add_cpu_library(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_cpu_library(avx2 -march=haswell -mtune=generic)
  add_cpu_library(avx512 -march=skylake-avx512 -mprefer-vector-width=512)
endif()

# The index that speculation drafts from. It needs no vector instructions.
add_library(tokenrace_lookup MODULE csrc/lookup/library.cpp)
target_include_directories(tokenrace_lookup PRIVATE csrc)
target_compile_options(tokenrace_lookup PRIVATE -O3 -Wall -Wextra)
install(TARGETS tokenrace_lookup LIBRARY DESTINATION engine/lib)
