// Programs on NEON, which every 64-bit ARM has. A vector here is two of its registers.
#include "program.h"

#ifdef ONNXPAD_NEON
#include <arm_neon.h>

#include <cstring>

namespace onnxpad {
namespace {

struct Line {
  static Line load(const uint8_t* at) {
    return {vld1q_u8(at), vld1q_u8(at + 16), vld1q_u8(at + 32), vld1q_u8(at + 48)};
  }
  static Line repeat(uint64_t low, uint64_t high) {
    const uint8x16_t both = vcombine_u8(vcreate_u8(low), vcreate_u8(high));
    return {both, both, both, both};
  }
  void store(uint8_t* at) const {
    vst1q_u8(at, a), vst1q_u8(at + 16, b), vst1q_u8(at + 32, c), vst1q_u8(at + 48, d);
  }

  uint8x16_t a, b, c, d;
};

// Where its index lies beyond the table, a lookup keeps the fill that was there.
template <int kWindows>
inline void bytes_32(const Operands& o) {
  const uint8x16_t fill = vld1q_u8(o.fill);
  const uint8x16_t first = vld1q_u8(o.pattern), second = vld1q_u8(o.pattern + 16);
  if constexpr (kWindows == 2) {
    const uint8x16x4_t table{
        {vld1q_u8(o.a), vld1q_u8(o.a + 16), vld1q_u8(o.b), vld1q_u8(o.b + 16)}};
    vst1q_u8(o.y, vqtbx4q_u8(fill, table, first));
    vst1q_u8(o.y + 16, vqtbx4q_u8(fill, table, second));
  } else {
    const uint8x16x2_t table{{vld1q_u8(o.a), vld1q_u8(o.a + 16)}};
    vst1q_u8(o.y, vqtbx2q_u8(fill, table, first));
    vst1q_u8(o.y + 16, vqtbx2q_u8(fill, table, second));
  }
}

#define TARGET
#include "run_steps.h"

}  // namespace

Isa best_isa() { return Isa::kBase; }

bool use_vectors(Program& program, Isa isa, bool, int windows) {
  if (isa == Isa::kPortable) return false;
  program.lane = 1;
  program.width = 32;
  program.run = windows == 2 ? run_steps<bytes_32<2>, 32> : run_steps<bytes_32<1>, 32>;
  return true;
}

}  // namespace onnxpad
#endif
