// Packing a matrix in kCodes, and reading its panels. codes.h has their layout. A scattered matrix's order follows
// them.

constexpr int kScales = 0, kOffsets = 2;  // In Layout::parts. Each one's super part comes next.
constexpr int kChunkBlocks = 24;          // Unpacked at a time: they stay in the first-level cache.

size_t order_bytes(const Layout& layout) {
  return layout.scattered ? round_up((layout.width + layout.width / layout.unit) * sizeof(int32_t), kCacheLine) : 0;
}

int32_t* order_of(const Matrix& m) {
  return m.layout.scattered ? reinterpret_cast<int32_t*>(panel_at(m, panel_count(m))) : nullptr;
}

// Calls body(lane, half of the source, output) for each output that a panel has.
template <class Body>
LS_INLINE void for_each_output(const Source& source, const Matrix& m, int panel, const Body& body) {
  for (int lane = 0; lane < kPair; ++lane) {
    const int output = panel * panel_outputs(m) + (m.gated ? lane % kLanes : lane);
    const void* half = m.gated && lane >= kLanes ? source.up : source.weight;
    if (output < m.outputs) body(lane, *static_cast<const Quantized*>(half), output);
  }
}

void pack_part(const Strided& part, Format format, int output, int lane, char* to) {
  const auto copy = [&, part](auto element) {
    const char* from = part.data + output * part.row_stride;
    for (int64_t group = 0; group < part.columns; ++group, from += part.column_stride) {
      store(to + (group * kPair + lane) * sizeof element, load<decltype(element)>(from));
    }
  };
  if (part_bits(format) == 32) return copy(uint32_t{});
  if (part_bits(format) == 16) return copy(uint16_t{});
  if (part_bits(format) == 8) return copy(uint8_t{});
  for (int64_t group = 0; group < part.columns; ++group) {
    const char number = part.data[output * part.row_stride + group * part.column_stride];
    to[group * kLanes + lane % kLanes] |= number << lane / kLanes * 4;
  }
}

// Writes `count` of an output's codes, from place `first` on, as that output's words of some steps.
void gather_codes(const Quantized& source, int output, int first, int count, char* to) {
  const Strided codes = source.codes;
  const char* row = codes.data + output * codes.row_stride;
  if (!source.order && codes.column_stride == 1 && first + count <= codes.columns) {
    LS_UNROLL
    for (int i = 0; i < count / 4; ++i) store(to + i * kStepBytes, load<uint32_t>(row + first + 4 * i));
    return;
  }
  const int32_t* order = source.order;
  for (int i = 0; i < count; ++i) {
    const int input = order ? order[first + i] : first + i;
    if (input < codes.columns) to[i / 4 * kStepBytes + i % 4] = row[input * codes.column_stride];
  }
}

// The matrix's memory starts as zeros. Padding may hold any code: it meets a scale or an activation of zero.
template <class C>
void pack_coded_panel(const Source& source, const Matrix& m, int panel) {
  constexpr int kAtOnce = 256;
  const Layout& layout = m.layout;
  char* data = panel_at(m, panel);
  for (int part = 0; part < 4; ++part) {
    for_each_output(source, m, panel, [&](int lane, const Quantized& half, int output) {
      pack_part(half.parts[part], layout.parts[part].format, output, lane, data + part_offset(layout, part));
    });
  }
  Words words[kAtOnce / 4][2] = {};
  char* block = data + codes_offset(layout);
  for (int first = 0; first < layout.width; first += kAtOnce) {
    const int count = std::min(kAtOnce, layout.width - first);
    for_each_output(source, m, panel, [&](int lane, const Quantized& half, int output) {
      gather_codes(half, output, first, count, reinterpret_cast<char*>(words) + 4 * lane);
    });
    for (int i = 0; i < count; i += kCodeBlock, block += C::kBytes) C::put(words + i / 4, block);
  }
}

void pack_codes(Pool& pool, const Source& source, const Matrix& m) {
  if (source.format != Format::kCodes) throw UnknownFormat{};
  auto* pack_one = with_codes(m.layout, [](auto codes, auto) { return &pack_coded_panel<decltype(codes)>; });
  pool.run(panel_count(m), [&](int panel, int) { pack_one(source, m, panel); });
  if (int32_t* order = order_of(m)) {
    const int count = m.layout.width + m.layout.width / m.layout.unit;
    std::copy_n(static_cast<const Quantized*>(source.weight)->order, count, order);
  }
}

template <Format kFormat>
LS_INLINE Floats load_part(const char* group, int half) {
  if constexpr (part_bits(kFormat) >= 16) return load_source<kFormat>(group, half * kLanes, kLanes);
  if constexpr (kFormat == Format::kFloat8) return Float8::read_256ths(group + half * kLanes) * 256.0f;
  if constexpr (kFormat == Format::kUint4) return to_floats(from_bytes(load<Bytes>(group)) >> half * 4 & 15);
  const Ints numbers = from_bytes(load<Bytes>(group + half * kLanes));
  return to_floats(kFormat == Format::kUint8 ? numbers & 255 : numbers);
}

// Calls body(format), with a part's format as a compile-time constant.
template <Format kFormat = Format::kFloat32, class Body>
LS_INLINE void with_part(Format format, const Body& body) {
  if constexpr (kFormat != Format::kInt16) {
    if (format == kFormat) return body(FormatConstant<kFormat>{});
  }
  if constexpr (kFormat != Format::kUint4) with_part<static_cast<Format>(static_cast<int>(kFormat) + 1)>(format, body);
}

// All parts, multiplied out for one unit of a panel: a weight is (what `get` gives - bias) * scale + offset.
struct Factors {
  Floats scale[2], offset[2];
};

// Some blocks of a panel, ready to be multiplied.
struct Chunk {
  Ints table;
  const char* codes;
  const Factors* factors;
  int blocks;
  bool has_offsets;
};

template <class C>
void unpack_chunk(const Chunk& chunk, char* to) {
  const Ints table = chunk.table;
  for (const char *block = chunk.codes, *end = block + chunk.blocks * C::kBytes; block != end; block += C::kBytes) {
    LS_UNROLL
    for (int step = 0; step < kCodeBlock / C::N::kPerWord; ++step, to += kStepBytes) {
      const Ints a = C::get(block, step, 0, table), b = C::get(block, step, 1, table);
      store(to, a), store(to + sizeof a, b);
    }
  }
}

class PanelReader {
 public:
  explicit PanelReader(const Matrix& m) : layout_(m.layout), codes_(codes_offset(layout_)) {
    with_codes(layout_, [&](auto codes, auto) { bias_ = codes.kBias, gain_ = codes.kGain * layout_.table_scale; });
    uint8_t table[sizeof table_];
    for (size_t i = 0; i < sizeof table; ++i) table[i] = layout_.table[i % 16] + bias_;
    table_ = load<Ints>(table);
    groups_ = layout_.scattered ? order_of(m) + layout_.width : nullptr;
    for (int i = 0; i < 4; ++i) {
      const int units = (layout_.parts[i].count ? layout_.parts[i].group : layout_.width) / layout_.unit;
      places_[i] = {part_offset(layout_, i), UINT32_MAX / units + uint64_t{1}, units};
    }
    // Integer codes are multiplied as if their middle stood for zero.
    shift_ = layout_.levels == Levels::kInteger ? (1 << (layout_.bits - 1)) - layout_.zero : 0;
    has_offsets_ = layout_.parts[kOffsets].count || shift_ != 0;
  }

  int bias() const { return bias_; }
  bool has_offsets() const { return has_offsets_; }

  // How far reading a whole panel advances a stream.
  size_t prefetched_bytes() const {
    return sizeof(Words) * (layout_.width / layout_.unit) * (layout_.parts[kOffsets].count ? 2 : 1);
  }

  // `factors` needs room for the chunk's units.
  Chunk read(const char* panel, int first_block, int blocks, Factors* factors, Stream& shared) const {
    const int per_block = layout_.unit == kCodeBlock ? 1 : 2, first = first_block * per_block;
    const int count = blocks * per_block;
    const Floats shift = splat(shift_);
    Stream ahead = shared;
    for_each_unit(panel, kScales, gain_, first, count, ahead,
                  [=](int unit, int half, Floats v) LS_INLINE_LAMBDA { factors[unit].scale[half] = v; });
    if (layout_.zero_points) {
      for_each_unit(panel, kOffsets, -1, first, count, ahead, [=](int unit, int half, Floats v) LS_INLINE_LAMBDA {
        factors[unit].offset[half] = (shift + v) * factors[unit].scale[half];
      });
    } else if (layout_.parts[kOffsets].count) {
      for_each_unit(panel, kOffsets, -1, first, count, ahead, [=](int unit, int half, Floats v) LS_INLINE_LAMBDA {
        factors[unit].offset[half] = fma(shift, factors[unit].scale[half], v);
      });
    } else if (has_offsets_) {
      for (int i = 0; i < 2 * count; ++i) factors[i / 2].offset[i % 2] = shift * factors[i / 2].scale[i % 2];
    }
    shared = ahead;
    return {table_, panel + codes_ + size_t(first_block) * block_bytes(layout_), factors, blocks, has_offsets_};
  }

 private:
  struct Place {
    size_t offset;        // In a panel.
    uint64_t reciprocal;  // Of `units`, times 2^32.
    int units;            // In a group.

    LS_INLINE size_t group_of(int unit) const { return unit * reciprocal >> 32; }
  };

  // Calls body(unit - first, half, the part times its super part times `gain`). Super parts are float16 or float32.
  template <class Body>
  LS_INLINE void for_each_unit(const char* panel, int part, float gain, int first, int count, Stream& ahead,
                               const Body& body) const {
    const Part super = layout_.parts[part + 1];
    const Place inner = places_[part], outer = places_[part + 1];
    with_part(layout_.parts[part].format, [&](auto format) LS_INLINE_LAMBDA {
      Floats a = splat(gain), b = a;
      const auto read_group = [&](int unit, size_t index) LS_INLINE_LAMBDA {
        const char* group = panel + inner.offset + index * group_bytes(format);
        ahead.advance_one_vector();
        body(unit - first, 0, load_part<format()>(group, 0) * a);
        body(unit - first, 1, load_part<format()>(group, 1) * b);
      };
      const int end = first + count;
      if (const int32_t* groups = groups_) {
        for (int unit = first; unit < end; ++unit) read_group(unit, groups[unit]);
        return;
      }
      for (int unit = first, i = outer.group_of(first); unit < end; ++i) {
        const auto multiply = [&](auto as) LS_INLINE_LAMBDA {
          const char* group = panel + outer.offset + i * group_bytes(as);
          a = load_part<as()>(group, 0) * gain, b = load_part<as()>(group, 1) * gain;
        };
        if (super.count && super.format == Format::kFloat16) multiply(FormatConstant<Format::kFloat16>{});
        if (super.count && super.format == Format::kFloat32) multiply(FormatConstant<Format::kFloat32>{});
        for (const int stop = std::min(end, (i + 1) * outer.units); unit < stop; ++unit) {
          read_group(unit, inner.group_of(unit));
        }
      }
    });
  }

  const Layout& layout_;
  size_t codes_;
  Place places_[4];
  const int32_t* groups_;
  Ints table_;
  int bias_, shift_;
  float gain_;
  bool has_offsets_;
};

template <class C>
void read_coded_row(const Matrix& table, int id, float factor, float* row) {
  using N = typename C::N;
  const PanelReader reader(table);
  const char* panel = panel_at(table, id / kPair);
  const int32_t* order = order_of(table);
  const int lane = id % kPair;
  Stream ahead(panel, nullptr, nullptr, 0);
  for (int first = 0; first < table.layout.width; first += kCodeBlock) {
    Factors factors[2] = {};
    alignas(kCacheLine) char steps[Plain<N>::kBytes];
    unpack_chunk<C>(reader.read(panel, first / kCodeBlock, 1, factors, ahead), steps);
    for (int i = 0; i < kCodeBlock; ++i) {
      const char* word = steps + i / N::kPerWord * kStepBytes + 4 * lane;
      const float level = N::kPerWord == 1 ? load<float>(word) : static_cast<int8_t>(word[i % 4] - C::kBias);
      const Factors& of = factors[i >= table.layout.unit];
      const float scale = of.scale[lane / kLanes][lane % kLanes], offset = of.offset[lane / kLanes][lane % kLanes];
      const int input = order ? order[first + i] : first + i;
      if (input < table.inputs) row[input] = (level * scale + offset) * factor;
    }
  }
}
