// A program writes one small piece of the output, of a shape that recurs throughout the tensor.
//
// Each step loads one vector of the input, shuffles it by a pattern and stores it, so a row of two
// elements costs no more per byte than a long one. A long stretch of plain copying is one step.
#pragma once

#include <map>

#include "geometry.h"

namespace onnxpad {

enum class Isa { kPortable, kAvx2, kAvx512 };

constexpr int kWidestVector = 64;

// The fill, repeated over a whole vector. A pattern is as wide.
struct alignas(kWidestVector) Vector {
  uint8_t bytes[kWidestVector];
};

struct Step {
  uint32_t from, to;  // byte offsets
  uint32_t pattern;   // its index, unless `bytes` is more than a vector: then a plain copy
  uint32_t bytes;
};

struct Program {
  // Runs the steps `times` times, each time `from_stride` and `to_stride` bytes further on.
  using Runner = void (*)(const Program&, const uint8_t* from, uint8_t* to, const Vector& fill,
                          int64_t times, int64_t from_stride, int64_t to_stride);

  Runner run = nullptr;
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
  ProgramBuilder(Isa isa, int element_bytes);
  void add(const Run& run);
  Program finish();

 private:
  void add_element(int64_t source);
  void flush();
  void add_step(int64_t from, uint32_t pattern, int64_t bytes);

  const int element_bytes_;
  Program program_;
  std::vector<int64_t> pending_;
  int64_t lowest_ = 0, highest_ = kFill, written_ = 0;
  std::map<std::string, uint32_t> known_patterns_;
};

// The best that this CPU has, unless the environment variable ONNXPAD_ISA names a lesser one.
Isa choose_isa();

// In program_x86.cc. `use_vectors` sets `run`, `width` and `lane`, if it can.
Isa best_isa();
void use_vectors(Program& program, Isa isa, bool whole_words);

}  // namespace onnxpad
