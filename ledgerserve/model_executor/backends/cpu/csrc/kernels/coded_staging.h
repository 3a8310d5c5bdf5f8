// Rounds the activations that meet a matrix in kCodes: to 8 bits, with a scale for each unit of 16 or 32.
//
// An outlier leaves few bits to the rest of its unit, and a handful of such units make most of a row's error. So what
// rounding takes from those is staged too, as a remainder, and their blocks are multiplied twice.

// A unit has a remainder if its squared error is more than this share of the row's. So a row has at most four.
constexpr float kCoarseShare = 0.2f;

// Reduces up to kLanes vectors at once: lane i gets the lanes of vectors[i], combined.
template <int kDistance = 1, class V, class Combine>
LS_INLINE V reduce_each(const V* vectors, int count, const Combine& combine) {
  if constexpr (kDistance == kLanes) {
    return *vectors;
  } else {
    V a = reduce_each<2 * kDistance>(vectors, count, combine), b{};
    if (kDistance < count) b = reduce_each<2 * kDistance>(vectors + kDistance, count - kDistance, combine);
    const Ints upper = (lane_numbers() & kDistance) != 0;
    return combine(upper ? b : a, V(swap_lanes<kDistance>(Floats(upper ? a : b))));
  }
}

template <class V>
LS_NOINLINE V sum_each(const V* vectors, int count) {
  return reduce_each(vectors, count, [&](V a, V b) LS_INLINE_LAMBDA { return a + b; });
}

// Writes each unit's step, in whole vectors, and gives the step above which a unit has a remainder.
template <int kUnit>
float choose_steps(const float* values, int units, float* steps) {
  // Sizes are compared as integers, among which NaN is the largest.
  const auto larger = [&](Ints a, Ints b) LS_INLINE_LAMBDA { return a > b ? a : b; };
  Floats squares{};
  for (int first = 0; first < units; first += kLanes) {
    const int count = std::min(kLanes, units - first);
    Ints sizes[kLanes];
    for (int unit = 0; unit < count; ++unit, values += kUnit) {
      Ints size = Ints(abs(load(values)));
      LS_UNROLL
      for (int i = kLanes; i < kUnit; i += kLanes) size = larger(size, Ints(abs(load(values + i))));
      sizes[unit] = size;
    }
    const Floats step = Floats(larger(reduce_each(sizes, count, larger), Ints(splat(kLeast)))) * (1.0f / 127);
    store(steps + first, step);
    squares = fma(step, step, squares);
  }
  return std::sqrt(sum_lanes(squares)[0] * kCoarseShare);
}

// Of one row. Units are staged in the order that they are read: by chunk, tile, unit, and then row.
template <class N, int kUnit>
struct StagedUnit {
  // The first two inputs of a word are summed in the low half of a lane, and the others in the high half.
  static constexpr bool kShortSums = std::is_same_v<N, SmallInt8> && !std::is_same_v<N, Int8>;

  typename N::Element elements[kUnit];
  float scale;    // Not finite if any value is not.
  float sum;      // Of the values before rounding, for the weights' offset.
  int32_t start;  // A sum that starts here loses what the codes' bias adds to it.

  // Rounds the values, or what that leaves of them. Gives the sum of the integers, spread over the lanes.
  template <bool kRemainder>
  LS_INLINE Words round(const float* values, float inverse) {
    Words total{};
    LS_UNROLL
    for (int i = 0; i < kUnit; i += kLanes) {
      Floats v = load(values + i) * inverse;
      if constexpr (kRemainder) v = (v - ((v + kRounder) - kRounder)) * 254.0f;
      N::round(v, elements + i);
      total += rounded(v);
    }
    if constexpr (kShortSums) total = (lane_numbers() & 2) != 0 ? total << 16 : total;
    return total;
  }

  static LS_INLINE Words starts(const Words* totals, int count, int bias) {
    const Words start = sum_each(totals, count) * uint32_t(-bias);
    // The high half gets back what a negative low half has borrowed.
    return kShortSums ? start + ((start & 0x8000) << 1) : start;
  }
};

// A tile's units for one chunk. Its remainders are laid out alike.
struct StagedTile {
  char *units, *remainders;
  int rows;
};

// Some blocks of a row, and how the matrix wants them.
struct Unstaged {
  const float *values, *steps;
  float coarse;  // A unit with a larger step has a remainder.
  int blocks, bias;
  bool has_offsets;
};

// Takes kLanes units at a time, so that their sums are reduced together. `twice` has a bit for each block in which an
// earlier row of the tile has a remainder. It is returned with this row's.
template <class N, int kUnit>
uint32_t stage_blocks(const Unstaged& x, const StagedTile& tile, int row, uint32_t twice) {
  using Unit = StagedUnit<N, kUnit>;
  constexpr int kUnits = kCodeBlock / kUnit;
  Unit *units = reinterpret_cast<Unit*>(tile.units), *remainders = reinterpret_cast<Unit*>(tile.remainders);
  const size_t rows = tile.rows;
  for (int first = 0; first < x.blocks * kUnits; first += kLanes) {
    const int count = std::min(kLanes, x.blocks * kUnits - first);
    const auto at = [=](int i) { return (first + i) * rows + row; };
    const float* values = x.values + first * kUnit;
    const Floats steps = load(x.steps + first), inverses = 1 / steps;
    Words totals[kLanes];
    Floats exact[kLanes];
    for (int i = 0; i < count; ++i) {
      totals[i] = units[at(i)].template round<false>(values + i * kUnit, inverses[i]);
      exact[i] = load(values + i * kUnit);
      LS_UNROLL
      for (int j = kLanes; j < kUnit; j += kLanes) exact[i] += load(values + i * kUnit + j);
    }
    const Floats sums = x.has_offsets ? sum_each(exact, count) : Floats{};
    Words starts = Unit::starts(totals, count, x.bias);
    uint32_t coarse = 0;
    for (int i = 0; i < count; ++i) {
      Unit& unit = units[at(i)];
      unit.scale = steps[i], unit.sum = sums[i], unit.start = starts[i];
      coarse |= uint32_t{steps[i] > x.coarse} << i;
    }
    if (N::kPerWord == 1 || !coarse) continue;  // Floats are not rounded.

    for (uint32_t left = coarse; left; left &= left - 1) {
      const int i = __builtin_ctz(left), block = (first + i) / kUnits;
      if (!(twice >> block & 1)) {
        // The tile's other rows get exact zeros from this block, whatever their elements are.
        for (size_t j = 0; j < kUnits * rows; ++j) remainders[block * kUnits * rows + j].scale = 0;
        twice |= 1u << block;
      }
      totals[i] = remainders[at(i)].template round<true>(values + i * kUnit, inverses[i]);
    }
    starts = Unit::starts(totals, count, x.bias);
    for (uint32_t left = coarse; left; left &= left - 1) {
      const int i = __builtin_ctz(left);
      remainders[at(i)].scale = steps[i] * (1.0f / 254), remainders[at(i)].start = starts[i];
    }
  }
  return twice;
}
