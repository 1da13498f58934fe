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

template <int kWindows>
AVX2 inline void bytes_16(const Operands& o) {
  const __m128i pattern = load_16(o.pattern);
  __m128i y = _mm_shuffle_epi8(load_16(o.a), pattern);
  if (kWindows == 2) {
    y = _mm_blendv_epi8(y, _mm_shuffle_epi8(load_16(o.b), pattern), _mm_slli_epi16(pattern, 3));
  }
  _mm_storeu_si128(reinterpret_cast<__m128i*>(o.y), _mm_blendv_epi8(y, load_16(o.fill), pattern));
}

template <int kWindows>
AVX2 inline void words_32(const Operands& o) {
  const __m256i pattern = load_32(o.pattern);
  __m256i y = _mm256_permutevar8x32_epi32(load_32(o.a), pattern);
  if (kWindows == 2) {
    const __m256i from_b = _mm256_cmpgt_epi32(pattern, _mm256_set1_epi32(7));
    y = _mm256_blendv_epi8(y, _mm256_permutevar8x32_epi32(load_32(o.b), pattern), from_b);
  }
  y = _mm256_blendv_epi8(y, load_32(o.fill), pattern);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(o.y), y);
}

template <int kWindows>
AVX512 inline void words_64(const Operands& o) {
  const __m512i pattern = _mm512_load_si512(o.pattern), a = _mm512_loadu_si512(o.a);
  const __m512i y =
      _mm512_permutex2var_epi32(a, pattern, kWindows == 2 ? _mm512_loadu_si512(o.b) : a);
  _mm512_storeu_si512(o.y, _mm512_mask_loadu_epi32(y, _mm512_movepi32_mask(pattern), o.fill));
}

template <int kWindows>
AVX512_VBMI inline void bytes_64(const Operands& o) {
  const __m512i pattern = _mm512_load_si512(o.pattern), a = _mm512_loadu_si512(o.a);
  const __m512i y =
      _mm512_permutex2var_epi8(a, pattern, kWindows == 2 ? _mm512_loadu_si512(o.b) : a);
  _mm512_storeu_si512(o.y, _mm512_mask_loadu_epi8(y, _mm512_movepi8_mask(pattern), o.fill));
}

struct TwoHalves {
  AVX2 static TwoHalves load(const uint8_t* at) { return {load_32(at), load_32(at + 32)}; }
  AVX2 static TwoHalves repeat(int64_t low, int64_t high) {
    const __m256i half = _mm256_set_epi64x(high, low, high, low);
    return {half, half};
  }
  AVX2 void store(uint8_t* at) const {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(at), first);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(at + 32), second);
  }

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

template <int kWindows>
Program::Runner runner(bool wide, bool whole_words) {
  if (whole_words && wide) return avx512::run_steps<words_64<kWindows>, 64>;
  if (whole_words) return avx2::run_steps<words_32<kWindows>, 32>;
  if (wide) return vbmi::run_steps<bytes_64<kWindows>, 64>;
  return avx2::run_steps<bytes_16<kWindows>, 16>;
}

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

bool use_vectors(Program& program, Isa isa, bool whole_words, int windows) {
  if (isa == Isa::kPortable) return false;
  static const bool shuffles_bytes = has(cpuid(7, kEcx), 1 << 1);
  const bool wide = isa == Isa::kAvx512 && (whole_words || shuffles_bytes);
  program.lane = whole_words ? 4 : 1;
  program.width = wide ? 64 : whole_words ? 32 : 16;
  program.run = (windows == 2 ? runner<2> : runner<1>)(wide, whole_words);
  return true;
}

}  // namespace onnxpad
#endif
