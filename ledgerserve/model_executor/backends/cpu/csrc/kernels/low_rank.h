// What adapters add to a product: b @ (scale * (a @ x)), in float32. backends/low_rank.py has the layout.
//
// One job before the product shrinks each row to its adapter's rank. The product's own tasks expand that again, while a
// tile's sums are at hand. A row's sums depend only on its inputs and its adapter's rank, and rows without an adapter
// are never touched.

constexpr int kOutputBlock = 16;

template <Format kFormat>
constexpr int kElementBytes = kFormat == Format::kFloat32 ? 4 : 2;

template <Format kFormat>
LS_INLINE Floats load_factor(const char* from) {
  if constexpr (kFormat == Format::kFloat32) return load(from);
  return from_halves(load<Halves>(from));
}

// Calls body(format), with that of a matrix's factors as a compile-time constant.
template <class Body>
LS_INLINE void with_factors(const Matrix& m, const Body& body) {
  if (m.low_ranks->format == Format::kFloat32) return body(FormatConstant<Format::kFloat32>{});
  body(FormatConstant<Format::kFloat16>{});
}

// How many rows from `first` on have its adapter.
LS_INLINE int alike_rows(const int32_t* slots, int first, int end, int most) {
  int count = 1;
  while (count < most && first + count < end && slots[first + count] == slots[first]) ++count;
  return count;
}

// A row of Op::shrunk has room for the highest rank, for each of the matrix's LowRanks.
int64_t shrunk_width(const Matrix& m) { return int64_t{m.low_rank_count} * m.low_ranks->most_rank; }

// Dot products of rows with kRanks rows of a. Meanwhile it fetches as many bytes from `ahead`.
template <Format kFormat, int kRows, int kRanks>
LS_NOINLINE void shrink_tile(const float* x, const char* a, const char* ahead, int width, float scale, Rows to) {
  constexpr int kBytes = kElementBytes<kFormat>, kStep = kRanks * kLanes * kBytes;
  Floats sums[kRows][kRanks] = {};
  for (int i = 0; i < width; i += kLanes, ahead += kStep) {
    prefetch(ahead, kStep);
    LS_UNROLL
    for (int j = 0; j < kRanks; ++j) {
      const Floats factor = load_factor<kFormat>(a + (int64_t{j} * width + i) * kBytes);
      LS_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][j] = fma(factor, load(x + r * width + i), sums[r][j]);
    }
  }
  LS_UNROLL
  for (int i = 0; i < kRows * kRanks; ++i) to[i / kRanks][i % kRanks] = sum_lanes(sums[i / kRanks][i % kRanks])[0] * scale;
}

class Shrinker {
  static constexpr int kTileRows = kRowsInRegisters / 3, kTileRanks = 4;

 public:
  Shrinker(Pool& pool, const Op& op, int rows) : pool_(pool), op_(op), matrix_(op.matrix) {
    const size_t bytes = sizeof(float) * shrunk_width(matrix_) * rows;
    char* scratch = pool.outer_scratch(bytes + sizeof(Span) * rows);
    shrunk_ = {reinterpret_cast<float*>(scratch), shrunk_width(matrix_)};
    tiles_ = reinterpret_cast<Span*>(scratch + bytes);
    for (int first = 0, count; first < rows; first += count) {
      count = alike_rows(op.adapters, first, rows, kTileRows);
      if (op.adapters[first] >= 0) tiles_[tile_count_++] = {first, count};
    }
    pool.reserve_scratch(sizeof(float) * kTileRows * matrix_.low_ranks->width);
  }

  Rows run() const {
    with_factors(matrix_, [this](auto format) {
      pool_.run(tile_count_, [this](int tile, int thread) { run_task<decltype(format)::value>(tile, thread); });
    });
    return shrunk_;
  }

 private:
  const char* a_of(int tile, int part) const {
    const LowRank& own = matrix_.low_ranks[part];
    return own.a + op_.adapters[tiles_[tile].first] * own.a_bytes;
  }

  template <Format kFormat>
  void run_task(int tile, int thread) const {
    const auto [first, count] = tiles_[tile];
    const int slot = op_.adapters[first], width = matrix_.low_ranks->width, parts = matrix_.low_rank_count;
    float* x = reinterpret_cast<float*>(pool_.scratch(thread));
    for (int r = 0; r < count; ++r) NormedRow(op_.input[first + r], matrix_.inputs, op_.norm).read(0, width, x + r * width);
    const auto shrink = with_rows<kTileRows>(count, [](auto rows) { return &shrink_tile<kFormat, rows(), kTileRanks>; });
    for (int part = 0; part < parts; ++part) {
      const LowRank& own = matrix_.low_ranks[part];
      const char* next = part + 1 < parts ? a_of(tile, part + 1) : a_of(std::min(tile + 1, tile_count_ - 1), 0);
      // The last tile may reach past the rank, into what an earlier adapter left. Nothing reads those results.
      for (int j = 0; j < own.ranks[slot]; j += kTileRanks) {
        const int64_t at = int64_t{j} * width * kElementBytes<kFormat>;
        const Rows to{shrunk_[first] + part * own.most_rank + j, shrunk_.stride};
        shrink(x, a_of(tile, part) + at, next + at, width, own.scales[slot], to);
      }
    }
  }

  Pool& pool_;
  const Op& op_;
  const Matrix& matrix_;
  Rows shrunk_;
  Span* tiles_;  // Neighbouring rows with one adapter.
  int tile_count_ = 0;
};

// Adds a vector of outputs, from `output` on, to sums[r][0] for kRows rows with the adapter in `slot`.
template <Format kFormat, int kRows>
LS_INLINE void expand_tile(const LowRank& own, int slot, int output, Rows shrunk, Floats* sums) {
  constexpr int kStep = kOutputBlock * kElementBytes<kFormat>, kBlocksAhead = 4;
  const int rank = own.ranks[slot];
  if (rank == 0) return;
  const char* block = own.b + slot * own.b_bytes + int64_t{output / kOutputBlock} * rank * kStep;
  prefetch(block + kBlocksAhead * rank * kStep, rank * kStep);
  block += output % kOutputBlock * kElementBytes<kFormat>;
  Floats gains[kRows] = {};
  for (int j = 0; j < rank; ++j) {
    const Floats factor = load_factor<kFormat>(block + j * kStep);
    LS_UNROLL
    for (int r = 0; r < kRows; ++r) gains[r] = fma(factor, splat(shrunk[r][j]), gains[r]);
  }
  LS_UNROLL
  for (int r = 0; r < kRows; ++r) sums[2 * r] += gains[r];
}

// The same for any rows. `output` may be negative, or lie within a vector, where a module's outputs begin within one.
template <Format kFormat>
LS_INLINE void expand_rows(const LowRank& own, const int32_t* slots, int rows, int output, Rows shrunk, Floats* sums) {
  const int shift = output & (kLanes - 1), below = output - shift;
  for (int r = 0, count; r < rows; r += count) {
    count = shift ? 1 : alike_rows(slots, r, rows, kRowsInRegisters);
    if (slots[r] < 0) continue;
    const Rows from{shrunk[r], shrunk.stride};
    if (!shift) {
      with_rows<kRowsInRegisters>(count, [&](auto alike) LS_INLINE_LAMBDA {
        expand_tile<kFormat, alike()>(own, slots[r], output, from, sums + 2 * r);
      });
      continue;
    }
    Floats around[2] = {};
    if (below >= 0) expand_tile<kFormat, 1>(own, slots[r], below, from, around);
    if (below + kLanes < own.outputs) expand_tile<kFormat, 1>(own, slots[r], below + kLanes, from, around + 1);
    sums[2 * r] += load(reinterpret_cast<const float*>(around) + shift);
  }
}

// Adds to a tile's sums, for the panel that begins at `output`.
LS_NOINLINE void expand(const Op& op, int first, int count, Floats (*sums)[2], int output) {
  const Matrix& m = op.matrix;
  with_factors(m, [&](auto format) LS_INLINE_LAMBDA {
    for (int half = 0; half < 2; ++half) {
      const int origin = op.first_output + (m.gated ? half * m.outputs : 0);
      const int at = origin + output + (m.gated ? 0 : half * kLanes), end = std::min(at + kLanes, origin + m.outputs);
      for (int part = 0; part < m.low_rank_count; ++part) {
        const LowRank& own = m.low_ranks[part];
        if (own.first >= end || own.first + own.outputs <= at) continue;
        const Rows shrunk{op.shrunk[first] + part * own.most_rank, op.shrunk.stride};
        expand_rows<format()>(own, op.adapters + first, count, at - own.first, shrunk, &sums[0][half]);
      }
    }
  });
}

// Adds to the rows that have been read from a table. A token's column of a takes the place of a shrunk row.
void adapt_embeddings(Pool& pool, const Op& op, const int32_t* ids, int rows) {
  const LowRank& own = *op.matrix.low_ranks;
  const Rows shrunk{reinterpret_cast<float*>(pool.outer_scratch(sizeof(float) * own.most_rank * rows)), own.most_rank};
  with_factors(op.matrix, [&](auto format) {
    for_each_row(pool, rows, [&](int row) {
      constexpr Format kFormat = decltype(format)::value;
      const int slot = op.adapters[row];
      if (slot < 0) return;
      for (int j = 0; j < own.ranks[slot]; ++j) {
        const float factor = load_source<kFormat>(own.a + slot * own.a_bytes, size_t(j) * own.width + ids[row], 1)[0];
        shrunk[row][j] = factor * own.scales[slot] * op.scale;
      }
      for (int output = 0; output < own.outputs; output += kLanes) {
        Floats sum = load(op.result[row] + output);
        expand_tile<kFormat, 1>(own, slot, output, {shrunk[row], 0}, &sum);
        store(op.result[row] + output, sum);
      }
    });
  });
}
