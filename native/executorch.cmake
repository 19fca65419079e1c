# Finds the C++ SDK inside the executorch wheel, and defines a target for each library we link.
#
# The wheel's own CMake targets are passed over: they bake its folder, which under pip is a
# temporary one, into the run path of whatever links them.

if(NOT EXECUTORCH_ROOT)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.metadata import distribution as d; print(d('executorch').locate_file('executorch'))"
    OUTPUT_VARIABLE EXECUTORCH_ROOT
    OUTPUT_STRIP_TRAILING_WHITESPACE
    COMMAND_ERROR_IS_FATAL ANY)
endif()
include("${EXECUTORCH_ROOT}/share/cmake/executorch-config.cmake")
file(GLOB EXECUTORCH_LICENSE "${EXECUTORCH_ROOT}-*.dist-info/licenses/LICENSE")

function(import_executorch_library target name)
  add_library(${target} SHARED IMPORTED)
  set_target_properties(${target} PROPERTIES
    IMPORTED_LOCATION "${EXECUTORCH_ROOT}/lib/lib${name}${CMAKE_SHARED_LIBRARY_SUFFIX}"
    INTERFACE_INCLUDE_DIRECTORIES "${EXECUTORCH_INCLUDE_DIRS}"
    INTERFACE_COMPILE_DEFINITIONS "${EXECUTORCH_COMPILE_DEFINITIONS}")
endfunction()

import_executorch_library(executorch_core executorch)
import_executorch_library(executorch_pool executorch_threadpool)
import_executorch_library(executorch_xnnpack executorch_backend_xnnpack)
