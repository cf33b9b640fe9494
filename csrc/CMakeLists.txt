cmake_minimum_required(VERSION 3.24)
project(shim_kernels LANGUAGES NONE)

option(SHIM_CUDA "Build the CUDA kernels if nvcc is found" ON)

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

if(SHIM_CUDA)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    find_program(nvcc nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
    if(nvcc)
      set(ENV{CUDACXX} "${nvcc}")
    endif()
  endif()
  check_language(CUDA)
endif()

file(GLOB kernels CONFIGURE_DEPENDS *.cu rules/*.cu)
if(SHIM_CUDA AND CMAKE_CUDA_COMPILER)
  if(CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
    set(architectures_given ON)
  endif()
  enable_language(CUDA)
  if(NOT architectures_given)
    # Each binary also serves the later chips of its generation, and the PTX serves generations to come.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
      list(PREPEND CMAKE_CUDA_ARCHITECTURES 70-real)
    endif()
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
      list(APPEND CMAKE_CUDA_ARCHITECTURES 80-virtual)
    else()
      list(APPEND CMAKE_CUDA_ARCHITECTURES 90)
    endif()
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
    endif()
  endif()
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" cuda_version "${CMAKE_CUDA_COMPILER_VERSION}")
  string(REGEX REPLACE "-(real|virtual)" "" architectures "${CMAKE_CUDA_ARCHITECTURES}")
  string(REPLACE ";" " sm_" architectures "sm_${architectures}")
else()
  message(WARNING "No working nvcc: shim's extension is built for the CPU only.")
  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
endif()

pybind11_add_module(_shim_kernels NO_EXTRAS module.cpp lists.cpp tensor.cpp ${kernels})
set_target_properties(_shim_kernels PROPERTIES CXX_STANDARD 17 CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
target_include_directories(_shim_kernels PRIVATE . "${CMAKE_CURRENT_BINARY_DIR}/include")
set_source_files_properties(module.cpp PROPERTIES COMPILE_DEFINITIONS
  "SHIM_CUDA_VERSION=\"${cuda_version}\";SHIM_ARCHITECTURES=\"${architectures}\"")
if(NOT MSVC)
  # Without errno, the host loops vectorize their square roots.
  target_compile_options(_shim_kernels PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno> $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fno-math-errno>)
endif()
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # Keep our static CUDA runtime apart from the one that torch loads.
  target_link_options(_shim_kernels PRIVATE "LINKER:--exclude-libs,ALL")
endif()
install(TARGETS _shim_kernels LIBRARY DESTINATION .)
