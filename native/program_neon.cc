// Programs on NEON, which every 64-bit ARM has. A vector here is two of its registers.
#include "program.h"

#ifdef ONNXPAD_NEON
#include <arm_neon.h>

#include <cstring>

namespace onnxpad {
namespace {

inline void read_ahead(const uint8_t*) {}  // what it gains cannot be measured under emulation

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
struct Bytes32 {
  static constexpr int kWidth = 32, kLane = 1;

  Bytes32(const uint8_t* pattern, const uint8_t* fill)
      : first(vld1q_u8(pattern)), second(vld1q_u8(pattern + 16)), fill(vld1q_u8(fill)) {}
  uint8x16x2_t pick(const uint8_t* x) const {
    const uint8x16x2_t table{{vld1q_u8(x), vld1q_u8(x + 16)}};
    return {{vqtbx2q_u8(fill, table, first), vqtbx2q_u8(fill, table, second)}};
  }
  uint8x16x2_t pick(const uint8_t* a, const uint8_t* b) const {
    const uint8x16x4_t table{{vld1q_u8(a), vld1q_u8(a + 16), vld1q_u8(b), vld1q_u8(b + 16)}};
    return {{vqtbx4q_u8(fill, table, first), vqtbx4q_u8(fill, table, second)}};
  }
  void store(uint8_t* y, const uint8x16x2_t& picked) const {
    vst1q_u8(y, picked.val[0]), vst1q_u8(y + 16, picked.val[1]);
  }

  uint8x16_t first, second, fill;
};

#define TARGET
#include "run_steps.h"

}  // namespace

Isa best_isa() { return Isa::kBase; }

bool use_vectors(Program& program, Isa isa, bool) {
  if (isa == Isa::kPortable) return false;
  use<Bytes32>(program);
  return true;
}

}  // namespace onnxpad
#endif
