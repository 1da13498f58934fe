// A program writes one small piece of the output, of a shape that recurs throughout the tensor.
//
// Each step loads one or two vectors of the input, shuffles them by a pattern and stores one, so a
// row of two elements costs no more per byte than a long one. What a step stores past its share,
// the next step overwrites. A long stretch of copying, repeating or filling is a single step.
#pragma once

#include <map>

#include "geometry.h"

#if (defined(__x86_64__) || defined(_M_X64)) && !defined(_M_ARM64EC)
#define ONNXPAD_X86
#elif (defined(__aarch64__) && !defined(__AARCH64EB__)) || defined(_M_ARM64)
#define ONNXPAD_NEON
#endif

#if defined(__GNUC__) || defined(__clang__)
#define ONNXPAD_FLATTEN __attribute__((flatten))
#else
#define ONNXPAD_FLATTEN
#endif

namespace onnxpad {

// kBase is AVX2 on x86-64 and NEON on ARM.
enum class Isa { kPortable, kBase, kAvx512 };

constexpr int kWidestVector = 64;

// The fill, repeated over a whole vector. A pattern is as wide.
struct alignas(kWidestVector) Vector {
  uint8_t bytes[kWidestVector];
};

// A step of more `bytes` than a vector has no pattern, but one of these. The first three are
// a run's step plus one. With vectors, reversing is left to ordinary steps.
constexpr uint32_t kLongReverse = 0, kLongRepeat = 1, kLongCopy = 2, kLongFill = 3;

struct Step {
  uint32_t from[2], to;  // byte offsets
  uint32_t pattern;      // its index
  uint32_t bytes;
};

struct Program {
  // Runs the steps `times` times, each time `from_stride` and `to_stride` bytes further on.
  using Runner = void (*)(const Program&, const uint8_t* from, uint8_t* to, const Vector& fill,
                          int64_t times, int64_t from_stride, int64_t to_stride);

  Runner run = nullptr;
  int element_bytes = 0;
  int width = 0;  // of a vector, in bytes
  int lane = 0;   // the bytes that one entry of a pattern moves; a negative entry takes the fill
  std::vector<Step> steps;
  std::vector<Vector> patterns;
  // Steps move whole vectors, so they touch this many bytes: up to a vector more than they need.
  int64_t reads = 0, writes = 0;
};

// Is told, in order, what each output element reads. Offsets are in elements.
class ProgramBuilder {
 public:
  // `windows` is how many vectors a step may load, 1 or 2.
  ProgramBuilder(Isa isa, int element_bytes, int windows);
  void add(const Run& run);
  Program finish();

 private:
  // The span of the input that a step loads as one vector.
  struct Window {
    int64_t low = 0, high = kFill;
  };

  void add_element(int64_t source);
  bool cover(int64_t source);
  void flush();
  void add_step(uint32_t pattern, int64_t bytes, int64_t bytes_read);

  const int element_bytes_;
  bool has_vectors_;
  Program program_;
  std::vector<int64_t> pending_;
  std::vector<Window> windows_;
  int64_t written_ = 0;
  std::map<std::string, uint32_t> known_patterns_;
};

// The best that this CPU has, unless the environment variable ONNXPAD_ISA names a lesser one.
Isa choose_isa();

// What one step works on. In a pattern, the lanes of `b` are numbered after those of `a`.
struct Operands {
  const uint8_t *a, *b, *pattern, *fill;
  uint8_t* y;
};

// In program_x86.cc or program_neon.cc. `use_vectors` sets `run`, `width` and `lane`, if it can.
Isa best_isa();
bool use_vectors(Program& program, Isa isa, bool whole_words, int windows);

}  // namespace onnxpad
