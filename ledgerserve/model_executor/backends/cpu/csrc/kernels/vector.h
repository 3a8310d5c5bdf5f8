// Vectors of kLanes elements. Arithmetic, comparison and ?: come from the compiler; a cast keeps the bits.
//
// The file that includes this one defines, before it:
//   kLanes
//   kRowsInRegisters, kInt8Rows   how many rows of two-vector sums its registers hold
//   kInt8Offset                   what dot4 wants added to each weight
//   LS_SHORT_SUMS                 if products of small weights are faster in 16-bit sums
// and after it:
//   fma(a, b, c)                  a * b + c
//   max(a, b)                     a > b ? a : b
//   from_halves(bits)             widens float16
//   low_bytes(x)                  of each lane
//   to_halves(b), from_bytes(b)   widen bytes with their signs, to 16 and to 32 bits
//   look_up(table, indices)       for each byte, the one at that index among the table's 16, which repeat
//   dot4(sums, weights, x)        adds to each lane the products of its four bytes
//   dot2(sums, weights, x)        the same for two 16-bit integers, in PairSums, which fold(sums) turns into Ints
//   short_dot4, fold_shorts       with LS_SHORT_SUMS: dot4 for unsigned weights, in a lane's two halves

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

constexpr int kPair = 2 * kLanes;
constexpr int kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class V = Floats>
LS_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
LS_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

LS_INLINE Floats splat(float x) { return x - Floats{}; }
LS_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

LS_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// For the ends of rows: touches only the first `count` elements, or all of them if there are more.
template <class V = Floats, class T>
LS_INLINE V load_first(const T* from, int count, V rest = V{}) {
  if (__builtin_expect(count >= kLanes, 1)) return load<V>(from);
  T lanes[kLanes];
  store(lanes, rest);
  for (int i = 0; i < count; ++i) lanes[i] = from[i];
  return load<V>(lanes);
}

template <class V, class T>
LS_INLINE void store_first(T* to, int count, V v) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
  T lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

template <int kDistance, int... kLane>
LS_INLINE Floats swap_lanes(Floats v, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(v, v, (kLane ^ kDistance)...);
#else
  return __builtin_shuffle(v, Ints{(kLane ^ kDistance)...});
#endif
}

// Lane i trades places with lane i ^ kDistance.
template <int kDistance>
LS_INLINE Floats swap_lanes(Floats v) {
  return swap_lanes<kDistance>(v, std::make_integer_sequence<int, kLanes>{});
}

template <int kFirst, int... kLane>
LS_INLINE Floats in_turn(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Together they become a[0], b[0], a[1], b[1] and so on.
LS_INLINE void interleave(Floats& a, Floats& b) {
  const auto lanes = std::make_integer_sequence<int, kLanes>{};
  const Floats low = in_turn<0>(a, b, lanes);
  b = in_turn<kLanes / 2>(a, b, lanes), a = low;
}
