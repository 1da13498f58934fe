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
constexpr int kMaskAt = 32;  // in the pattern of a step that blends first

// The fill, repeated over a whole vector. A pattern is as wide, and numbers the lanes of a step's
// second vector after those of its first.
struct alignas(kWidestVector) Vector {
  uint8_t bytes[kWidestVector];
};

// A step of more `bytes` than a vector has no pattern, but one of these. The first three are
// a run's step plus one. With vectors, reversing is left to ordinary steps.
constexpr uint32_t kLongReverse = 0, kLongRepeat = 1, kLongCopy = 2, kLongFill = 3;

struct Step {
  uint32_t from[2], to;  // byte offsets; `from` holds the same one twice if one vector is enough
  uint32_t pattern;      // its index
  uint32_t bytes;
};

// Distant stretches of the output that look alike are written side by side. They share the cost of
// reading each step, and keep more of memory busy than one stretch does.
constexpr int kMostStreams = 4;

// Where a program runs: `times` times in each stream. Distances are in bytes.
struct Walk {
  const uint8_t* from;
  uint8_t* to;
  int64_t times, from_stride, to_stride;
  int64_t streams, from_apart, to_apart;
};

struct Program {
  using Runner = void (*)(const Program&, const Walk&, const Vector& fill);

  Runner run = nullptr;
  int element_bytes = 0;
  int width = 0;  // of a vector, in bytes
  int lane = 0;   // the bytes that one entry of a pattern moves; a negative entry takes the fill
  // Whether a step blends its two vectors by a mask, and then shuffles once. That is for CPUs which
  // cannot shuffle two at a time. What a step takes from both must then fit in one.
  bool blends_first = false;
  bool has_long_steps = false;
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
    int64_t size() const { return high + 1 - low; }

    int64_t low = 0, high = kFill;
  };

  void add_element(int64_t source);
  bool cover(int64_t source);
  void blend_windows(std::string& pattern);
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

// In program_x86.cc or program_neon.cc. `use_vectors` says how a program is to run, if it can.
Isa best_isa();
bool use_vectors(Program& program, Isa isa, bool whole_words);

}  // namespace onnxpad
