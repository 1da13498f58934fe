// The loop over a program's steps. A template cannot take its instruction set from an argument,
// so this file is included once for each: inside a namespace that has `read_ahead` and `Line`, 64
// bytes with `load`, `repeat` and `store`, and with TARGET defined as what compiles a function for
// that set.
//
// A `Shuffle` is made from a pattern and the fill. It can `pick` a vector out of one or two of the
// input, and `store` that.

template <class Word>
uint64_t repeated(const uint8_t* element) {
  Word word;
  std::memcpy(&word, element, sizeof word);
  return word * (~uint64_t{0} / static_cast<Word>(~Word{0}));
}

// The bytes from one stream to the next, in the input and in the output.
struct Apart {
  int64_t x, y;
};

template <int kCount>
TARGET inline void copy_line(const uint8_t* x, uint8_t* y, Apart apart) {
  Line lines[kCount];
  for (int s = 0; s < kCount; ++s) lines[s] = Line::load(x + s * apart.x);
  for (int s = 0; s < kCount; ++s) lines[s].store(y + s * apart.y);
}

// This and `repeat` write at least 64 bytes, by stores that cross no cache line but for the first
// and the last. Here that holds for the first stream, which the others keep pace with.
template <int kCount>
TARGET inline void copy(const uint8_t* x, uint8_t* y, size_t bytes, Apart apart) {
  // Up to here, a loop that stores whole cache lines is at least as fast as memcpy.
  constexpr size_t kLongestLoop = 1 << 18;
  if (kCount == 1 && bytes > kLongestLoop) return void(std::memcpy(y, x, bytes));
  const size_t last = bytes - 64;
  copy_line<kCount>(x, y, apart);
  for (size_t at = 64 - reinterpret_cast<uintptr_t>(y) % 64; at < last; at += 64) {
    copy_line<kCount>(x + at, y + at, apart);
    for (int s = 0; s < kCount; ++s) read_ahead(x + at + s * apart.x);
  }
  copy_line<kCount>(x + last, y + last, apart);
}

TARGET inline void repeat(const uint8_t* value, int element, uint8_t* y, size_t bytes) {
  const uint64_t low = element == 1   ? repeated<uint8_t>(value)
                       : element == 2 ? repeated<uint16_t>(value)
                       : element == 4 ? repeated<uint32_t>(value)
                                      : repeated<uint64_t>(value);
  const Line line = Line::repeat(low, element == 16 ? repeated<uint64_t>(value + 8) : low);
  const size_t to_a_line = (0 - reinterpret_cast<uintptr_t>(y)) % 64, last = bytes - 64;
  line.store(y);
  for (size_t at = to_a_line & -element; at < last; at += 64) line.store(y + at);
  line.store(y + last);
}

template <class Shuffle, int kCount>
TARGET inline void shuffle(const Shuffle& by, const uint8_t* a, const uint8_t* b, uint8_t* y,
                           Apart apart) {
  decltype(by.pick(a)) picked[kCount];
  if (a == b) {
    for (int s = 0; s < kCount; ++s) picked[s] = by.pick(a + s * apart.x);
  } else {
    for (int s = 0; s < kCount; ++s) picked[s] = by.pick(a + s * apart.x, b + s * apart.x);
  }
  for (int s = 0; s < kCount; ++s) by.store(y + s * apart.y, picked[s]);
}

// A store of bytes may change any memory for all that the compiler knows, so whatever the loop
// reads again is first copied to a local. Without long steps, all of that fits in registers.
template <class Shuffle, int kCount, bool kHasLongSteps>
TARGET ONNXPAD_FLATTEN void run_steps(const Program& program, const Walk& given,
                                      const Vector& given_fill) {
  const Walk walk = given;
  const Vector fill = given_fill;
  const Vector* const patterns = program.patterns.data();
  const Step *const first = program.steps.data(), *const last = first + program.steps.size();
  const int element = program.element_bytes;
  const Apart apart{walk.from_apart, walk.to_apart};
  for (int64_t time = 0; time < walk.times; ++time) {
    const uint8_t* const from = walk.from + time * walk.from_stride;
    uint8_t* const to = walk.to + time * walk.to_stride;
    for (const Step* next = first; next != last; ++next) {
      const Step step = *next;
      const uint8_t* const x = from + step.from[0];
      uint8_t* const y = to + step.to;
      if (!kHasLongSteps || step.bytes <= Shuffle::kWidth) {
        const Shuffle by(patterns[step.pattern].bytes, fill.bytes);
        shuffle<Shuffle, kCount>(by, x, from + step.from[1], y, apart);
      } else if (step.pattern == kLongCopy) {
        copy<kCount>(x, y, step.bytes, apart);
      } else {
        for (int s = 0; s < kCount; ++s) {
          const uint8_t* const value = step.pattern == kLongFill ? fill.bytes : x + s * apart.x;
          repeat(value, element, y + s * apart.y, step.bytes);
        }
      }
    }
  }
}

template <class Shuffle, int kCount = kMostStreams>
void run(const Program& program, const Walk& walk, const Vector& fill) {
  if constexpr (kCount > 1) {
    if (walk.streams < kCount) return run<Shuffle, kCount - 1>(program, walk, fill);
  }
  program.has_long_steps ? run_steps<Shuffle, kCount, true>(program, walk, fill)
                         : run_steps<Shuffle, kCount, false>(program, walk, fill);
}

template <class Shuffle>
void use(Program& program) {
  program.run = run<Shuffle>;
  program.width = Shuffle::kWidth;
  program.lane = Shuffle::kLane;
}

#undef TARGET
