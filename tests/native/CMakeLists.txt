# Builds compare_tiles alone, with no Python and no ExecuTorch:
#   cmake -S tests/native -B build/tiles && cmake --build build/tiles --target compare_tiles
cmake_minimum_required(VERSION 3.21...3.31)
project(compare_tiles LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(../../native/kernels.cmake)
