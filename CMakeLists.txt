cmake_minimum_required(VERSION 3.20)
project(equidyn LANGUAGES CXX)

option(EQUIDYN_OPENMP "Share torch's OpenMP threads, if the compiler has OpenMP" ON)
option(EQUIDYN_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang|IntelLLVM")
  message(FATAL_ERROR "equidyn's kernels use the vector extensions of GCC and Clang. Set CXX to one of them; on Windows, use WSL.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
include(csrc/cuda/find_nvcc.cmake)
if(use_cuda)
  enable_language(CUDA)
endif()

# Contraction would let the rounding of a coordinate depend on the instruction set: see csrc/stencil.h.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>")
# GCC 12 may rewrite a loop's address with a base of zero, take that for a null pointer, conclude that the
# function has no effect, and drop the call.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-delete-null-pointer-checks>")
if(EQUIDYN_SANITIZE)
  set(sanitize -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitize};-O1;-g1>")
  add_link_options(${sanitize})
endif()

nanobind_add_module(_C NOMINSIZE csrc/module.cpp csrc/cpu/runtime.cpp csrc/cuda/emulate.cpp)
target_link_libraries(_C PRIVATE Threads::Threads)
# Only tests run the emulation, and optimising it fully would take longer than all the CPU kernels.
set_source_files_properties(csrc/cuda/emulate.cpp PROPERTIES COMPILE_OPTIONS -O1)

if(EQUIDYN_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX)
  endif()
endif()

# The linker keeps the first copy of an inline function that several objects share, so add the narrowest
# instruction set first.
function(add_cpu_kernels name)
  add_library(kernels_${name} OBJECT csrc/cpu/kernels.cpp csrc/cpu/winograd.cpp)
  target_compile_definitions(kernels_${name} PRIVATE EQUIDYN_ISA=${name})
  target_compile_options(kernels_${name} PRIVATE -Wall -Wextra -Wno-psabi ${ARGN})
  target_link_libraries(_C PRIVATE kernels_${name})
endfunction()

add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_compile_definitions(_C PRIVATE EQUIDYN_X86)
  add_cpu_kernels(avx2 -mavx2 -mfma -mf16c)
  add_cpu_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512dq -mavx512bw -mavx512vl -mprefer-vector-width=512)
endif()

if(use_cuda)
  add_library(kernels_cuda OBJECT csrc/cuda/launch.cu csrc/cuda/sort.cu)
  set_target_properties(kernels_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(kernels_cuda PRIVATE --fmad=false)
  set_target_properties(_C PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  target_link_libraries(_C PRIVATE kernels_cuda)
  string(REPLACE ";" " " targets "CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${CMAKE_CUDA_ARCHITECTURES}")
  target_compile_definitions(_C PRIVATE EQUIDYN_CUDA="${targets}")
endif()

install(TARGETS _C LIBRARY DESTINATION equidyn)
install(DIRECTORY configs DESTINATION equidyn)
