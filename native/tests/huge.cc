// Runs the GPU kernel's last blocks on tensors of about 2^31 words or more, and checks the last
// bytes. The system maps only the pages that are touched, so this takes little memory.
#include <cstdio>
#include <cstdlib>
#include <memory>

#include "host_gpu.h"

using namespace onnxpad;

constexpr int64_t kChecked = 20000;
constexpr unsigned kBlocks = 4096;

bool ends_rightly(Mode mode, const std::vector<int64_t>& shape, const std::vector<int64_t>& ends) {
  using Buffer = std::unique_ptr<uint8_t[], void (*)(void*)>;
  const Geometry geometry(mode, shape, ends, 1);
  const Buffer x(static_cast<uint8_t*>(std::calloc(geometry.input_elements, 1)), std::free);
  const Buffer y(static_cast<uint8_t*>(std::calloc(geometry.output_elements, 1)), std::free);
  const uint8_t fill = 255;
  const int rank = static_cast<int>(geometry.axes.size());
  const int64_t first = geometry.output_elements - kChecked;
  std::vector<uint8_t> wanted;
  for (int64_t o = first; o < geometry.output_elements; ++o) {
    const int64_t i = source_offset(mode, geometry.axes.data(), rank, o);
    wanted.push_back(i == kFill ? fill : x[i] = static_cast<uint8_t>(i % 251 + 1));
  }
  const gpu::Plan plan(geometry, x.get(), y.get(), &fill);
  gpu::run_on_host(plan, x.get(), y.get(), plan.blocks - std::min(plan.blocks, kBlocks));
  return std::equal(wanted.begin(), wanted.end(), &y[first]);
}

int main() {
  const int64_t limit = INT32_MAX, largest_narrow = limit - gpu::kThreads * gpu::kStoreBytes;
  const std::vector<std::pair<std::vector<int64_t>, std::vector<int64_t>>> cases = {
      {{limit + 99}, {1, 2}},                             // one row
      {{largest_narrow - 3}, {1, 2}},                     // the most that 32 bits take
      {{limit - 3}, {1, 2}},                              // a little more
      {{700001, 57, 57}, {0, 1, 1, 0, 1, 1}},             // rows at even steps
      {{3, 27001, 27001}, {0, 1, 1, 0, 2, 2}},            // rows from a table
      {{3, 27001, 27001}, {0, -26000, -26000, 0, 2, 2}},  // only the input is huge
      {{5, 7}, {0, 0, 47000, 47000}},                     // only the output
  };
  for (Mode mode : {Mode::kConstant, Mode::kEdge, Mode::kReflect, Mode::kWrap}) {
    for (const auto& [shape, ends] : cases) {
      std::puts(ends_rightly(mode, shape, ends) ? "right" : "wrong");
    }
  }
}
