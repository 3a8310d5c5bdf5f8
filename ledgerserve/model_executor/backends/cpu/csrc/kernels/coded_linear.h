// `linear` for a matrix in kCodes.
//
// Activations are rounded to 8 bits with a scale for each unit of 16 or 32. A unit's products are summed as integers,
// and its sum is scaled and added to the output's, unit after unit. A few rows take the codes apart in registers, and
// more share a chunk that is unpacked once. Both multiply the same integers, so a row's bits are the same.

// A unit of one row's inputs. They are staged in the order that they are read: by chunk, tile, unit, and then row.
template <class N, int kUnit>
struct StagedUnit {
  typename N::Element elements[kUnit];
  float scale;    // NaN if any value is not finite.
  float sum;      // Of the values before rounding, for the weights' offset.
  int32_t start;  // A sum that starts here loses what the codes' bias adds to it.

  LS_INLINE void fill(const float* values, int bias) {
    Floats largest = splat(kLeast), exact{}, rounded{};
    LS_UNROLL
    for (int i = 0; i < kUnit; i += kLanes) largest = max(largest, abs(load(values + i)));
    const float step = max_lanes(largest)[0] * (1.0f / 127);
    const Floats inverse = splat(1 / step);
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
};

// Stages `count` values of a row whose tile has `rows`.
template <class N, int kUnit>
void stage_units(const float* values, int count, int bias, char* first, int rows) {
  auto* to = reinterpret_cast<StagedUnit<N, kUnit>*>(first);
  for (int i = 0; i < count; i += kUnit, to += rows) to->fill(values + i, bias);
}

// Goes on from `totals`, or starts from zeros if the chunk is the panel's first.
template <class C, int kUnit, int kRows>
LS_NOINLINE void multiply_tile(const Chunk& chunk, const char* staged, bool first, Floats (*totals)[2], Stream& shared) {
  using N = typename C::N;
  constexpr int kSteps = kUnit / N::kPerWord;
  const auto* x = reinterpret_cast<const StagedUnit<N, kUnit>*>(staged);
  // Copies can live in registers.
  Stream ahead = shared;
  const Ints table = chunk.table;
  const Factors* factors = chunk.factors;
  const bool has_offsets = chunk.has_offsets;
  Floats sums[kRows][2];
  LS_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) sums[i / 2][i % 2] = first ? Floats{} : totals[i / 2][i % 2];
  for (const char *block = chunk.codes, *end = block + chunk.blocks * C::kBytes; block != end; block += C::kBytes) {
    ahead.advance();
    unrolled<kCodeBlock / kUnit>([&](auto unit) LS_INLINE_LAMBDA {
      Tile<N, kRows> tile;
      tile.clear();
      if constexpr (N::kPerWord > 1) {
        LS_UNROLL
        for (int r = 0; r < kRows; ++r) tile.sums[r][0] = tile.sums[r][1] = Ints{} + x[r].start;
      }
      unrolled<kSteps>([&](auto step) LS_INLINE_LAMBDA {
        constexpr int kStep = decltype(unit)::value * kSteps + step();
        tile.template step<sizeof *x>(x->elements + step * N::kPerWord, C::template get<kStep>(block, 0, table),
                                      C::template get<kStep>(block, 1, table));
      });
      LS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        sums[r][0] = fma(tile.total(r, 0) * x[r].scale, factors->scale[0], sums[r][0]);
        sums[r][1] = fma(tile.total(r, 1) * x[r].scale, factors->scale[1], sums[r][1]);
      }
      if (has_offsets) {
        LS_UNROLL
        for (int r = 0; r < kRows; ++r) {
          sums[r][0] = fma(splat(x[r].sum), factors->offset[0], sums[r][0]);
          sums[r][1] = fma(splat(x[r].sum), factors->offset[1], sums[r][1]);
        }
      }
      x += kRows, ++factors;
    });
  }
  LS_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) totals[i / 2][i % 2] = sums[i / 2][i % 2];
  shared = ahead;
}

template <class C, int kUnit, int kMostRows>
void multiply_rows(int rows, const Chunk& chunk, const char* staged, bool first, Floats (*totals)[2], Stream& ahead) {
  with_rows<kMostRows>(rows, [&](auto count) { multiply_tile<C, kUnit, count()>(chunk, staged, first, totals, ahead); });
}

// The functions that a number of rows take for one layout.
struct Routines {
  void (*stage)(const float*, int, int, char*, int);
  void (*unpack)(const Chunk&, char*);  // Null if the codes are multiplied as they are stored.
  void (*multiply)(int, const Chunk&, const char*, bool, Floats (*)[2], Stream&);
  int tile_rows, unit_bytes;

  static Routines of(const Layout& layout, int rows) {
    return with_codes(layout, [=](auto codes, auto unit) { return of<decltype(codes), unit()>(rows); });
  }

  template <class C, int kUnit>
  static Routines of(int rows) {
    using N = typename C::N;
    // Each further row is one more function for each layout, and more time to compile.
    constexpr int kTileRows = std::min(N::kTileRows, 6), kFusedRows = kLanes > 8 ? 6 : 2;
    Routines chosen{stage_units<N, kUnit>, nullptr, multiply_rows<Plain<N>, kUnit, kTileRows>, kTileRows,
                    sizeof(StagedUnit<N, kUnit>)};
    if constexpr (!std::is_same_v<C, Plain<N>>) {
      if (rows <= kFusedRows) {
        chosen.multiply = multiply_rows<C, kUnit, kFusedRows>;
      } else {
        chosen.unpack = unpack_chunk<C>;
      }
    }
    return chosen;
  }
};

class CodedProduct {
  // A block of staged rows stays in the second-level cache while the panels stream past it.
  static constexpr int kBlockBytes = 440 << 10;
  static constexpr int kStreamAhead = 6 << 10;

  // Each thread's own.
  struct Scratch {
    Factors factors[2 * kChunkBlocks];
    char unpacked[kChunkBlocks * Plain<Float32>::kBytes];
  };

 public:
  // With `multiplies`, the product is the up half of a gated matrix, and the result holds the gate half's.
  CodedProduct(Pool& pool, const Op& op, int rows, const Matrix* next, bool multiplies = false)
      : pool_(pool), op_(op), matrix_(op.matrix), next_(next), reader_(matrix_), rows_(rows), multiplies_(multiplies) {
    routines_ = Routines::of(matrix_.layout, rows);
    code_blocks_ = matrix_.layout.width / kCodeBlock;
    chunk_blocks_ = ceil_div(code_blocks_, ceil_div(code_blocks_, kChunkBlocks));
    staged_bytes_ = routines_.unit_bytes * (kCodeBlock / matrix_.layout.unit);
    panels_ = panel_count(matrix_), panel_bytes_ = panel_bytes(matrix_);
    next_bytes_ = next ? panel_bytes(*next) : 0;
    tiles_ = ceil_div(rows, routines_.tile_rows);
    const int block_tiles = std::max(8, kBlockBytes / (routines_.tile_rows * code_blocks_ * staged_bytes_));
    blocks_ = ceil_div(tiles_, block_tiles);
    staged_ = pool.shared_scratch(size_t(staged_bytes_) * code_blocks_ * rows);
    const size_t totals = sizeof(Floats[2]) * std::min(rows, block_tiles * routines_.tile_rows);
    pool.reserve_scratch(std::max(sizeof(Scratch) + totals, sizeof(float) * (2 * matrix_.layout.width + kLanes)));
  }

  void run() const {
    pool_.run(rows_, [this](int row, int thread) { stage(row, reinterpret_cast<float*>(pool_.scratch(thread))); });
    pool_.run(blocks_ * panels_, [this](int task, int thread) { run_task(task, thread); });
  }

 private:
  int first_row(int tile) const { return cut(rows_, tiles_, tile); }

  // For the chunk that has `blocks` from `first_block` on, and the tile that begins at `row`.
  char* staged(int first_block, int blocks, int row) const {
    return staged_ + (size_t(first_block) * rows_ + size_t(row) * blocks) * staged_bytes_;
  }

  void stage(int row, float* values) const {
    const int width = matrix_.layout.width;
    if (row + 1 < rows_) prefetch(op_.input[row + 1], matrix_.inputs * sizeof(float));
    const NormedRow x(op_.input[row], matrix_.inputs, op_.norm);
    if (const int32_t* order = order_of(matrix_)) {
      x.read(0, matrix_.inputs + 1, values + width);
      for (int i = 0; i < width; ++i) values[i] = values[width + order[i]];
    } else {
      x.read(0, width, values);
    }
    const int tile = ceil_div((row + 1) * tiles_, rows_) - 1, first = first_row(tile), end = first_row(tile + 1);
    for (int block = 0; block < code_blocks_; block += chunk_blocks_) {
      const int blocks = std::min(chunk_blocks_, code_blocks_ - block);
      char* to = staged(block, blocks, first) + (row - first) * routines_.unit_bytes;
      routines_.stage(values + block * kCodeBlock, blocks * kCodeBlock, reader_.bias(), to, end - first);
    }
  }

  void run_task(int task, int thread) const {
    const int row_block = task / panels_, panel = task % panels_, output = panel * panel_outputs(matrix_);
    const int first_tile = cut(tiles_, blocks_, row_block), end_tile = cut(tiles_, blocks_, row_block + 1);
    const int top = first_row(first_tile);
    Scratch& scratch = *reinterpret_cast<Scratch*>(pool_.scratch(thread));
    auto* totals = reinterpret_cast<Floats(*)[2]>(&scratch + 1);
    // Other threads staged some of the rows, and the first panel would wait for them one by one.
    if (tiles_ <= 3 && task == pool_.share(panels_, thread)) prefetch(staged_, staged_bytes_ * code_blocks_ * rows_);
    Stream ahead = stream(task, thread, end_tile - first_tile);
    for (int block = 0; block < code_blocks_; block += chunk_blocks_) {
      const int blocks = std::min(chunk_blocks_, code_blocks_ - block);
      const bool last = block + blocks == code_blocks_;
      Chunk chunk = reader_.read(matrix_.data + panel * panel_bytes_, block, blocks, scratch.factors);
      if (routines_.unpack) routines_.unpack(chunk, scratch.unpacked), chunk.codes = scratch.unpacked;
      for (int tile = first_tile, first = top, end; tile < end_tile; ++tile, first = end) {
        end = first_row(tile + 1);
        for (int r = first; last && r < end; ++r) {
          prefetch_to_write(op_.result[r] + output, panel_outputs(matrix_) * sizeof(float));
        }
        routines_.multiply(end - first, chunk, staged(block, blocks, first), block == 0, totals + first - top, ahead);
        if (last) write(first, end - first, totals + first - top, output);
      }
    }
  }

  // Runs ahead of the codes by the size of the parts, so it reaches the next panel's in time. At the end of this
  // thread's share, it turns to its share of the next matrix.
  Stream stream(int task, int thread, int tiles) const {
    const int panel = task % panels_, left = pool_.share(blocks_ * panels_, thread + 1) - task;
    const bool ends = next_ && left > 0 && panel + left <= panels_;
    const char* end = matrix_.data + (ends ? panel + left : panels_) * panel_bytes_;
    const char* then = ends ? next_->data + pool_.share(panel_count(*next_), thread) * next_bytes_ : matrix_.data;
    const size_t ahead = tiles > 1 ? chunk_blocks_ * block_bytes(matrix_.layout) + kStreamAhead / 2 : kStreamAhead;
    const char* from = matrix_.data + panel * panel_bytes_ + codes_offset(matrix_.layout) + ahead;
    return {from, end, then, panel_bytes_, tiles * code_blocks_};
  }

  void write(int first, int count, const Floats (*sums)[2], int output) const {
    if (!multiplies_) return finish(op_, first, count, sums, output, false);
    for (int i = 0; i < 2 * count; ++i) {
      const int at = output + i % 2 * kLanes;
      float* to = op_.result[first + i / 2] + at;
      store(to, silu(load(to)) * (sums[i / 2][i % 2] + (matrix_.bias ? load(matrix_.bias + at) : Floats{})));
    }
  }

  Pool& pool_;
  const Op& op_;
  const Matrix& matrix_;
  const Matrix* next_;
  const PanelReader reader_;
  int rows_;
  bool multiplies_;
  Routines routines_;
  size_t panel_bytes_, next_bytes_;
  int code_blocks_, chunk_blocks_, panels_, tiles_, blocks_;
  int staged_bytes_;  // Of a row, for a block of codes.
  char* staged_;
};
