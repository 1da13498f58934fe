#include "geometry.h"

#include <stdexcept>

namespace onnxpad {
namespace {

// Far beyond any memory, and small enough that no sum or offset can overflow.
constexpr int64_t kMostElements = int64_t{1} << 56;

int64_t count_elements(const std::vector<int64_t>& shape) {
  int64_t product = 1;
  bool empty = false;
  for (int64_t size : shape) {
    if (size < 0 || size > kMostElements / product) {
      throw std::invalid_argument("the tensor would have too many elements");
    }
    empty |= size == 0;
    product *= std::max<int64_t>(size, 1);
  }
  return empty ? 0 : product;
}

Axis checked_axis(Mode mode, size_t index, int64_t size, int64_t begin, int64_t end) {
  const auto refuse = [&](const char* why) {
    throw std::invalid_argument("the amounts (" + std::to_string(begin) + ", " +
                                std::to_string(end) + ") on axis " + std::to_string(index) +
                                ", of length " + std::to_string(size) + ", " + why);
  };
  if (std::min(begin, end) < -kLongestAmount || std::max(begin, end) > kLongestAmount) {
    refuse("are beyond the limit of 2^31 - 1");
  }
  Axis axis{size + begin + end, begin, 0, size, 0};
  if (mode == Mode::kWrap) {
    axis.first = std::max<int64_t>(-begin, 0);
    axis.count = size - axis.first + std::min<int64_t>(end, 0);
  }
  if (axis.length < 0) refuse("leave a negative length");
  if (mode != Mode::kConstant && axis.length > 0 && axis.count <= 0) {
    refuse("have nothing to read");
  }
  return axis;
}

}  // namespace

Geometry::Geometry(Mode mode, const std::vector<int64_t>& shape,
                   const std::vector<int64_t>& amounts, int element_bytes)
    : mode(mode), element_bytes(element_bytes), output_shape(shape) {
  const size_t rank = shape.size();
  if (amounts.size() != 2 * rank) {
    throw std::invalid_argument("there are " + std::to_string(amounts.size()) + " amounts for " +
                                std::to_string(rank) + " axes; each axis takes two");
  }
  if (element_bytes < 1 || element_bytes > kWidestElement || kWidestElement % element_bytes) {
    throw std::invalid_argument("the element type is not 1, 2, 4, 8 or 16 bytes wide");
  }
  input_elements = count_elements(shape);
  std::vector<Axis> given;
  for (size_t a = 0; a < rank; ++a) {
    given.push_back(checked_axis(mode, a, shape[a], amounts[a], amounts[rank + a]));
    output_shape[a] = given[a].length;
  }
  output_elements = count_elements(output_shape);
  if (input_elements == 0 || output_elements == 0) {  // nothing but fill
    axes = {{output_elements, 0, 0, 0, 1}};
    return;
  }
  int64_t stride = 1;
  bool can_merge = false;
  for (size_t a = rank; a-- > 0; stride *= shape[a]) {
    if (amounts[a] != 0 || amounts[rank + a] != 0) {
      given[a].stride = stride;
      axes.push_back(given[a]);
      can_merge = false;
    } else if (axes.empty()) {
      unit *= shape[a];
    } else if (can_merge) {
      axes.back() = unpadded(axes.back().length * shape[a], axes.back().stride);
    } else if (shape[a] > 1) {
      axes.push_back(unpadded(shape[a], stride));
      can_merge = true;
    }
  }
  if (axes.empty()) {
    axes = {unpadded(unit, 1)};
    unit = 1;
  }
  std::reverse(axes.begin(), axes.end());
}

Mode parse_mode(const std::string& name) {
  if (name == "constant") return Mode::kConstant;
  if (name == "edge") return Mode::kEdge;
  if (name == "reflect") return Mode::kReflect;
  if (name == "wrap") return Mode::kWrap;
  throw std::invalid_argument("the mode must be constant, edge, reflect or wrap");
}

}  // namespace onnxpad
