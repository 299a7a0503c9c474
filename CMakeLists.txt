cmake_minimum_required(VERSION 3.18)
project(tokenrace LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(OpenMP)

# One library for each instruction set. In a single library, the linker could hand the portable
# code an inline function that was compiled for AVX-512.
function(add_cpu_library instruction_set)
  set(target tokenrace_cpu_${instruction_set})
  add_library(${target} MODULE csrc/cpu/library.cpp)
  target_include_directories(${target} PRIVATE csrc)
  # The contract rounds each operation of a penalty on its own, so nothing is fused unasked.
  target_compile_options(${target} PRIVATE -O3 -ffp-contract=off -Wall -Wextra ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  install(TARGETS ${target} LIBRARY DESTINATION engine/lib)
endfunction()

add_cpu_library(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_cpu_library(avx2 -march=haswell -mtune=generic)
  add_cpu_library(avx512 -march=skylake-avx512 -mprefer-vector-width=512)
endif()
