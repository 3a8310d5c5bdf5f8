// The three kinds of number that products are computed in, and the step that every product is made of.
//
// A processor multiplies a 32-bit word in each lane at a time: one float, two 16-bit integers or four bytes. So 16-bit
// fixed point is twice as fast as float. It is also several times finer than bfloat16, and its sums are exact.
//
// Values are rounded a group at a time, with a scale for the group. Each kind has:
//   Element, kPerWord, kGroup, kTileRows
//   Sum, add(sum, weights, x), total(sum)   a vector of running sums; `x` has the same word in every lane
//   mix(values, count)                      changes the basis, keeping dot products; twice, it multiplies by kMixGain
//   scale(values, count)                    for a group, padded with zeros to whole vectors; NaN if any value is
//   round(v, to)                            stores values that have been divided by their scale

constexpr int kPiece = 64;        // Inputs are padded to a multiple of this.
constexpr float kLeast = 1e-12f;  // A group of zeros needs a scale too.
constexpr int kStepBytes = 2 * sizeof(Words);

LS_INLINE Floats abs(Floats v) { return Floats(Words(v) & 0x7fffffff); }

struct Float32 {
  using Element = float;
  using Sum = Floats;
  static constexpr int kPerWord = 1, kGroup = 256, kTileRows = kRowsInRegisters, kOffset = 0, kMixGain = 1;

  static LS_INLINE Sum add(Sum sum, Ints weights, Ints x) { return fma(Floats(weights), Floats(x), sum); }
  static LS_INLINE Floats total(Sum sum) { return sum; }
  static LS_INLINE void mix(float*, int) {}
  static LS_INLINE float scale(const float*, int) { return 1; }
  static LS_INLINE void round(Floats v, Element* to) { store(to, v); }
};

struct Int16 {
  using Element = int16_t;
  using Sum = PairSums;
  static constexpr int kPerWord = 2, kGroup = 256, kTileRows = kRowsInRegisters, kOffset = 0, kMixGain = 1;

  static LS_INLINE Sum add(Sum sum, Ints weights, Ints x) { return dot2(sum, weights, x); }
  static LS_INLINE Floats total(Sum sum) { return to_floats(fold(sum)); }
  static LS_INLINE void mix(float*, int) {}

  // A dot product is at most the product of the two lengths. With both under the root of 2^31, even after rounding,
  // no input can overflow a sum.
  static LS_INLINE float scale(const float* values, int count) {
    Floats squares{}, largest = splat(kLeast);
    for (int i = 0; i < count; i += kLanes) {
      const Floats v = load(values + i);
      squares = fma(v, v, squares);
      largest = max(largest, abs(v));
    }
    return std::max(std::sqrt(sum_lanes(squares)[0]) * (1.0f / 46300), max_lanes(largest)[0] * (1.0f / 32767));
  }

  static LS_INLINE void round(Floats v, Element* to) {
    store(to, __builtin_convertvector(Words(v + kRounder), Halves));
  }
};

template <int kDistance = kLanes / 2>
LS_INLINE Floats hadamard_lanes(Floats v) {
  const Floats signs = (lane_numbers() & kDistance) != 0 ? splat(-1) : splat(1);
  v = fma(v, signs, swap_lanes<kDistance>(v));
  if constexpr (kDistance > 1) v = hadamard_lanes<kDistance / 2>(v);
  return v;
}

struct Int8 {
  using Element = int8_t;
  using Sum = Ints;
  static constexpr int kPerWord = 4, kGroup = 256, kTileRows = kInt8Rows, kOffset = kInt8Offset, kMixGain = kPiece;

  static LS_INLINE Sum add(Sum sum, Ints weights, Ints x) { return dot4(sum, weights, x); }
  static LS_INLINE Floats total(Sum sum) { return to_floats(sum); }

  // The Walsh-Hadamard transform of each piece. It spreads an outlier, which would take the whole range for itself.
  static LS_INLINE void mix(float* values, int count) {
    constexpr int kVectors = kPiece / kLanes;
    for (float* piece = values; piece < values + count; piece += kPiece) {
      Floats v[kVectors];
      LS_UNROLL
      for (int i = 0; i < kVectors; ++i) v[i] = hadamard_lanes(load(piece + i * kLanes));
      LS_UNROLL
      for (int distance = 1; distance < kVectors; distance *= 2) {
        LS_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          if (i & distance) continue;
          const Floats a = v[i], b = v[i + distance];
          v[i] = a + b, v[i + distance] = a - b;
        }
      }
      LS_UNROLL
      for (int i = 0; i < kVectors; ++i) store(piece + i * kLanes, v[i]);
    }
  }

  static LS_INLINE float scale(const float* values, int count) {
    Floats largest = splat(kLeast);
    for (int i = 0; i < count; i += kLanes) largest = max(largest, abs(load(values + i)));
    float flaw = 0;  // Mixing has spread a NaN over its piece, and max may have dropped it.
    for (int i = 0; i < count; i += kPiece) flaw += values[i] * 0;
    return max_lanes(largest)[0] * (1.0f / 127) + flaw;
  }

  static LS_INLINE void round(Floats v, Element* to) { store(to, low_bytes(Ints(v + kRounder))); }
};

// E4M3, for storing KV. An element stands for 128 times its value, so that it widens to an Int16 of the same scale.
struct Float8 {
  using Element = uint8_t;
  static constexpr int kPerWord = Int16::kPerWord;

  // Rounding may add a sixteenth.
  static LS_INLINE float scale(const float* values, int count) { return Int16::scale(values, count) * 1.07f; }

  static LS_INLINE void round(Floats v, Element* to) {
    const Words size = Words(abs(v));
    const Words normal = ((size + 0x7ffff + (size >> 20 & 1)) >> 20) - (127 << 3);  // Ties go to even.
    const Words subnormal = Words(fma(abs(v), splat(4), splat(kRounder)));
    store(to, low_bytes(Ints(((abs(v) < 2.0f ? subnormal : normal) & 0x7f) | (Words(v) >> 24 & 0x80))));
  }

  // Shifted into the fields of a float16, the bits stand for a 256th of their value.
  static LS_INLINE Floats read_256ths(const char* from) {
    return from_halves(to_halves(load<Bytes>(from)) << 7 & 0xbf80);
  }

  static LS_INLINE void widen(const char* from, int16_t* to) { Int16::round(read_256ths(from) * (256.0f * 128), to); }
};

template <class N>
LS_INLINE void round_group(const float* values, int count, float scale, typename N::Element* to) {
  const Floats inverse = splat(1 / scale);
  for (int i = 0; i < count; i += kLanes) N::round(load(values + i) * inverse, to + i);
}

// The registers of a product: a pair of vectors of sums for each of kRows rows.
template <class N, int kRows>
struct Tile {
  typename N::Sum sums[kRows][2];

  LS_INLINE void clear() {
    LS_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r][0] = sums[r][1] = typename N::Sum{};
  }

  // Multiplies two vectors by a word of each row. The first row's is at `x`, and the rows lie kStride bytes apart.
  template <size_t kStride>
  LS_INLINE void step(const void* x, const void* first, const void* second) {
    step<kStride>(x, load<Ints>(first), load<Ints>(second));
  }

  template <size_t kStride>
  LS_INLINE void step(const void* x, Ints a, Ints b) {
    LS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Ints word = Ints{} + load<int32_t>(static_cast<const char*>(x) + r * kStride);
      sums[r][0] = N::add(sums[r][0], a, word);
      sums[r][1] = N::add(sums[r][1], b, word);
    }
  }

  LS_INLINE Floats total(int row, int half) const { return N::total(sums[row][half]); }
};

// Calls body(rows), with a count from 1 to kMost as a compile-time constant.
template <int kMost, class Body>
LS_INLINE auto with_rows(int rows, const Body& body) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return with_rows<kMost - 1>(rows, body);
  }
  return body(std::integral_constant<int, kMost>{});
}

// Calls body(N{}) for the kind of number that a matrix is stored in.
template <class Body>
LS_INLINE auto with_numbers(Format format, const Body& body) {
  if (format == Format::kInt8) return body(Int8{});
  if (format == Format::kInt16) return body(Int16{});
  if (format == Format::kFloat32) return body(Float32{});
  throw UnknownFormat{};
}
