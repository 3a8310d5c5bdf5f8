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

  LS_INLINE void choose_scale(const float* values) {
    Floats largest = splat(kLeast);
    LS_UNROLL
    for (int i = 0; i < kUnit; i += kLanes) largest = max(largest, abs(load(values + i)));
    scale = max_lanes(largest)[0] * (1.0f / 127);
  }

  LS_INLINE void fill(const float* values, int bias) {
    const float step = scale;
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
};

// Stages `count` values of a row whose tile has `rows`.
template <class N, int kUnit>
void stage_units(const float* values, int count, int bias, char* first, int rows) {
  auto* to = reinterpret_cast<StagedUnit<N, kUnit>*>(first);
  // In one loop, a unit would be too long a chain for the processor to overlap with the next.
  for (int i = 0; i < count / kUnit; ++i) to[i * rows].choose_scale(values + i * kUnit);
  for (int i = 0; i < count / kUnit; ++i) to[i * rows].fill(values + i * kUnit, bias);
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
    // Half of the registers hold a unit's sums, and half the totals.
    constexpr int kTileRows = std::min(N::kTileRows, 6);
    // Only AVX-512 has registers and instructions to spare for taking integers apart beside whole tiles.
    constexpr int kFusedRows = kLanes > 8 && N::kPerWord > 1 ? 48 : kLanes > 4 ? 2 : 1;
    Routines chosen{stage_units<N, kUnit>, nullptr, multiply_rows<Plain<N>, kUnit, kTileRows>, kTileRows,
                    sizeof(StagedUnit<N, kUnit>)};
    if constexpr (!std::is_same_v<C, Plain<N>>) {
      if (rows <= kFusedRows) {
        chosen.multiply = multiply_rows<C, kUnit, std::min(kFusedRows, kTileRows)>;
      } else {
        chosen.unpack = unpack_chunk<C>;
      }
    }
    return chosen;
  }
};

// A count in parts of nearly equal size, whose ends are found without dividing.
struct Cut {
  int parts, size, larger;  // The first `larger` parts have one more.

  Cut(int total, int most) : parts(std::max(1, ceil_div(total, most))), size(total / parts), larger(total % parts) {}

  int first(int part) const { return part * size + std::min(part, larger); }
  int count(int part) const { return size + (part < larger); }
  int part_of(int index) const { return std::max(index / (size + 1), (index - larger) / size); }
};

class CodedProduct {
  // A band of staged rows stays in the second-level cache while the panels stream past it.
  static constexpr int kBandBytes = 440 << 10, kLeastBandTiles = 8;
  static constexpr int kStreamAhead = 5 << 10;  // As in Product.

  // Each thread's own. The totals of a band's rows follow it.
  struct Scratch {
    Factors factors[2 * kChunkBlocks];
    char unpacked[kChunkBlocks * Plain<Float32>::kBytes];
  };

 public:
  // With `multiplies`, the product is the up half of a gated matrix, and the result holds the gate half's.
  CodedProduct(Pool& pool, const Op& op, int rows, const Matrix* next, bool multiplies = false)
      : pool_(pool),
        op_(op),
        matrix_(op.matrix),
        next_(next),
        reader_(matrix_),
        routines_(Routines::of(matrix_.layout, rows)),
        rows_(rows),
        multiplies_(multiplies),
        blocks_(matrix_.layout.width / kCodeBlock),
        staged_bytes_(routines_.unit_bytes * (kCodeBlock / matrix_.layout.unit)),
        chunks_(blocks_, kChunkBlocks),
        tiles_(rows, routines_.tile_rows),
        bands_(tiles_.parts, std::max(kLeastBandTiles, kBandBytes / (routines_.tile_rows * blocks_ * staged_bytes_))) {
    panels_ = panel_count(matrix_), panel_bytes_ = panel_bytes(matrix_);
    if (next) next_panels_ = panel_count(*next), next_bytes_ = panel_bytes(*next);
    lead_ = codes_offset(matrix_.layout) + kStreamAhead;
    if (tiles_.parts > 1) lead_ += chunks_.size * block_bytes(matrix_.layout) - kStreamAhead / 2;
    step_ = (panel_bytes_ - reader_.prefetched_bytes()) / (bands_.size * blocks_) + 1;
    staged_ = pool.shared_scratch(size_t(staged_bytes_) * blocks_ * rows);
    const size_t totals = sizeof(Floats[2]) * bands_.count(0) * routines_.tile_rows;
    pool.reserve_scratch(std::max(sizeof(Scratch) + totals, sizeof(float) * (2 * matrix_.layout.width + kLanes)));
  }

  void run() const {
    if (rows_ == 0) return;
    pool_.run(rows_, [this](int row, int thread) { stage(row, reinterpret_cast<float*>(pool_.scratch(thread))); });
    pool_.run(bands_.parts * panels_, [this](int task, int thread) { run_task(task, thread); });
  }

 private:
  char* staged(int chunk, int tile) const {
    return staged_ + (size_t(chunks_.first(chunk)) * rows_ + tiles_.first(tile) * chunks_.count(chunk)) * staged_bytes_;
  }

  void stage(int row, float* values) const {
    const int width = matrix_.layout.width, tile = tiles_.part_of(row);
    if (row + 1 < rows_) prefetch(op_.input[row + 1], matrix_.inputs * sizeof(float));
    const NormedRow x(op_.input[row], matrix_.inputs, op_.norm);
    if (const int32_t* order = order_of(matrix_)) {
      x.read(0, matrix_.inputs + 1, values + width);
      for (int i = 0; i < width; ++i) values[i] = values[width + order[i]];
    } else {
      x.read(0, width, values);
    }
    for (int chunk = 0; chunk < chunks_.parts; ++chunk) {
      routines_.stage(values + chunks_.first(chunk) * kCodeBlock, chunks_.count(chunk) * kCodeBlock, reader_.bias(),
                      staged(chunk, tile) + (row - tiles_.first(tile)) * routines_.unit_bytes, tiles_.count(tile));
    }
  }

  void run_task(int task, int thread) const {
    const int band = task / panels_, panel = task % panels_, output = panel * panel_outputs(matrix_);
    const int first_tile = bands_.first(band), end_tile = bands_.first(band + 1), top = tiles_.first(first_tile);
    const char* weights = matrix_.data + panel * panel_bytes_;
    Scratch& scratch = *reinterpret_cast<Scratch*>(pool_.scratch(thread));
    // Other threads staged some of the rows, and the first panel would wait for them one by one.
    if (tiles_.parts <= 3 && task == pool_.share(panels_, thread)) prefetch(staged_, staged_bytes_ * blocks_ * rows_);
    Stream ahead = stream(task, panel, thread);
    for (int i = 0; i < chunks_.parts; ++i) {
      const bool last = i + 1 == chunks_.parts;
      Chunk chunk = reader_.read(weights, chunks_.first(i), chunks_.count(i), scratch.factors, ahead);
      if (routines_.unpack) routines_.unpack(chunk, scratch.unpacked), chunk.codes = scratch.unpacked;
      for (int tile = first_tile; tile < end_tile; ++tile) {
        const int first = tiles_.first(tile), count = tiles_.count(tile);
        auto* totals = reinterpret_cast<Floats(*)[2]>(&scratch + 1) + (first - top);
        for (int r = first; last && r < first + count; ++r) {
          prefetch_to_write(op_.result[r] + output, panel_outputs(matrix_) * sizeof(float));
        }
        routines_.multiply(count, chunk, staged(i, tile), i == 0, totals, ahead);
        if (last) write(first, count, totals, output);
      }
    }
  }

  // At the end of this thread's share, it turns to its share of the next matrix.
  Stream stream(int task, int panel, int thread) const {
    const int left = pool_.share(bands_.parts * panels_, thread + 1) - task;
    const bool ends = next_ && left > 0 && panel + left <= panels_;
    const char* end = matrix_.data + (ends ? panel + left : panels_) * panel_bytes_;
    const char* then = ends ? next_->data + pool_.share(next_panels_, thread) * next_bytes_ : matrix_.data;
    return {matrix_.data + panel * panel_bytes_ + lead_, end, then, step_};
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
  const Routines routines_;
  const int rows_;
  const bool multiplies_;
  const int blocks_, staged_bytes_;  // The second is what a row stages for each of the first.
  const Cut chunks_, tiles_, bands_;  // Of blocks, rows and tiles.
  int panels_, next_panels_ = 0;
  size_t panel_bytes_, next_bytes_ = 0;
  // Prefetching runs ahead of the codes by more than the parts' size, so it reaches the next panel's parts in time.
  size_t lead_, step_;
  char* staged_;
};
