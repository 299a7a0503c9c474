cmake_minimum_required(VERSION 3.18)
project(tokenrace LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
option(TOKENRACE_STRICT "Require the CUDA sampler, with no warning and no spilled register" OFF)
find_package(Threads REQUIRED)

# The presets and recipes, which --config takes by name.
install(DIRECTORY configs models DESTINATION engine FILES_MATCHING PATTERN "*.yaml")

# The CUDA sampler is built wherever nvcc is found. Its runtime is static, so it loads with no driver.
# It comes first, since it takes the longest to compile.
include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 11.8)
  add_library(tokenrace_cuda MODULE csrc/sampler/cuda/library.cu)
  target_include_directories(tokenrace_cuda PRIVATE csrc)
  set_target_properties(tokenrace_cuda PROPERTIES
    CUDA_ARCHITECTURES "80-real;89-real;90-real;90-virtual"
    CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(tokenrace_cuda PRIVATE -O3 --fmad=false -lineinfo)
  if(TOKENRACE_STRICT)
    target_compile_options(tokenrace_cuda PRIVATE
      --Werror=all-warnings -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  endif()
  install(TARGETS tokenrace_cuda LIBRARY DESTINATION engine/lib)
elseif(TOKENRACE_STRICT)
  message(FATAL_ERROR "TOKENRACE_STRICT needs nvcc 11.8 or later")
else()
  message(STATUS "No nvcc of 11.8 or later was found, so the CUDA sampler is left out")
endif()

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
