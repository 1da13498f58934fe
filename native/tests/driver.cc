// Pads without onnxruntime, in buffers of the exact size, so that a sanitiser sees any stray byte.
//
// Reads cases from standard input: four int64 (mode, element bytes, rank, number of amounts), the
// shape, the amounts, the fill and the data. For each it writes the output's size and bytes, or
// -1 if the case is refused. It aborts unless every path gives those same bytes.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "host_gpu.h"
#include "plan.h"

using namespace onnxpad;
using Bytes = std::vector<uint8_t>;

template <class T>
std::vector<T> read(size_t count) {
  std::vector<T> values(count);
  if (count && std::fread(values.data(), sizeof(T), count, stdin) != count) std::exit(0);
  return values;
}

// Both buffers start `shift` bytes past an aligned address. `adjust` may change the plan.
Bytes as_on_a_gpu(const Geometry& geometry, const Bytes& given, const Bytes& fill, size_t shift,
                  void (*adjust)(gpu::Plan&) = nullptr) {
  if (geometry.output_elements == 0) return {};
  Bytes x(shift + given.size()), y(shift + geometry.output_elements * fill.size(), uint8_t(shift));
  std::copy(given.begin(), given.end(), x.begin() + shift);
  gpu::Plan plan(geometry, x.data() + shift, y.data() + shift, fill.data());
  if (adjust) adjust(plan);
  gpu::run_on_host(plan, x.data() + shift, y.data() + shift);
  return {y.begin() + shift, y.end()};
}

// What only a very large tensor would get.
void as_if_huge(gpu::Plan& plan) {
  plan.is_huge = true;
  plan.band_height = gpu::kTallestBand;
  plan.blocks = unsigned(plan.spans * ((plan.groups - 1) / gpu::kTallestBand + 1));
}

Bytes by_every_path(const Geometry& geometry, const Bytes& x, const Bytes& fill) {
  const Bytes wanted = as_on_a_gpu(geometry, x, fill, 0);
  if (as_on_a_gpu(geometry, x, fill, 16, as_if_huge) != wanted ||
      as_on_a_gpu(geometry, x, fill, std::min<size_t>(fill.size(), 8)) != wanted) {
    std::fprintf(stderr, "the paths of the GPU kernel differ\n");
    std::abort();
  }
  for (int isa = 0; isa <= static_cast<int>(best_isa()); ++isa) {
    const Plan plan(geometry, static_cast<Isa>(isa));
    for (int64_t parts : {1, 3}) {
      Bytes y(wanted.size(), 0xa5);
      // Backwards, so that a part which spills into the next one spoils it.
      for (int64_t p = parts; p-- > 0;) plan.write(x.data(), y.data(), fill.data(), p, parts);
      if (y != wanted) {
        std::fprintf(stderr, "instruction set %d differs\n", isa);
        std::abort();
      }
    }
  }
  return wanted;
}

int main() {
#ifdef _WIN32
  for (FILE* stream : {stdin, stdout}) _setmode(_fileno(stream), _O_BINARY);
#endif
  for (;;) {
    const auto head = read<int64_t>(4), shape = read<int64_t>(head[2]);
    const auto amounts = read<int64_t>(head[3]);
    size_t bytes = head[1];
    for (int64_t size : shape) bytes *= size;
    const Bytes fill = read<uint8_t>(head[1]), x = read<uint8_t>(bytes);
    Bytes y;
    int64_t size = -1;
    try {
      const Geometry geometry(static_cast<Mode>(head[0]), shape, amounts,
                              static_cast<int>(head[1]));
      y = by_every_path(geometry, x, fill);
      size = static_cast<int64_t>(y.size());
    } catch (const std::invalid_argument&) {
    }
    std::fwrite(&size, sizeof size, 1, stdout);
    if (size > 0) std::fwrite(y.data(), 1, y.size(), stdout);
    std::fflush(stdout);
  }
}
