// Programs on AVX2 and AVX-512. Only these functions are compiled for them, so that one binary
// runs on any x86-64.
#include "program.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#include <cstring>

namespace onnxpad {
namespace {

#define AVX2 __attribute__((target("avx2")))
#define AVX512 __attribute__((target("avx512f,avx512dq")))
#define AVX512_VBMI __attribute__((target("avx512f,avx512bw,avx512vbmi")))

template <class V>
const V* as(const uint8_t* bytes) {
  return reinterpret_cast<const V*>(bytes);
}

AVX2 inline void bytes_16(const uint8_t* x, uint8_t* y, const uint8_t* order, const uint8_t* fill) {
  const __m128i pattern = _mm_load_si128(as<__m128i>(order));
  const __m128i moved = _mm_shuffle_epi8(_mm_loadu_si128(as<__m128i>(x)), pattern);
  const __m128i filled = _mm_blendv_epi8(moved, _mm_load_si128(as<__m128i>(fill)), pattern);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(y), filled);
}

AVX2 inline void words_32(const uint8_t* x, uint8_t* y, const uint8_t* order, const uint8_t* fill) {
  const __m256i pattern = _mm256_load_si256(as<__m256i>(order));
  const __m256i moved = _mm256_permutevar8x32_epi32(_mm256_loadu_si256(as<__m256i>(x)), pattern);
  const __m256i filled = _mm256_blendv_epi8(moved, _mm256_load_si256(as<__m256i>(fill)), pattern);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(y), filled);
}

AVX512 inline void words_64(const uint8_t* x, uint8_t* y, const uint8_t* order,
                            const uint8_t* fill) {
  const __m512i pattern = _mm512_load_si512(order);
  const auto moved = static_cast<__mmask16>(~_mm512_movepi32_mask(pattern));
  _mm512_storeu_si512(y, _mm512_mask_permutexvar_epi32(_mm512_load_si512(fill), moved, pattern,
                                                       _mm512_loadu_si512(x)));
}

AVX512_VBMI inline void bytes_64(const uint8_t* x, uint8_t* y, const uint8_t* order,
                                 const uint8_t* fill) {
  const __m512i pattern = _mm512_load_si512(order);
  const __mmask64 moved = ~_mm512_movepi8_mask(pattern);
  _mm512_storeu_si512(y, _mm512_mask_permutexvar_epi8(_mm512_load_si512(fill), moved, pattern,
                                                      _mm512_loadu_si512(x)));
}

// A template cannot take its instruction set from its argument.
#define DEFINE_RUNNER(TARGET, shuffle, width)                                            \
  TARGET void run_##shuffle(const Program& program, const uint8_t* from, uint8_t* to,    \
                            const Vector& fill, int64_t times, int64_t from_stride,      \
                            int64_t to_stride) {                                         \
    const Vector* const patterns = program.patterns.data();                              \
    for (int64_t time = 0; time < times; ++time) {                                       \
      const uint8_t* const x = from + time * from_stride;                                \
      uint8_t* const y = to + time * to_stride;                                          \
      for (const Step& step : program.steps) {                                           \
        if (step.bytes > width) {                                                        \
          std::memcpy(y + step.to, x + step.from, step.bytes);                           \
        } else {                                                                         \
          shuffle(x + step.from, y + step.to, patterns[step.pattern].bytes, fill.bytes); \
        }                                                                                \
      }                                                                                  \
    }                                                                                    \
  }

DEFINE_RUNNER(AVX2, bytes_16, 16)
DEFINE_RUNNER(AVX2, words_32, 32)
DEFINE_RUNNER(AVX512, words_64, 64)
DEFINE_RUNNER(AVX512_VBMI, bytes_64, 64)

}  // namespace

Isa best_isa() {
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) return Isa::kAvx512;
  return __builtin_cpu_supports("avx2") ? Isa::kAvx2 : Isa::kPortable;
}

void use_vectors(Program& program, Isa isa, bool whole_words) {
  if (isa == Isa::kPortable) return;
  const bool wide = isa == Isa::kAvx512 && (whole_words || __builtin_cpu_supports("avx512vbmi"));
  program.lane = whole_words ? 4 : 1;
  program.width = wide ? 64 : whole_words ? 32 : 16;
  program.run =
      whole_words ? (wide ? run_words_64 : run_words_32) : (wide ? run_bytes_64 : run_bytes_16);
}

}  // namespace onnxpad

#else

namespace onnxpad {

Isa best_isa() { return Isa::kPortable; }

void use_vectors(Program&, Isa, bool) {}

}  // namespace onnxpad

#endif
