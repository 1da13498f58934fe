// Which input element each output element reads. The CPU and the CUDA kernel both use this.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#ifdef __CUDACC__
#define ONNXPAD_EVERYWHERE __host__ __device__ __forceinline__
#else
#define ONNXPAD_EVERYWHERE inline
#endif

namespace onnxpad {

enum class Mode { kConstant, kEdge, kReflect, kWrap };

constexpr int64_t kFill = -1;  // the source of a position that holds the fill
constexpr int64_t kLongestAmount = INT32_MAX;
constexpr int kWidestElement = 16;

// Position o of the output stands over position o - begin of the input. Only the `count` input
// positions from `first` on are ever read: all of them, unless wrap has cropped some.
struct Axis {
  int64_t length, begin, first, count;
  int64_t stride;  // of the input, in elements
};

inline Axis unpadded(int64_t length, int64_t stride) { return {length, 0, 0, length, stride}; }

ONNXPAD_EVERYWHERE int64_t floor_mod(int64_t a, int64_t b) { return (a % b + b) % b; }

ONNXPAD_EVERYWHERE int64_t source_index(Mode mode, const Axis& axis, int64_t o) {
  const int64_t i = o - axis.begin - axis.first, n = axis.count;
  if (0 <= i && i < n) return axis.first + i;
  if (mode == Mode::kConstant) return kFill;
  if (mode == Mode::kWrap) return axis.first + floor_mod(i, n);
  if (mode == Mode::kEdge || n == 1) return i < 0 ? 0 : n - 1;
  const int64_t phase = floor_mod(i, 2 * (n - 1));
  return phase < n ? phase : 2 * (n - 1) - phase;
}

// The same for a flat position among `rank` axes. A GPU divides far faster with a narrow `Index`.
template <class Index>
ONNXPAD_EVERYWHERE int64_t source_offset(Mode mode, const Axis* axes, int rank, Index position) {
  int64_t offset = 0;
  for (int a = rank - 1; a >= 0; --a) {
    const Index length = static_cast<Index>(axes[a].length);
    const Index above = a == 0 ? 0 : position / length;
    const int64_t i = source_index(mode, axes[a], static_cast<int64_t>(position - above * length));
    if (i == kFill) return kFill;
    offset += i * axes[a].stride;
    position = above;
  }
  return offset;
}

// `count` outputs in a row that read source, source + step and so on. `step` is 1, 0 or -1.
struct Run {
  int64_t source, step, count;
};

// The run that starts at position `o`, cut off at `end`.
inline Run run_at(Mode mode, const Axis& axis, int64_t o, int64_t end) {
  const int64_t source = source_index(mode, axis, o), i = o - axis.begin, n = axis.count;
  Run run{source, 1, axis.first + n - source};
  if (source == kFill || (mode == Mode::kEdge && source != i)) {
    run = {source, 0, i < 0 ? -i : end - o};
  } else if (n == 1 && mode != Mode::kConstant) {
    run = {source, 0, end - o};
  } else if (mode == Mode::kReflect && source > 0 && source_index(mode, axis, o + 1) < source) {
    run = {source, -1, source};
  }
  run.count = std::min(run.count, end - o);
  return run;
}

// One pad of one shape, with neighbouring unpadded axes merged.
struct Geometry {
  // Throws std::invalid_argument, with the cause, if the amounts do not fit the shape.
  Geometry(Mode mode, const std::vector<int64_t>& shape, const std::vector<int64_t>& amounts,
           int element_bytes);

  Mode mode;
  int element_bytes;
  std::vector<int64_t> output_shape;
  int64_t input_elements, output_elements;
  // `axes` is never empty, and its last is padded unless none is. The unpadded axes after that
  // one form a unit of this many elements, which always move together.
  std::vector<Axis> axes;
  int64_t unit = 1;
};

Mode parse_mode(const std::string& name);

}  // namespace onnxpad
