// Launches the kernel of gpu_kernel.h. Nothing here allocates on the device or waits for it, so a
// launch can be captured in a CUDA graph.
#include <cuda_runtime.h>

#include <stdexcept>

#include "cuda_pad.h"
#include "gpu_kernel.h"
#include "ort_abi.h"

namespace onnxpad {
namespace {

template <class Kernel, class Word = typename Kernel::Word>
__global__ void __launch_bounds__(gpu::kThreads)
    pad(const gpu::Plan plan, const Word* __restrict__ x, Word* __restrict__ y, Word fill) {
  __shared__ typename Kernel::Index table[Kernel::kHasTable ? gpu::kTableSize : 1];
  const Kernel kernel(plan, blockIdx.x, threadIdx.x, table);
  if constexpr (Kernel::kHasTable) {
    kernel.fill_table();
    __syncthreads();
  }
  kernel.copy(x, y, fill);
}

template <class Kernel, class Word = typename Kernel::Word>
void launch(Kernel*, const gpu::Plan& plan, const void* x, void* y, cudaStream_t stream) {
  pad<Kernel><<<plan.blocks, gpu::kThreads, 0, stream>>>(
      plan, static_cast<const Word*>(x), static_cast<Word*>(y), Kernel::fill_of(plan));
}

}  // namespace

void launch_on_cuda(const Geometry& geometry, const void* input, void* output, const void* fill,
                    void* stream) {
  if (geometry.output_elements == 0) return;
  const gpu::Plan plan(geometry, input, output, fill);
  gpu::choose_kernel(plan, [&](auto* kernel) {
    launch(kernel, plan, input, output, static_cast<cudaStream_t>(stream));
  });
  if (const cudaError_t error = cudaGetLastError()) {
    std::string message = cudaGetErrorString(error);
    if (error == cudaErrorInsufficientDriver || error == cudaErrorNoKernelImageForDevice ||
        error == cudaErrorUnsupportedPtxVersion) {
      message += ". onnxpad's kernel was built with CUDA " + std::to_string(CUDART_VERSION / 1000) +
                 "." + std::to_string(CUDART_VERSION % 1000 / 10) +
                 ", which does not suit this driver or GPU. Install onnxpad again with the nvcc of"
                 " a toolkit that does, and with CUDAARCHS=native";
    }
    throw std::runtime_error(message);
  }
}

}  // namespace onnxpad

// The kernel without onnxruntime. Returns null, or the cause of a failure. Python looks for this
// name to learn whether a library has the kernel.
ONNXPAD_EXPORT const char* OnnxpadCudaPad(const char* mode, int rank, const int64_t* shape,
                                          const int64_t* amounts, int element_bytes,
                                          const void* input, void* output, const void* fill) {
  using namespace onnxpad;
  thread_local std::string cause;
  try {
    const Geometry geometry(parse_mode(mode), {shape, shape + rank}, {amounts, amounts + 2 * rank},
                            element_bytes);
    launch_on_cuda(geometry, input, output, fill, nullptr);
    return nullptr;
  } catch (const std::exception& error) {
    return (cause = error.what()).c_str();
  }
}
