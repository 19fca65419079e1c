cmake_minimum_required(VERSION 3.21...3.31)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(nibblelm VERSION ${version} LANGUAGES CXX)

option(NIBBLELM_PYTHON "Build Python's extensions, in place of libnibblelm" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(native/kernels.cmake)
include(native/library.cmake)

# The rest needs ExecuTorch. An app that has it sets EXECUTORCH_ROOT to the folder of its wheel.
if(NIBBLELM_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
elseif(NOT EXECUTORCH_ROOT)
  return()
endif()
include(native/executorch.cmake)

# What runs a `fused` .pte.
add_library(nibblelm_operators STATIC
  native/operators/executorch_kernels.cpp
  native/operators/fused_program.cpp
  native/operators/mapped_file.cpp
  native/operators/program_memory.cpp
  native/operators/program_rules.cpp)
target_link_libraries(nibblelm_operators PUBLIC nibblelm_kernels executorch_core)
target_compile_options(nibblelm_operators PRIVATE -Wall -Wextra)
target_compile_features(nibblelm_operators PUBLIC cxx_std_17)
add_library(nibblelm::operators ALIAS nibblelm_operators)

if(NOT NIBBLELM_PYTHON)
  return()
endif()

find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native native/binding/tokenizer_binding.cpp
  native/binding/module.cpp native/binding/call_operator.cpp
  native/binding/sampler_binding.cpp native/binding/system_binding.cpp
  native/binding/rounding_binding.cpp native/rounding/column_rounding.cpp)
# Without these, its loops are compiled for size and are not vectorized.
set_source_files_properties(native/rounding/column_rounding.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-trapping-math;-ffp-contract=off")

# What runs an `xnnpack` .pte. Nothing calls the delegate, which registers itself as it loads,
# so the linker must be told to keep it. Apple's always does.
set(xnnpack_libraries executorch_xnnpack executorch_pool)
nanobind_add_module(_xnnpack NOMINSIZE
  native/binding/call_operator.cpp
  native/binding/xnnpack_module.cpp
  native/kernels/dense_attention.cpp
  native/operators/shared_pool.cpp
  native/operators/stock_operators.cpp
  native/operators/xnnpack_program.cpp)
target_link_libraries(_xnnpack PRIVATE ${xnnpack_libraries})

target_link_libraries(_native PRIVATE nibblelm_operators nibblelm_shared)
target_link_libraries(_xnnpack PRIVATE nibblelm_operators)
if(APPLE)
  set_target_properties(_native _xnnpack PROPERTIES INSTALL_RPATH "@loader_path/lib")
else()
  set_target_properties(_native _xnnpack PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  target_link_options(_xnnpack PRIVATE "LINKER:--no-as-needed")
endif()

# What export links into each .pt2, along with the kernels.
add_library(nibblelm_aoti STATIC native/operators/aoti_calls.cpp)
target_link_libraries(nibblelm_aoti PRIVATE nibblelm_kernels)
target_compile_options(nibblelm_aoti PRIVATE -Wall -Wextra)
install(TARGETS nibblelm_aoti nibblelm_kernels DESTINATION nibblelm/lib)

# The wheel carries the libraries it links, so that running needs no executorch package.
install(TARGETS _native _xnnpack DESTINATION nibblelm)
install(IMPORTED_RUNTIME_ARTIFACTS executorch_core ${xnnpack_libraries} DESTINATION nibblelm/lib)
install(FILES "${EXECUTORCH_LICENSE}" DESTINATION nibblelm/lib RENAME LICENSE.executorch)
file(GLOB nanobind_license "${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE")
install(FILES "${nanobind_license}" DESTINATION nibblelm/lib RENAME LICENSE.nanobind)
install(DIRECTORY native/licenses/ DESTINATION nibblelm/lib PATTERN README.md EXCLUDE)
install(FILES native/licenses/README.md DESTINATION nibblelm/lib RENAME NOTICE.md)
