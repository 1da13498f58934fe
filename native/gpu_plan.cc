#include "gpu_plan.h"

#include <cstring>
#include <numeric>
#include <stdexcept>

namespace onnxpad::gpu {
namespace {

constexpr int64_t kEnoughBlocks = 1024;  // to keep a large GPU busy
constexpr int64_t kSpansInAGroup = 8;    // so that the last, partly idle one matters little
constexpr int64_t kEnoughRows = 32;      // for a thread to reuse what it works out

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t alignment(const void* pointer) {
  return std::gcd<uintptr_t>(reinterpret_cast<uintptr_t>(pointer), kWidestElement);
}

bool is_unpadded(const Axis& axis) {
  return axis.begin == 0 && axis.first == 0 && axis.length == axis.count;
}

std::vector<Axis> axes_in_words(const Geometry& geometry, int64_t word_elements) {
  std::vector<Axis> axes = geometry.axes;
  for (Axis& axis : axes) axis.stride /= word_elements;
  if (geometry.unit > word_elements) axes.push_back(unpadded(geometry.unit / word_elements, 1));
  return axes;
}

// How many of the first axes count rows. With none, the whole output is one row.
size_t count_outer_axes(const std::vector<Axis>& axes) {
  if (axes.size() > 1 && is_unpadded(axes[0]) && axes[0].length >= kEnoughRows) return 1;
  size_t outer = axes.size();
  for (int64_t row = 1; outer > 0 && row < kShortestRow;) row *= axes[--outer].length;
  return outer;
}

}  // namespace

Plan::Plan(const Geometry& geometry, const void* input, const void* output, const void* given_fill)
    : mode(geometry.mode), axes{}, fill{} {
  const int element_bytes = geometry.element_bytes;
  const int64_t aligned_to = std::min(alignment(input), alignment(output));
  word_bytes = std::max<int>(std::gcd(geometry.unit * element_bytes, aligned_to), element_bytes);
  is_word_aligned = aligned_to >= word_bytes;
  are_stores_aligned = alignment(output) >= kStoreBytes;
  for (int at = 0; given_fill && at < word_bytes; at += element_bytes) {
    std::memcpy(fill + at, given_fill, element_bytes);
  }

  const int word_elements = word_bytes / element_bytes;
  std::vector<Axis> all = axes_in_words(geometry, word_elements);
  outer_rank = static_cast<int>(count_outer_axes(all));
  if (outer_rank == 0) {
    all.insert(all.begin(), unpadded(1, 0));
    outer_rank = 1;
  }
  if (all.size() > kMostAxes) throw std::invalid_argument("on CUDA, at most 15 axes may be padded");
  rank = static_cast<int>(all.size());
  std::copy(all.begin(), all.end(), axes);

  const int64_t words = geometry.output_elements / word_elements;
  const int64_t store = words_in_a_store(word_bytes), span = kThreads * store;
  rows = 1;
  for (int a = 0; a < outer_rank; ++a) rows *= axes[a].length;
  row_length = words / rows;
  const int64_t aligned_rows = store / std::gcd(row_length, store);
  const int64_t wanted_rows = divide_up(kSpansInAGroup * span, row_length);
  group_rows = std::min(divide_up(wanted_rows, aligned_rows) * aligned_rows, rows);
  groups = divide_up(rows, group_rows);
  last_group_length = words - (groups - 1) * group_rows * row_length;
  spans = divide_up(group_rows * row_length, span);

  band_height = kTallestBand;
  while (band_height > kGroupsAtOnce && spans * groups / band_height < kEnoughBlocks) {
    band_height /= 2;
  }
  const int64_t all_blocks = spans * divide_up(groups, band_height);
  if (all_blocks > INT32_MAX) throw std::invalid_argument("the output is too large for CUDA");
  blocks = static_cast<unsigned>(all_blocks);

  has_table = outer_rank > 1 || !is_unpadded(axes[0]);
  table_width = static_cast<int>(span / row_length + 2);
  is_huge = std::max(words, geometry.input_elements / word_elements) > INT32_MAX - span;
}

}  // namespace onnxpad::gpu
