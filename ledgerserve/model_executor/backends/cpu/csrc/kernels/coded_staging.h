// Rounds the activations that meet a matrix in kCodes: to 8 bits, with a scale for each unit of 16 or 32.
//
// An outlier leaves few bits to the rest of its unit, and a handful of such units make most of a row's error. So what
// rounding takes from those is staged too, as a remainder, and their blocks are multiplied twice.

// A unit has a remainder if its squared error is more than this share of the row's. So a row has at most four.
constexpr float kCoarseShare = 0.2f;

// Of one row. Units are staged in the order that they are read: by chunk, tile, unit, and then row.
template <class N, int kUnit>
struct StagedUnit {
  typename N::Element elements[kUnit];
  float scale;    // NaN if any value is not finite.
  float sum;      // Of the values before rounding, for the weights' offset.
  int32_t start;  // A sum that starts here loses what the codes' bias adds to it.

  LS_INLINE void fill(const float* values, float step, int bias) {
    const Floats inverse = splat(1 / step);
    Floats exact{}, rounded{};
    LS_UNROLL
    for (int i = 0; i < kUnit; i += kLanes) {
      const Floats v = load(values + i) * inverse;
      N::round(v, elements + i);
      exact += v, rounded += (v + kRounder) - kRounder;
    }
    // Three sums at once. Lanes 0 and 2 get the rounded ones for the low and the high halves of words.
    Floats sums = (lane_numbers() & 1) != 0 ? exact + swap_lanes<1>(exact) : rounded + swap_lanes<1>(rounded);
    if constexpr (kLanes > 8) sums += swap_lanes<kLanes / 2>(sums);
    if constexpr (kLanes > 4) sums += swap_lanes<4>(sums);
    const Floats total = sums + swap_lanes<2>(sums);
    scale = step + total[0] * 0, sum = step * total[1];
    if constexpr (std::is_same_v<N, SmallInt8> && !std::is_same_v<N, Int8>) {
      const Words halves = Words(sums * float(-bias) + kRounder);
      start = (halves[0] & 0xffff) | halves[2] << 16;
    } else {
      start = Ints(total * float(-bias) + kRounder)[0] - Ints(splat(kRounder))[0];
    }
  }

  void fill_remainder(const float* values, float step, int bias) {
    alignas(kCacheLine) float left[kUnit];
    for (int i = 0; i < kUnit; i += kLanes) {
      const Floats v = load(values + i) * splat(1 / step);
      store(left + i, (v - ((v + kRounder) - kRounder)) * 254.0f);
    }
    fill(left, 1, bias);
    scale = step * (1.0f / 254), sum = 0;
  }
};

// Writes each unit's step, and gives the step above which a unit has a remainder.
template <int kUnit>
float choose_steps(const float* values, int count, float* steps) {
  float squares = 0;
  for (int first = 0; first < count; first += kUnit) {
    Floats largest = splat(kLeast);
    LS_UNROLL
    for (int i = 0; i < kUnit; i += kLanes) largest = max(largest, abs(load(values + first + i)));
    const float step = *steps++ = max_lanes(largest)[0] * (1.0f / 127);
    squares += step * step;
  }
  return std::sqrt(squares * kCoarseShare);
}

// A tile's units for one chunk. Its remainders are laid out alike.
struct StagedTile {
  char *units, *remainders;
  int rows;
};

// Stages some blocks of a tile's row, and gives a bit for each that has a remainder.
template <class N, int kUnit>
uint32_t stage_blocks(const float* values, const float* steps, float coarse, int blocks, int bias, StagedTile tile,
                      int row) {
  auto* unit = reinterpret_cast<StagedUnit<N, kUnit>*>(tile.units) + row;
  auto* remainder = reinterpret_cast<StagedUnit<N, kUnit>*>(tile.remainders) + row;
  uint32_t twice = 0;
  for (int i = 0; i < blocks * kCodeBlock; i += kUnit, unit += tile.rows, remainder += tile.rows, ++steps) {
    unit->fill(values + i, *steps, bias);
    if constexpr (N::kPerWord == 1) continue;  // Floats are not rounded.
    if (*steps > coarse) {
      remainder->fill_remainder(values + i, *steps, bias);
      twice |= 1u << i / kCodeBlock;
    } else {
      // Another row of the tile may have one. This row's totals then get exact zeros, whatever its elements are.
      remainder->scale = remainder->sum = 0;
    }
  }
  return twice;
}
