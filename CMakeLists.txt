cmake_minimum_required(VERSION 3.18...3.31)
project(dflash2 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "The kernels need GCC or Clang.")
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_kernels NOMINSIZE csrc/module.cpp csrc/program.cpp)

# Threads come from the OpenMP runtime that torch has already loaded; a second one can abort the process.
if(APPLE)
  # Compile the directives, and leave their symbols to be found in torch's libomp at import.
  target_compile_options(_kernels PRIVATE "SHELL:-Xclang -fopenmp")
  target_link_options(_kernels PRIVATE "LINKER:-undefined,dynamic_lookup")
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP REQUIRED)
  target_link_libraries(_kernels PRIVATE OpenMP::OpenMP_CXX)
else()
  message(FATAL_ERROR "Build with GCC here: torch loads libgomp, and Clang would add a second OpenMP runtime.")
endif()

function(add_instruction_set name)
  add_library(${name} OBJECT csrc/kernels/table.cpp)
  target_compile_definitions(${name} PRIVATE DFLASH2_ISA=${name} DFLASH2_${name})
  # Contraction is off so that the source alone decides how each sum is rounded.
  target_compile_options(${name} PRIVATE -O3 -Wall -falign-loops=64 -ffp-contract=off -fno-math-errno ${ARGN})
  target_compile_definitions(_kernels PRIVATE DFLASH2_HAS_${name})
  target_link_libraries(_kernels PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni COMPILER_HAS_AVXVNNI)  # GCC 11, Clang 12
  if(COMPILER_HAS_AVXVNNI)
    add_instruction_set(avxvnni -mavx2 -mavxvnni -mfma -mf16c -mprfchw)
  endif()
  add_instruction_set(avx512bw -mavx512f -mavx512bw -mfma -mf16c -mprfchw)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512vnni -mfma -mf16c -mprfchw)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS _kernels LIBRARY DESTINATION dflash2/backends/cpu)
