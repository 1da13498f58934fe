// The CUDA kernel, as host code sees it.
#pragma once

#include "geometry.h"

namespace onnxpad {

// `input` and `output` are on the device. `fill` is on the host, or null for zero. Throws on
// failure.
void launch_on_cuda(const Geometry& geometry, const void* input, void* output, const void* fill,
                    void* stream);

}  // namespace onnxpad
