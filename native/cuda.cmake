# Adds the CUDA kernel to the library, as ONNXPAD_CUDA says.

# A language that fails to be enabled ends a whole build, so the attempt is a build of its own.
function(try_cuda architectures result)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/try_cuda)
  if(NOT architectures)
    set(architectures OFF) # nvcc's default alone, which is quick
  endif()
  execute_process(
    COMMAND ${CMAKE_COMMAND} -S ${CMAKE_CURRENT_SOURCE_DIR} -B ${folder} -G ${CMAKE_GENERATOR}
      -DONNXPAD_CUDA=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}
      -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DCMAKE_CUDA_COMPILER=${CMAKE_CUDA_COMPILER}
      "-DCMAKE_CUDA_ARCHITECTURES=${architectures}"
    RESULT_VARIABLE failure OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(NOT failure)
    execute_process(COMMAND ${CMAKE_COMMAND} --build ${folder} --parallel
      RESULT_VARIABLE failure OUTPUT_VARIABLE log ERROR_VARIABLE log)
  endif()
  if(failure)
    message(WARNING "The CUDA kernel did not build, so the library is for the CPU alone:\n${log}")
    set(${result} OFF PARENT_SCOPE)
  endif()
endfunction()

set(with_cuda ${ONNXPAD_CUDA})
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
endif()
if(with_cuda)
  find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc
    PATHS ENV CUDA_PATH ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(ONNXPAD_CUDA STREQUAL AUTO AND CMAKE_CUDA_COMPILER AND NOT CMAKE_CROSSCOMPILING)
  try_cuda("${CMAKE_CUDA_ARCHITECTURES}" with_cuda)
elseif(ONNXPAD_CUDA STREQUAL AUTO)
  message(STATUS "There is no nvcc for this system, so the library is for the CPU alone")
  set(with_cuda OFF)
endif()

if(with_cuda)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES all-major)
  endif()
  enable_language(CUDA)
  target_sources(onnxpad PRIVATE cuda.cu)
  target_compile_definitions(onnxpad PRIVATE ONNXPAD_CUDA)
  target_compile_options(onnxpad PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
  # The static runtime looks for the driver only at a launch, so the library loads without one.
  set_target_properties(onnxpad PROPERTIES
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_RUNTIME_LIBRARY Static
    CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
endif()
