// One thread for each output element. All of the index arithmetic is in geometry.h.
#include <cuda_runtime.h>

#include <cstring>
#include <stdexcept>

#include "cuda_pad.h"
#include "ort_abi.h"

namespace onnxpad {
namespace {

constexpr int kMostAxes = 32;
constexpr int kThreads = 256;
constexpr int64_t kMostBlocks = 1 << 16;

struct Axes {
  Axis at[kMostAxes];
  int rank;
};

struct alignas(8) Bytes16 {
  uint64_t halves[2];
};

template <class Element, class Index>
__global__ void pad(Mode mode, Axes axes, const Element* __restrict__ x, Element* __restrict__ y,
                    Element fill, Index count) {
  const Index stride = Index{gridDim.x} * kThreads;
  for (Index o = Index{blockIdx.x} * kThreads + threadIdx.x; o < count; o += stride) {
    const int64_t i = source_offset(mode, axes.at, axes.rank, o);
    y[o] = i == kFill ? fill : x[i];
  }
}

template <class Element>
void launch(const Geometry& geometry, const void* input, void* output, const void* given_fill,
            cudaStream_t stream) {
  const std::vector<Axis> all = geometry.axes_with_the_unit();
  if (all.size() > kMostAxes) throw std::invalid_argument("on CUDA, at most 15 axes may be padded");
  Axes axes{{}, static_cast<int>(all.size())};
  std::copy(all.begin(), all.end(), axes.at);
  Element fill{};
  if (given_fill) std::memcpy(&fill, given_fill, sizeof fill);
  const int64_t count = geometry.output_elements;
  const auto blocks = static_cast<unsigned>(std::min((count - 1) / kThreads + 1, kMostBlocks));
  const auto* x = static_cast<const Element*>(input);
  auto* y = static_cast<Element*>(output);
  if (count <= INT32_MAX) {
    pad<<<blocks, kThreads, 0, stream>>>(geometry.mode, axes, x, y, fill, uint32_t(count));
  } else {
    pad<<<blocks, kThreads, 0, stream>>>(geometry.mode, axes, x, y, fill, uint64_t(count));
  }
}

}  // namespace

void launch_on_cuda(const Geometry& geometry, const void* input, void* output, const void* fill,
                    void* stream) {
  if (geometry.output_elements == 0) return;
  const int bytes = geometry.element_bytes;
  const auto typed = bytes == 1   ? launch<uint8_t>
                     : bytes == 2 ? launch<uint16_t>
                     : bytes == 4 ? launch<uint32_t>
                     : bytes == 8 ? launch<uint64_t>
                                  : launch<Bytes16>;
  typed(geometry, input, output, fill, static_cast<cudaStream_t>(stream));
  if (const cudaError_t error = cudaGetLastError()) {
    throw std::runtime_error(cudaGetErrorString(error));
  }
}

}  // namespace onnxpad

// The kernel without onnxruntime, for tests. Returns null, or the cause of a failure.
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
