// `linear` for a matrix in kCodes.
//
// A unit's products are summed as integers, and the sum is scaled and added to the output's total: a chunk's units in
// order, and then its remainders. A few rows take the codes apart in registers, and more share a chunk that is unpacked
// once. Both multiply the same integers, so a row's bits are the same.

// Multiplies some of a chunk's blocks. It goes on from `totals`, or from zeros if it `begins` them.
template <class C, int kUnit, int kRows>
LS_NOINLINE void multiply_tile(const Chunk& chunk, const char* units, int first, int blocks, bool has_offsets,
                               bool begins, Floats (*totals)[2], Stream& shared) {
  using N = typename C::N;
  constexpr int kSteps = kUnit / N::kPerWord, kUnits = kCodeBlock / kUnit;
  constexpr int kUnrolled = kUnit / 4;  // All steps of integers, since each is taken apart in its own way.
  // Copies can live in registers.
  Stream ahead = shared;
  const Ints table = chunk.table;
  Floats sums[kRows][2];
  LS_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) sums[i / 2][i % 2] = begins ? Floats{} : totals[i / 2][i % 2];
  const Factors* factors = chunk.factors + first * kUnits;
  const auto* x = reinterpret_cast<const StagedUnit<N, kUnit>*>(units) + first * kUnits * kRows;
  for (const char *block = chunk.codes + first * C::kBytes, *end = block + blocks * C::kBytes; block != end;
       block += C::kBytes) {
    ahead.advance();
    LS_UNROLL
    for (int unit = 0; unit < kUnits; ++unit, x += kRows, ++factors) {
      Tile<N, kRows> tile;
      tile.clear();
      if constexpr (N::kPerWord > 1) {
        LS_UNROLL
        for (int r = 0; r < kRows; ++r) tile.sums[r][0] = tile.sums[r][1] = Ints{} + x[r].start;
      }
      for (int done = 0; done < kSteps; done += kUnrolled) {
        LS_UNROLL
        for (int i = 0; i < kUnrolled; ++i) {
          const int step = unit * kSteps + done + i;
          const Ints a = C::get(block, step, 0, table), b = C::get(block, step, 1, table);
          tile.template step<sizeof *x>(x->elements + (done + i) * N::kPerWord, a, b);
        }
      }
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
    }
  }
  LS_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) totals[i / 2][i % 2] = sums[i / 2][i % 2];
  shared = ahead;
}

template <class C, int kUnit, int kMostRows>
void multiply_rows(const Chunk& chunk, const StagedTile& staged, uint32_t twice, bool first, Floats (*totals)[2],
                   Stream& ahead) {
  const auto multiply = with_rows<kMostRows>(staged.rows, [](auto rows) { return &multiply_tile<C, kUnit, rows()>; });
  multiply(chunk, staged.units, 0, chunk.blocks, chunk.has_offsets, first, totals, ahead);
  // `twice` has a bit for each block with a remainder. Each round takes the lowest run of them.
  for (; twice; twice &= twice + (twice & -twice)) {
    const int from = __builtin_ctz(twice);
    multiply(chunk, staged.remainders, from, __builtin_ctz(~(twice >> from)), false, false, totals, ahead);
  }
}

// The functions that a number of rows take for one layout.
struct Routines {
  decltype(&choose_steps<32>) choose;
  decltype(&stage_blocks<Int8, 32>) stage;
  void (*unpack)(const Chunk&, char*);  // Null if the codes are multiplied as they are stored.
  void (*multiply)(const Chunk&, const StagedTile&, uint32_t, bool, Floats (*)[2], Stream&);
  int tile_rows = 0, unit_bytes = 0;

  static Routines of(const Layout& layout, int rows) {
    return with_codes(layout, [=](auto codes, auto unit) { return of<decltype(codes), unit()>(rows); });
  }

  template <class C, int kUnit>
  static Routines of(int rows) {
    using N = typename C::N;
    // Half of the registers hold a unit's sums, and half the totals.
    constexpr int kTileRows = std::min(N::kTileRows, 6);
    // Only AVX-512 has registers and instructions to spare for taking codes apart beside whole tiles.
    constexpr int kFusedRows = N::kPerWord == 1 ? kLanes / 2 : kLanes == 16 ? 48 : kLanes / 4;
    Routines chosen{choose_steps<kUnit>, stage_blocks<N, kUnit>, nullptr, multiply_rows<Plain<N>, kUnit, kTileRows>};
    chosen.tile_rows = kTileRows, chosen.unit_bytes = sizeof(StagedUnit<N, kUnit>);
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
};

class CodedProduct {
  // A band of staged rows stays in the second-level cache while the panels stream past it.
  static constexpr int kBandBytes = 440 << 10, kLeastBandTiles = 8;
  static constexpr int kStreamAhead = 5 << 10;  // As in Product.
  // Up to this many, each thread stages all inputs for itself. That is quicker than fetching them from other cores.
  static constexpr int kFewInputs = 32 << 10;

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
    const int passes = matrix_.layout.precise && matrix_.layout.levels != Levels::kFloat8 ? 2 : 1;
    step_ = (panel_bytes_ - reader_.prefetched_bytes()) / (bands_.size * blocks_ * passes) + 1;
    units_bytes_ = size_t(staged_bytes_) * blocks_ * rows;
    const size_t totals = sizeof(Floats[2]) * bands_.count(0) * routines_.tile_rows;
    pool.reserve_scratch(std::max(sizeof(Scratch) + totals, sizeof(float) * 2 * (matrix_.layout.width + kLanes)));
  }

  void run() const {
    if (rows_ == 0) return;
    // The units, their remainders, and for each tile and chunk the blocks that have a remainder.
    const size_t bytes = 2 * units_bytes_ + sizeof(uint32_t) * tiles_.parts * chunks_.parts;
    // A thread that came late would find its input overwritten by a result in place.
    if (int64_t{rows_} * matrix_.inputs <= kFewInputs && op_.input.data != op_.result.data) return run_apart(bytes);
    char* staged = pool_.shared_scratch(bytes);
    // A tile's rows share cache lines, so one thread stages them all.
    pool_.run(tiles_.parts, [=](int tile, int thread) { stage(staged, tile, thread); });
    pool_.run(bands_.parts * panels_, [=](int task, int thread) { run_task(staged, task, thread); });
  }

 private:
  void run_apart(size_t bytes) const {
    const size_t stride = round_up(bytes, 4096);  // The processor's own prefetching stays within a page.
    char* staged = pool_.shared_scratch(stride * pool_.threads());
    const auto stage_all = [=](int thread) {
      for (int tile = 0; tile < tiles_.parts; ++tile) stage(staged + thread * stride, tile, thread);
    };
    const auto multiply = [=](int task, int thread) { run_task(staged + thread * stride, task, thread); };
    pool_.run(bands_.parts * panels_, stage_all, multiply);
  }

  StagedTile tile_in(char* staged, int chunk, int tile) const {
    staged += (size_t(chunks_.first(chunk)) * rows_ + tiles_.first(tile) * chunks_.count(chunk)) * staged_bytes_;
    return {staged, staged + units_bytes_, tiles_.count(tile)};
  }

  uint32_t& twice_in(char* staged, int chunk, int tile) const {
    return reinterpret_cast<uint32_t*>(staged + 2 * units_bytes_)[tile * chunks_.parts + chunk];
  }

  void stage(char* staged, int tile, int thread) const {
    const int width = matrix_.layout.width, unit = matrix_.layout.unit;
    float *values = reinterpret_cast<float*>(pool_.scratch(thread)), *steps = values + width;
    prefetch(op_.input[tiles_.first(tile)], matrix_.inputs * sizeof(float));
    for (int r = 0; r < tiles_.count(tile); ++r) {
      read_row(tiles_.first(tile) + r, values);
      const float limit = routines_.choose(values, width / unit, steps), coarse = matrix_.layout.precise ? 0 : limit;
      for (int i = 0; i < chunks_.parts; ++i) {
        const int at = chunks_.first(i) * kCodeBlock;
        const Unstaged x{values + at,      steps + at / unit, coarse,
                         chunks_.count(i), reader_.bias(),    reader_.has_offsets()};
        const StagedTile to = tile_in(staged, i, tile);
        if (r == 0) prefetch_to_write(to.units, size_t(staged_bytes_) * x.blocks * to.rows);
        uint32_t& twice = twice_in(staged, i, tile);
        twice = routines_.stage(x, to, r, r == 0 ? 0 : twice);
      }
    }
  }

  // Norms a row, and puts it in the matrix's order. It needs room for two.
  void read_row(int row, float* values) const {
    const int width = matrix_.layout.width;
    if (row + 1 < rows_) prefetch(op_.input[row + 1], matrix_.inputs * sizeof(float));
    const NormedRow x(op_.input[row], matrix_.inputs, op_.norm);
    const int32_t* order = order_of(matrix_);
    if (!order) return x.read(0, width, values);
    x.read(0, matrix_.inputs + 1, values + width);
    for (int i = 0; i < width; ++i) values[i] = values[width + order[i]];
  }

  void run_task(char* staged, int task, int thread) const {
    const int band = task / panels_, panel = task % panels_, output = panel * panel_outputs(matrix_);
    const int first_tile = bands_.first(band), end_tile = bands_.first(band + 1), top = tiles_.first(first_tile);
    const char* weights = matrix_.data + panel * panel_bytes_;
    Scratch& scratch = *reinterpret_cast<Scratch*>(pool_.scratch(thread));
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
        const Expansion gains(op_, first, last ? count : 0, totals, output);
        gains.prefetch_all();
        routines_.multiply(chunk, tile_in(staged, i, tile), twice_in(staged, i, tile), i == 0, totals, ahead);
        gains.add();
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
      const Floats up = sums[i / 2][i % 2] + (matrix_.bias ? load(matrix_.bias + at) : Floats{});
      store(to, activate(op_.activation, load(to), up));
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
  const int blocks_;
  const int staged_bytes_;            // Of a row, for one block.
  const Cut chunks_, tiles_, bands_;  // Of blocks, rows and tiles.
  int panels_, next_panels_ = 0;
  size_t panel_bytes_, next_bytes_ = 0;
  // Prefetching runs ahead of the codes by more than the parts' size, so it reaches the next panel's parts in time.
  size_t lead_, step_;
  size_t units_bytes_;
};
