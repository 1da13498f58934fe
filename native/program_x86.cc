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

// What one step works on. In a pattern, the lanes of `b` are numbered after those of `a`.
struct Operands {
  const uint8_t *a, *b, *pattern, *fill;
  uint8_t* y;
};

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
  _mm512_storeu_si512(o.y, _mm512_mask_load_epi32(y, _mm512_movepi32_mask(pattern), o.fill));
}

template <int kWindows>
AVX512_VBMI inline void bytes_64(const Operands& o) {
  const __m512i pattern = _mm512_load_si512(o.pattern), a = _mm512_loadu_si512(o.a);
  const __m512i y =
      _mm512_permutex2var_epi8(a, pattern, kWindows == 2 ? _mm512_loadu_si512(o.b) : a);
  _mm512_storeu_si512(o.y, _mm512_mask_loadu_epi8(y, _mm512_movepi8_mask(pattern), o.fill));
}

using Words32 [[gnu::vector_size(32), gnu::aligned(1), gnu::may_alias]] = uint64_t;
using Words64 [[gnu::vector_size(64), gnu::aligned(1), gnu::may_alias]] = uint64_t;

// Up to here, a loop that stores whole cache lines is at least as fast as memcpy.
constexpr size_t kLongestLoop = 1 << 18;

template <class Word>
uint64_t repeated(const uint8_t* element) {
  Word word;
  std::memcpy(&word, element, sizeof word);
  return word * (~uint64_t{0} / static_cast<Word>(~Word{0}));
}

// A step of at least 64 bytes, by stores that cross no cache line but for the first and the last.
template <int kWidth>
[[gnu::always_inline]] inline void long_step(const Operands& o, const Step& step, int element) {
  const size_t to_a_line = -reinterpret_cast<uintptr_t>(o.y) % 64, last = step.bytes - 64;
  if (step.pattern == kLongCopy) {
    if (step.bytes > kLongestLoop) return void(std::memcpy(o.y, o.a, step.bytes));
    const auto copy = [&](size_t at) __attribute__((always_inline)) {
      if (kWidth == 64) {
        *reinterpret_cast<Words64*>(o.y + at) = *reinterpret_cast<const Words64*>(o.a + at);
      } else {
        *reinterpret_cast<Words32*>(o.y + at) = *reinterpret_cast<const Words32*>(o.a + at);
        *reinterpret_cast<Words32*>(o.y + at + 32) =
            *reinterpret_cast<const Words32*>(o.a + at + 32);
      }
    };
    copy(0);
    for (size_t at = to_a_line; at < last; at += 64) copy(at);
    return copy(last);
  }
  const uint8_t* const value = step.pattern == kLongFill ? o.fill : o.a;
  const uint64_t low = element == 1   ? repeated<uint8_t>(value)
                       : element == 2 ? repeated<uint16_t>(value)
                       : element == 4 ? repeated<uint32_t>(value)
                                      : repeated<uint64_t>(value);
  const uint64_t high = element == 16 ? repeated<uint64_t>(value + 8) : low;
  const auto set = [&](size_t at) __attribute__((always_inline)) {
    if (kWidth == 64) {
      *reinterpret_cast<Words64*>(o.y + at) = Words64{low, high, low, high, low, high, low, high};
    } else {
      *reinterpret_cast<Words32*>(o.y + at) = Words32{low, high, low, high};
      *reinterpret_cast<Words32*>(o.y + at + 32) = Words32{low, high, low, high};
    }
  };
  set(0);
  for (size_t at = to_a_line & -element; at < last; at += 64) set(at);
  set(last);
}

// A template cannot take its instruction set from its argument.
#define DEFINE_RUNNER(TARGET, shuffle, width)                                             \
  template <int kWindows>                                                                 \
  TARGET void run_##shuffle(const Program& program, const uint8_t* from, uint8_t* to,     \
                            const Vector& fill, int64_t times, int64_t from_stride,       \
                            int64_t to_stride) {                                          \
    const Vector* const patterns = program.patterns.data();                               \
    for (int64_t time = 0; time < times; ++time) {                                        \
      const uint8_t* const x = from + time * from_stride;                                 \
      uint8_t* const y = to + time * to_stride;                                           \
      for (const Step& step : program.steps) {                                            \
        Operands o{x + step.from[0], x + step.from[1], nullptr, fill.bytes, y + step.to}; \
        if (step.bytes > width) {                                                         \
          long_step<width>(o, step, program.element_bytes);                               \
        } else {                                                                          \
          o.pattern = patterns[step.pattern].bytes;                                       \
          shuffle<kWindows>(o);                                                           \
        }                                                                                 \
      }                                                                                   \
    }                                                                                     \
  }

DEFINE_RUNNER(AVX2, bytes_16, 16)
DEFINE_RUNNER(AVX2, words_32, 32)
DEFINE_RUNNER(AVX512, words_64, 64)
DEFINE_RUNNER(AVX512_VBMI, bytes_64, 64)

template <int kWindows>
Program::Runner runner(bool wide, bool whole_words) {
  if (whole_words) return wide ? run_words_64<kWindows> : run_words_32<kWindows>;
  return wide ? run_bytes_64<kWindows> : run_bytes_16<kWindows>;
}

}  // namespace

Isa best_isa() {
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) return Isa::kAvx512;
  return __builtin_cpu_supports("avx2") ? Isa::kAvx2 : Isa::kPortable;
}

bool use_vectors(Program& program, Isa isa, bool whole_words, int windows) {
  if (isa == Isa::kPortable) return false;
  const bool wide = isa == Isa::kAvx512 && (whole_words || __builtin_cpu_supports("avx512vbmi"));
  program.lane = whole_words ? 4 : 1;
  program.width = wide ? 64 : whole_words ? 32 : 16;
  program.run = (windows == 2 ? runner<2> : runner<1>)(wide, whole_words);
  return true;
}

}  // namespace onnxpad

#else

namespace onnxpad {

Isa best_isa() { return Isa::kPortable; }

bool use_vectors(Program&, Isa, bool, int) { return false; }

}  // namespace onnxpad

#endif
