// The loop over a program's steps. A template cannot take its instruction set from an argument,
// so this file is included once for each: inside a namespace that has `Line`, 64 bytes with
// `load`, `repeat` and `store`, and with TARGET defined as what compiles a function for that set.

template <class Word>
uint64_t repeated(const uint8_t* element) {
  Word word;
  std::memcpy(&word, element, sizeof word);
  return word * (~uint64_t{0} / static_cast<Word>(~Word{0}));
}

// A step of at least 64 bytes, by stores that cross no cache line but for the first and the last.
TARGET inline void long_step(const Operands& o, const Step& step, int element) {
  // Up to here, a loop that stores whole cache lines is at least as fast as memcpy.
  constexpr size_t kLongestLoop = 1 << 18;
  const uint8_t* const x = o.a;
  uint8_t* const y = o.y;
  const size_t to_a_line = (0 - reinterpret_cast<uintptr_t>(y)) % 64, last = step.bytes - 64;
  if (step.pattern == kLongCopy) {
    if (step.bytes > kLongestLoop) return void(std::memcpy(y, x, step.bytes));
    Line::load(x).store(y);
    for (size_t at = to_a_line; at < last; at += 64) Line::load(x + at).store(y + at);
    return Line::load(x + last).store(y + last);
  }
  const uint8_t* const value = step.pattern == kLongFill ? o.fill : x;
  const uint64_t low = element == 1   ? repeated<uint8_t>(value)
                       : element == 2 ? repeated<uint16_t>(value)
                       : element == 4 ? repeated<uint32_t>(value)
                                      : repeated<uint64_t>(value);
  const Line line = Line::repeat(low, element == 16 ? repeated<uint64_t>(value + 8) : low);
  line.store(y);
  for (size_t at = to_a_line & -element; at < last; at += 64) line.store(y + at);
  line.store(y + last);
}

template <void (*kShuffle)(const Operands&), uint32_t kWidth>
TARGET ONNXPAD_FLATTEN void run_steps(const Program& program, const uint8_t* from, uint8_t* to,
                                      const Vector& fill, int64_t times, int64_t from_stride,
                                      int64_t to_stride) {
  const Vector* const patterns = program.patterns.data();
  for (int64_t time = 0; time < times; ++time) {
    const uint8_t* const x = from + time * from_stride;
    uint8_t* const y = to + time * to_stride;
    for (const Step& step : program.steps) {
      Operands o{x + step.from[0], x + step.from[1], nullptr, fill.bytes, y + step.to};
      if (step.bytes > kWidth) {
        long_step(o, step, program.element_bytes);
      } else {
        o.pattern = patterns[step.pattern].bytes;
        kShuffle(o);
      }
    }
  }
}

#undef TARGET
