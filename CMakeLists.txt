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
if(PROJECT_IS_TOP_LEVEL)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
elseif(NOT EXECUTORCH_ROOT)
  message(FATAL_ERROR "Set EXECUTORCH_ROOT to the executorch folder of ExecuTorch's wheel.")
endif()
include(native/executorch.cmake)

include(native/kernels.cmake)

# What runs a `fused` .pte.
add_library(nibblelm_operators STATIC
  native/operators/executorch_kernels.cpp
  native/operators/fused_program.cpp)
target_link_libraries(nibblelm_operators PUBLIC nibblelm_kernels executorch_core)
target_compile_options(nibblelm_operators PRIVATE -Wall -Wextra)
target_compile_features(nibblelm_operators PUBLIC cxx_std_17)
add_library(nibblelm::operators ALIAS nibblelm_operators)

# An app that adds this folder needs no more; native/example is one. The rest is for Python.
if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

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
