cmake_minimum_required(VERSION 3.24)
project(onnxpad LANGUAGES CXX)

set(ONNXPAD_CUDA AUTO CACHE STRING "Build the CUDA kernel: ON, OFF, or AUTO for where it compiles")
option(ONNXPAD_TESTS "Also build the tests' programs" OFF)
set(ONNXPAD_ORT_HEADERS "" CACHE PATH "Where onnxruntime_c_api.h is, to check ort_abi.h against")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# A std::mutex from a recent MSVC crashes on an older msvcp140.dll that the process has loaded.
set(CMAKE_MSVC_RUNTIME_LIBRARY "MultiThreaded$<$<CONFIG:Debug>:Debug>")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_library(kernel OBJECT
  geometry.cc gpu_plan.cc plan.cc program.cc program_neon.cc program_x86.cc)
add_library(onnxpad SHARED op.cc)
target_link_libraries(onnxpad PRIVATE kernel)
if(WIN32)
  set_target_properties(onnxpad PROPERTIES PREFIX "")
endif()
if(MINGW) # or it would need MinGW's own libraries beside it
  target_link_options(kernel INTERFACE -static)
endif()
install(TARGETS onnxpad LIBRARY DESTINATION onnxpad RUNTIME DESTINATION onnxpad)

include(cuda.cmake)

if(ONNXPAD_TESTS)
  foreach(program driver huge)
    add_executable(${program} tests/${program}.cc)
    target_include_directories(${program} PRIVATE .)
    target_link_libraries(${program} PRIVATE kernel)
  endforeach()
endif()
if(ONNXPAD_TESTS AND ONNXPAD_ORT_HEADERS)
  target_sources(driver PRIVATE tests/abi_check.cc)
  target_include_directories(driver SYSTEM PRIVATE ${ONNXPAD_ORT_HEADERS})
endif()
