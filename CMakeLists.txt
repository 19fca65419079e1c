cmake_minimum_required(VERSION 3.21...3.31)
project(nibblelm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
include(native/executorch.cmake)

# The kernels and their checked operators, which know neither ExecuTorch nor Python.
add_library(nibblelm_kernels STATIC
  native/kernels/attention.cpp
  native/kernels/linear.cpp
  native/kernels/sample.cpp
  native/kernels/thread_pool.cpp
  native/kernels/tiles.cpp
  native/operators/operators.cpp)
target_include_directories(nibblelm_kernels PUBLIC native)
target_link_libraries(nibblelm_kernels PUBLIC Threads::Threads)
# A compiler free to fuse multiply-adds would fuse them differently in each shape of tile.
target_compile_options(nibblelm_kernels PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra)

# Only these files get an instruction set's flags, and they run only on a CPU that has it.
function(add_tiles name)
  set(source native/kernels/tiles/${name}.cpp)
  target_sources(nibblelm_kernels PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

add_tiles(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_tiles(avx2 ${avx2})
  add_tiles(avx_vnni ${avx2} -mavxvnni)
  add_tiles(avx512_vnni ${avx2} -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
endif()

# What runs a `fused` .pte.
add_library(nibblelm_operators STATIC
  native/operators/executorch_kernels.cpp
  native/operators/fused_program.cpp)
target_link_libraries(nibblelm_operators PUBLIC nibblelm_kernels executorch_core)
target_compile_options(nibblelm_operators PRIVATE -Wall -Wextra)

find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native native/binding/call_operator.cpp native/binding/module.cpp)
target_link_libraries(_native PRIVATE nibblelm_operators)
if(APPLE)
  set_target_properties(_native PROPERTIES INSTALL_RPATH "@loader_path/lib")
else()
  set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
endif()

# The wheel carries the library it links, so that running needs no executorch package.
install(TARGETS _native DESTINATION nibblelm)
install(IMPORTED_RUNTIME_ARTIFACTS executorch_core DESTINATION nibblelm/lib)
install(FILES "${EXECUTORCH_LICENSE}" DESTINATION nibblelm/lib RENAME LICENSE.executorch)
