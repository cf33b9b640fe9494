cmake_minimum_required(VERSION 3.24)
project(shim_kernels LANGUAGES NONE)

# Older install commands set this, and CUDAARCHS. Neither matters: the GPU's kernels are compiled where they run.
option(SHIM_CUDA "Has no effect" ON)

# A missing compiler is no error: the package then uses plain torch operations, and says so.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: shim is installed without its extension.")
  return()
endif()
enable_language(CXX)
find_package(Python COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(WARNING "No Python headers: shim is installed without its extension.")
  return()
endif()
find_package(pybind11 CONFIG REQUIRED)

# dlpack.h comes from the apache-tvm-ffi build dependency or, offline, from torch. Neither is imported or linked.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "from importlib.util import find_spec as f; print(*(s.submodule_search_locations[0] for s in (f('tvm_ffi'), f('torch')) if s), sep=';', end='')"
  OUTPUT_VARIABLE packages)
find_path(DLPACK_DIR dlpack.h PATHS ${packages} PATH_SUFFIXES include/dlpack include/ATen NO_DEFAULT_PATH REQUIRED)
configure_file("${DLPACK_DIR}/dlpack.h" include/dlpack.h COPYONLY)

# The extension carries the text that NVRTC compiles, as the entries of a C++ map.
file(GLOB gpu_sources RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS
     platform.h rule.h rules.h rules/*.h scalar_tasks.h gpu/table.h gpu/*.cuh)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${gpu_sources})
foreach(name IN LISTS gpu_sources)
  file(READ "${name}" text)
  string(APPEND entries "{\"${name}\", R\"source(${text})source\"},\n")
endforeach()
file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/include/sources.inc" "${entries}")

pybind11_add_module(_shim_kernels NO_EXTRAS
                    module.cpp lists.cpp look_ahead.cpp operations.cpp scalars.cpp tensor.cpp gpu/kernel.cpp)
# As one unit, since reading pybind11 takes longer than compiling any of these files.
set_target_properties(_shim_kernels PROPERTIES CXX_STANDARD 17 UNITY_BUILD ON)
target_include_directories(_shim_kernels PRIVATE . "${CMAKE_CURRENT_BINARY_DIR}/include")
if(NOT MSVC)
  # Without errno, the host loops vectorize their square roots.
  target_compile_options(_shim_kernels PRIVATE -fno-math-errno)
endif()
install(TARGETS _shim_kernels LIBRARY DESTINATION .)
