// Programs on AVX2 and AVX-512. Only these functions are compiled for them, so that one binary
// runs on any x86-64.
#include "program.h"

#ifdef ONNXPAD_X86
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#include <immintrin.h>

#include <cstring>

#if defined(__GNUC__) || defined(__clang__)
#define FOR(features) __attribute__((target(features)))
#else
#define FOR(features)  // MSVC takes any intrinsic anywhere
#endif
#define AVX2 FOR("avx2")
#define AVX512 FOR("avx512f,avx512dq")
#define AVX512_VBMI FOR("avx512f,avx512dq,avx512bw,avx512vbmi")

namespace onnxpad {
namespace {

AVX2 inline __m128i load_16(const uint8_t* at) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
}

AVX2 inline __m256i load_32(const uint8_t* at) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
}

AVX2 inline void store_16(uint8_t* at, __m128i bytes) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(at), bytes);
}

AVX2 inline void store_32(uint8_t* at, __m256i bytes) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(at), bytes);
}

// Wrap reads the end of a row before its beginning, which the CPU does not foresee. The address may
// lie beyond the input, since a prefetch never faults.
inline void read_ahead(const uint8_t* at) {
  constexpr uintptr_t kAhead = 2048;
  _mm_prefetch(reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(at) + kAhead),
               _MM_HINT_T0);
}

struct Bytes16 {
  static constexpr int kWidth = 16, kLane = 1;

  AVX2 Bytes16(const uint8_t* pattern, const uint8_t* fill)
      : pattern(load_16(pattern)), from_b(load_16(pattern + kMaskAt)), fill(load_16(fill)) {}
  AVX2 __m128i pick(const uint8_t* x) const { return _mm_shuffle_epi8(load_16(x), pattern); }
  AVX2 __m128i pick(const uint8_t* a, const uint8_t* b) const {
    return _mm_shuffle_epi8(_mm_blendv_epi8(load_16(a), load_16(b), from_b), pattern);
  }
  AVX2 void store(uint8_t* y, __m128i picked) const {
    store_16(y, _mm_blendv_epi8(picked, fill, pattern));
  }

  __m128i pattern, from_b, fill;
};

struct Words32 {
  static constexpr int kWidth = 32, kLane = 4;

  AVX2 Words32(const uint8_t* pattern, const uint8_t* fill)
      : pattern(load_32(pattern)), from_b(load_32(pattern + kMaskAt)), fill(load_32(fill)) {}
  AVX2 __m256i pick(const uint8_t* x) const {
    return _mm256_permutevar8x32_epi32(load_32(x), pattern);
  }
  AVX2 __m256i pick(const uint8_t* a, const uint8_t* b) const {
    return _mm256_permutevar8x32_epi32(_mm256_blendv_epi8(load_32(a), load_32(b), from_b), pattern);
  }
  AVX2 void store(uint8_t* y, __m256i picked) const {
    store_32(y, _mm256_blendv_epi8(picked, fill, pattern));
  }

  __m256i pattern, from_b, fill;
};

struct Words64 {
  static constexpr int kWidth = 64, kLane = 4;

  AVX512 Words64(const uint8_t* pattern, const uint8_t* fill)
      : pattern(_mm512_load_si512(pattern)), fill(_mm512_load_si512(fill)) {}
  AVX512 __m512i pick(const uint8_t* x) const { return pick(x, x); }
  AVX512 __m512i pick(const uint8_t* a, const uint8_t* b) const {
    return _mm512_permutex2var_epi32(_mm512_loadu_si512(a), pattern, _mm512_loadu_si512(b));
  }
  AVX512 void store(uint8_t* y, __m512i picked) const {
    _mm512_storeu_si512(y, _mm512_mask_mov_epi32(picked, _mm512_movepi32_mask(pattern), fill));
  }

  __m512i pattern, fill;
};

struct Bytes64 {
  static constexpr int kWidth = 64, kLane = 1;

  AVX512_VBMI Bytes64(const uint8_t* pattern, const uint8_t* fill)
      : pattern(_mm512_load_si512(pattern)), fill(_mm512_load_si512(fill)) {}
  AVX512_VBMI __m512i pick(const uint8_t* x) const { return pick(x, x); }
  AVX512_VBMI __m512i pick(const uint8_t* a, const uint8_t* b) const {
    return _mm512_permutex2var_epi8(_mm512_loadu_si512(a), pattern, _mm512_loadu_si512(b));
  }
  AVX512_VBMI void store(uint8_t* y, __m512i picked) const {
    _mm512_storeu_si512(y, _mm512_mask_mov_epi8(picked, _mm512_movepi8_mask(pattern), fill));
  }

  __m512i pattern, fill;
};

struct TwoHalves {
  AVX2 static TwoHalves load(const uint8_t* at) { return {load_32(at), load_32(at + 32)}; }
  AVX2 static TwoHalves repeat(int64_t low, int64_t high) {
    const __m256i half = _mm256_set_epi64x(high, low, high, low);
    return {half, half};
  }
  AVX2 void store(uint8_t* at) const { store_32(at, first), store_32(at + 32, second); }

  __m256i first, second;
};

struct Whole {
  AVX512 static Whole load(const uint8_t* at) { return {_mm512_loadu_si512(at)}; }
  AVX512 static Whole repeat(int64_t low, int64_t high) {
    return {_mm512_set_epi64(high, low, high, low, high, low, high, low)};
  }
  AVX512 void store(uint8_t* at) const { _mm512_storeu_si512(at, bytes); }

  __m512i bytes;
};

namespace avx2 {
using Line = TwoHalves;
#define TARGET AVX2
#include "run_steps.h"
}  // namespace avx2

namespace avx512 {
using Line = Whole;
#define TARGET AVX512
#include "run_steps.h"
}  // namespace avx512

namespace vbmi {
using Line = Whole;
#define TARGET AVX512_VBMI
#include "run_steps.h"
}  // namespace vbmi

enum Register { kEax, kEbx, kEcx };

uint32_t cpuid(int leaf, Register wanted) {
  int found[4];
#ifdef _MSC_VER
  __cpuidex(found, leaf, 0);
#else
  __cpuid_count(leaf, 0, found[0], found[1], found[2], found[3]);
#endif
  return static_cast<uint32_t>(found[wanted]);
}

bool has(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

// The CPU must have the instructions, and the system must save their registers.
FOR("xsave") Isa detect() {
  if (cpuid(0, kEax) < 7 || !has(cpuid(1, kEcx), 1 << 27)) return Isa::kPortable;
  const uint64_t saved = _xgetbv(0), features = cpuid(7, kEbx);
  if (!has(saved, 0x06) || !has(features, 1 << 5)) return Isa::kPortable;
  return has(saved, 0xe0) && has(features, 1 << 16 | 1 << 17 | 1 << 30) ? Isa::kAvx512 : Isa::kBase;
}

}  // namespace

Isa best_isa() {
  static const Isa best = detect();
  return best;
}

bool use_vectors(Program& program, Isa isa, bool whole_words) {
  if (isa == Isa::kPortable) return false;
  static const bool shuffles_bytes = has(cpuid(7, kEcx), 1 << 1);
  if (isa == Isa::kAvx512 && (whole_words || shuffles_bytes)) {
    whole_words ? avx512::use<Words64>(program) : vbmi::use<Bytes64>(program);
  } else {
    program.blends_first = true;
    whole_words ? avx2::use<Words32>(program) : avx2::use<Bytes16>(program);
  }
  return true;
}

}  // namespace onnxpad
#endif
