// What adapters add to a product: b @ (scale * (a @ x)). backends/low_rank.py has the layout.
//
// One job before the product shrinks each row to its adapter's rank. The product's own tasks expand that again, while a
// tile's sums are at hand. A row's sums depend only on its inputs and its adapter's rank, and rows without an adapter
// are never touched.

constexpr int kOutputBlock = 16;

// Calls body(N{}) for the kind of number that a matrix's adapters are stored in.
template <class Body>
LS_INLINE auto with_factors(const Matrix& m, const Body& body) {
  return m.low_ranks->format == Format::kInt16 ? body(Int16{}) : body(Float32{});
}

// How many rows from `first` on have its adapter.
LS_INLINE int alike_rows(const int32_t* slots, int first, int end, int most) {
  int count = 1;
  while (count < most && first + count < end && slots[first + count] == slots[first]) ++count;
  return count;
}

// A row of Op::shrunk has so many floats for each of the matrix's LowRanks: a scale, and then the rounded values.
int shrunk_floats(const Matrix& m) { return 1 + m.low_ranks->most_rank; }

Rows shrunk_rows(Pool& pool, const Matrix& m, int rows, size_t more_bytes = 0) {
  const int64_t stride = round_up(shrunk_floats(m) * m.low_rank_count, kCacheLine / sizeof(float));
  return {reinterpret_cast<float*>(pool.outer_scratch(sizeof(float) * stride * rows + more_bytes)), stride};
}

// `values` has room for whole vectors.
template <class N>
void round_shrunk(float* values, int rank, float factor, float* to) {
  std::fill(values + rank, values + round_up(rank, kLanes), 0.0f);
  const float scale = N::scale(values, rank);
  to[0] = scale * factor;
  round_group<N>(values, rank, scale, reinterpret_cast<typename N::Element*>(to + 1));
}

template <class N>
class Shrinker {
  using Element = typename N::Element;
  static constexpr int kTileRows = kRowsInRegisters / 3, kTileRanks = 4, kStep = kLanes * N::kPerWord;

 public:
  Shrinker(Pool& pool, const Op& op, int rows)
      : pool_(pool),
        op_(op),
        matrix_(op.matrix),
        width_(matrix_.low_ranks->width),
        most_(matrix_.low_ranks->most_rank) {
    shrunk_ = shrunk_rows(pool, matrix_, rows, sizeof(Span) * rows);
    tiles_ = reinterpret_cast<Span*>(shrunk_[rows]);
    for (int first = 0, count; first < rows; first += count) {
      count = alike_rows(op.adapters, first, rows, kTileRows);
      if (op.adapters[first] >= 0) tiles_[tile_count_++] = {first, count};
    }
    pool.reserve_scratch(sizeof(float) * kTileRows * (width_ + most_ + ceil_div(width_, N::kGroup)));
  }

  Rows run() const {
    pool_.run(tile_count_, [this](int tile, int thread) { run_task(tile, thread); });
    return shrunk_;
  }

 private:
  const Element* a_of(int tile, int part) const {
    const LowRank& own = matrix_.low_ranks[part];
    return reinterpret_cast<const Element*>(own.a + op_.adapters[tiles_[tile].first] * own.slot_bytes);
  }

  void run_task(int tile, int thread) const {
    const auto [first, count] = tiles_[tile];
    const int slot = op_.adapters[first], parts = matrix_.low_rank_count, later = std::min(tile + 1, tile_count_ - 1);
    float *scratch = reinterpret_cast<float*>(pool_.scratch(thread)), *sums = scratch + kTileRows * width_;
    float* scales = sums + kTileRows * most_;
    Element* x = reinterpret_cast<Element*>(scratch);
    for (int r = 0; r < count; ++r) {
      prefetch(op_.input[r + 1 < count ? first + r + 1 : tiles_[later].first], matrix_.inputs * sizeof(float));
      stage(first + r, x + r * width_, scales + r);
    }
    for (int part = 0; part < parts; ++part) {
      const LowRank& own = matrix_.low_ranks[part];
      const Element *a = a_of(tile, part), *next = part + 1 < parts ? a_of(tile, part + 1) : a_of(later, 0);
      const int rank = own.ranks[slot];
      // The last tile may reach past the rank, into what an earlier adapter left. Those sums are dropped.
      for (int j = 0; j < rank; j += kTileRanks) {
        const int64_t at = int64_t{j} * width_;
        with_rows<kTileRows>(count, [&](auto rows) { multiply<rows()>(x, scales, a + at, next + at, sums + j); });
      }
      for (int r = 0; rank && r < count; ++r) {
        round_shrunk<N>(sums + r * most_, rank, own.scales[slot], shrunk_[first + r] + part * shrunk_floats(matrix_));
      }
    }
  }

  void stage(int row, Element* to, float* scale) const {
    const NormedRow x(op_.input[row], matrix_.inputs, op_.norm);
    for (int first = 0; first < width_; first += N::kGroup, scale += kTileRows) {
      const int count = std::min(N::kGroup, width_ - first);
      alignas(kCacheLine) float values[N::kGroup];
      x.read(first, count, values);
      *scale = N::scale(values, count);
      round_group<N>(values, count, *scale, to + first);
    }
  }

  // Dot products of rows with kTileRanks rows of a. Meanwhile it fetches as much from `ahead`.
  template <int kRows>
  LS_NOINLINE void multiply(const Element* x, const float* scales, const Element* a, const Element* ahead,
                            float* to) const {
    const int64_t width = width_;
    Floats totals[kRows][kTileRanks] = {};
    for (int64_t i = 0; i < width; scales += kTileRows) {
      typename N::Sum sums[kRows][kTileRanks] = {};
      for (const int64_t end = std::min(i + N::kGroup, width); i < end; i += kStep) {
        prefetch(ahead + kTileRanks * i, kTileRanks * sizeof(Ints));
        LS_UNROLL
        for (int j = 0; j < kTileRanks; ++j) {
          const Ints factors = load<Ints>(a + j * width + i);
          LS_UNROLL
          for (int r = 0; r < kRows; ++r) sums[r][j] = N::add(sums[r][j], factors, load<Ints>(x + r * width + i));
        }
      }
      LS_UNROLL
      for (int k = 0; k < kRows * kTileRanks; ++k) {
        const int r = k / kTileRanks, j = k % kTileRanks;
        totals[r][j] = fma(N::total(sums[r][j]), splat(scales[r]), totals[r][j]);
      }
    }
    LS_UNROLL
    for (int k = 0; k < kRows * kTileRanks; ++k) {
      to[k / kTileRanks * most_ + k % kTileRanks] = sum_lanes(totals[k / kTileRanks][k % kTileRanks])[0];
    }
  }

  Pool& pool_;
  const Op& op_;
  const Matrix& matrix_;
  const int width_, most_;
  Rows shrunk_;
  Span* tiles_;  // Neighbouring rows with one adapter.
  int tile_count_ = 0;
};

// What one vector of a module's outputs gains, in neighbouring rows with one adapter.
struct Gain {
  static constexpr int kStepBytes = 4 * kOutputBlock;  // A word of ranks for each output.

  const char* b;
  const float* shrunk;
  Floats* sums;  // Those of a row are two vectors on from the row before.
  int16_t steps, rows;
  int32_t shift;  // How many outputs the sums begin after the vector. It is 0 unless the module begins within one.

  // The vector begins at `output`.
  static LS_INLINE Gain of(const LowRank& own, int slot, unsigned output, const float* shrunk, Floats* sums) {
    const int16_t rank = own.ranks[slot], steps = own.format == Format::kInt16 ? (rank + 1) / 2 : rank;
    const size_t at = size_t{output / kOutputBlock} * steps * kStepBytes + output % kOutputBlock * 4;
    return {own.b + slot * own.slot_bytes + at, shrunk, sums, steps, 1, 0};
  }

  template <class N, int kRows>
  LS_INLINE void add(int64_t stride) const {
    typename N::Sum gains[kRows] = {};
    for (int step = 0; step < steps; ++step) {
      const Ints factors = load<Ints>(b + step * kStepBytes);
      LS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        gains[r] = N::add(gains[r], factors, Ints{} + load<int32_t>(shrunk + r * stride + 1 + step));
      }
    }
    LS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Floats gain = N::total(gains[r]) * shrunk[r * stride];
      if (kRows == 1 && shift) {
        const Floats among_zeros[] = {Floats{}, gain, Floats{}};
        gain = load(reinterpret_cast<const float*>(among_zeros + 1) + shift);
      }
      sums[2 * r] += gain;
    }
  }
};

// All that a tile's sums gain, for one panel. It is listed before the tile is multiplied, to be fetched meanwhile.
class Expansion {
 public:
  LS_INLINE Expansion(const Op& op, int first, int count, Floats (*sums)[2], int output) : op_(op) {
    if (op.adapters && count) list(first, count, sums, output);
  }

  const Gain* begin() const { return gains_; }
  const Gain* end() const { return end_; }

  LS_INLINE void prefetch_all() const {
    for (const Gain& gain : *this) prefetch(gain.b, gain.steps * Gain::kStepBytes);
  }

  LS_INLINE void add() const {
    if (end_ != gains_) with_factors(op_.matrix, [this](auto n) { add_in<decltype(n)>(); });
  }

 private:
  LS_NOINLINE void list(int first, int count, Floats (*sums)[2], int output) {
    const Matrix& m = op_.matrix;
    const int32_t* slots = op_.adapters + first;
    Gain* to = gains_;
    for (int half = 0; half < 2; ++half) {
      const int origin = op_.first_output + (m.gated ? half * m.outputs : 0);
      const int at = origin + output + (m.gated ? 0 : half * kLanes), end = std::min(at + kLanes, origin + m.outputs);
      for (int part = 0; part < m.low_rank_count; ++part) {
        const LowRank own = m.low_ranks[part];  // A copy can live in registers.
        const Rows shrunk{op_.shrunk[first] + part * shrunk_floats(m), op_.shrunk.stride};
        const int from = std::max(at - own.first, 0), until = std::min(end - own.first, own.outputs);
        for (int vector = from - from % kLanes; from < until && vector < until; vector += kLanes) {
          const int shift = at - own.first - vector;
          for (int r = 0, rows; r < count; r += rows) {
            rows = shift ? 1 : alike_rows(slots, r, count, count);
            if (slots[r] < 0 || !own.ranks[slots[r]]) continue;
            *to = Gain::of(own, slots[r], vector, shrunk[r], &sums[r][half]);
            to->rows = rows, to->shift = shift, ++to;
          }
        }
      }
    }
    end_ = to;
  }

  template <class N>
  LS_NOINLINE void add_in() const {
    const int64_t stride = op_.shrunk.stride;
    for (const Gain& gain : *this) {
      if (gain.rows == 1) {
        gain.add<N, 1>(stride);
      } else {
        with_rows<kRowsInRegisters>(gain.rows, [&](auto rows) LS_INLINE_LAMBDA { gain.add<N, rows()>(stride); });
      }
    }
  }

  const Op& op_;
  Gain* end_ = gains_;
  Gain gains_[kRowsInRegisters * 2 * kMostLowRanks * 2];  // Each of a row's two vectors may meet two of each module.
};

// Fetches an Expansion's factors, a little in each round of a loop.
class GainPrefetcher {
 public:
  explicit GainPrefetcher(const Expansion& all) : at_(all.begin()), end_(all.end()) {}

  LS_INLINE void advance() {
    if (at_ == end_) return;
    prefetch(at_->b + step_ * Gain::kStepBytes, 2 * Gain::kStepBytes);
    if ((step_ += 2) >= at_->steps) ++at_, step_ = 0;
  }

 private:
  const Gain *at_, *end_;
  int step_ = 0;
};

// Adds to the rows that have been read from a table. A token's column of a takes the place of a shrunk row.
template <class N>
void adapt_embeddings(Pool& pool, const Op& op, const int32_t* ids, int rows) {
  const LowRank& own = *op.matrix.low_ranks;
  const Rows shrunk = shrunk_rows(pool, op.matrix, 2 * rows);
  for_each_row(pool, rows, [&](int row) {
    const int slot = op.adapters[row];
    if (slot < 0 || !own.ranks[slot]) return;
    const auto* a = reinterpret_cast<const typename N::Element*>(own.a + slot * own.slot_bytes) + ids[row];
    float* column = shrunk[rows + row];
    for (int j = 0; j < own.ranks[slot]; ++j) column[j] = a[int64_t{j} * own.width];
    round_shrunk<N>(column, own.ranks[slot], own.scales[slot] * op.scale, shrunk[row]);
    for (int output = 0; output < own.outputs; output += kLanes) {
      Floats sum = load(op.result[row] + output);
      Gain::of(own, slot, output, shrunk[row], &sum).template add<N, 1>(0);
      store(op.result[row] + output, sum);
    }
  });
}
