// Moves one run with plain loops, which the compiler vectorises for whatever it targets.
#pragma once

#include <cstdint>
#include <cstring>

namespace onnxpad {

template <size_t kBytes>
void spread(const uint8_t* from, int64_t step, uint8_t* to, int64_t count) {
  uint8_t value[kBytes];
  std::memcpy(value, from, kBytes);
  const bool is_one_byte_repeated = std::memcmp(value, value + 1, kBytes - 1) == 0;
  if (step == 0 && is_one_byte_repeated && count > 16) {
    std::memset(to, value[0], count * kBytes);
  } else if (step == 0) {
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * kBytes, value, kBytes);
  } else {
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * kBytes, from - i * kBytes, kBytes);
  }
}

// Copies `count` items of `bytes` each, moving through `from` by `step` items.
inline void copy_run(const uint8_t* from, int64_t step, uint8_t* to, int64_t count, int64_t bytes) {
  if (step == 1) return void(std::memcpy(to, from, count * bytes));
  switch (bytes) {
    case 1:
      return spread<1>(from, step, to, count);
    case 2:
      return spread<2>(from, step, to, count);
    case 4:
      return spread<4>(from, step, to, count);
    case 8:
      return spread<8>(from, step, to, count);
    case 16:
      return spread<16>(from, step, to, count);
  }
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * bytes, from + i * step * bytes, bytes);
}

}  // namespace onnxpad
