// How matrices of floats are stored, packed and read back. Those in kCodes have the same panels, with other contents.
//
// A matrix is a sequence of panels. A panel holds two vectors of outputs, for all inputs: 2 * kLanes neighbours, or the
// same kLanes outputs of the gate and of the up half. Its inputs come in groups, of which the last may be short. A
// group is a vector of scales, two bfloat16 in a lane, and then its steps: a word of inputs for each of the outputs.
// Inputs and outputs are padded with zeros.

// Where the weights for `inputs` inputs end, counted from the start of a panel.
template <class N>
constexpr size_t panel_bytes(int inputs) {
  return size_t{kStepBytes} * (round_up(inputs, kPiece) / N::kPerWord) + sizeof(Words) * ceil_div(inputs, N::kGroup);
}

size_t panel_bytes(const Matrix& m) {
  if (m.format == Format::kCodes) return coded_panel_bytes(m.layout);
  return with_numbers(m.format, [&](auto n) { return panel_bytes<decltype(n)>(m.inputs); });
}

int panel_outputs(const Matrix& m) { return m.gated ? kLanes : kPair; }
int panel_count(const Matrix& m) { return ceil_div(m.outputs, panel_outputs(m)); }
char* panel_at(const Matrix& m, int panel) { return m.data + panel * panel_bytes(m); }

// How many inputs the group that begins at `first` has, with its padding.
template <class N>
constexpr int group_inputs(int first, int inputs) {
  return std::min(N::kGroup, round_up(inputs, kPiece) - first);
}

// Where a group keeps what belongs to one of the panel's outputs.
constexpr int scale_offset(int lane) { return lane % kLanes * 4 + lane / kLanes * 2; }
constexpr int word_offset(int lane, int step) { return sizeof(Words) + step * kStepBytes + lane * 4; }

LS_INLINE Floats low_bfloats(Words pairs) { return Floats(pairs << 16); }
LS_INLINE Floats high_bfloats(Words pairs) { return Floats(pairs & 0xffff0000); }

// Flipping a byte's top bit adds 128 to it, or takes it away again.
template <class N>
constexpr uint32_t kOffsetBits = N::kOffset * 0x01010101u;

template <Format kFormat>
LS_INLINE Floats load_source(const void* tensor, size_t at, int count) {
  if constexpr (kFormat == Format::kFloat32) return load_first(static_cast<const float*>(tensor) + at, count);
  const Halves bits = load_first<Halves>(static_cast<const uint16_t*>(tensor) + at, count);
  return kFormat == Format::kFloat16 ? from_halves(bits) : low_bfloats(__builtin_convertvector(bits, Words));
}

template <Format kFormat>
using FormatConstant = std::integral_constant<Format, kFormat>;

// Calls body(format), with a checkpoint's format as a compile-time constant.
template <class Body>
void with_source(Format format, const Body& body) {
  if (format == Format::kFloat32) return body(FormatConstant<Format::kFloat32>{});
  if (format == Format::kFloat16) return body(FormatConstant<Format::kFloat16>{});
  if (format == Format::kBfloat16) return body(FormatConstant<Format::kBfloat16>{});
  throw UnknownFormat{};
}

template <class N, Format kSource>
void pack_group(const void* tensor, size_t at, int left, char* group, int lane) {
  const int count = group_inputs<N>(0, left);
  alignas(kCacheLine) float values[N::kGroup];
  for (int i = 0; i < count; i += kLanes) {
    store(values + i, load_source<kSource>(tensor, at + i, left - i) * (1.0f / N::kMixGain));
  }
  N::mix(values, count);
  const float exact = N::scale(values, count);
  // Rounded up, so that every value stays in range. A NaN must not carry over into its sign.
  const uint32_t scale = exact == exact ? (load<uint32_t>(&exact) + 0xffff) & 0xffff0000 : 0x7fc00000;
  store(group + scale_offset(lane), static_cast<uint16_t>(scale >> 16));

  alignas(kCacheLine) typename N::Element rounded[N::kGroup];
  round_group<N>(values, count, load<float>(&scale), rounded);
  LS_UNROLL
  for (int step = 0; step < count / N::kPerWord; ++step) {
    store(group + word_offset(lane, step), load<uint32_t>(rounded + step * N::kPerWord) ^ kOffsetBits<N>);
  }
}

// The matrix's memory starts as zeros.
template <class N, Format kSource>
void pack_panel(const Source& source, const Matrix& m, int panel) {
  for (int first = 0; first < m.inputs; first += N::kGroup) {
    char* group = panel_at(m, panel) + panel_bytes<N>(first);
    for (int lane = 0; lane < kPair; ++lane) {
      const int output = panel * panel_outputs(m) + lane % panel_outputs(m);
      if (output >= m.outputs) continue;
      const void* tensor = m.gated && lane >= kLanes ? source.up : source.weight;
      pack_group<N, kSource>(tensor, size_t(output) * m.inputs + first, m.inputs - first, group, lane);
    }
  }
}

void pack_floats(Pool& pool, const Source& source, const Matrix& m) {
  with_source(source.format, [&](auto from) {
    auto* pack_one = with_numbers(m.format, [](auto n) { return &pack_panel<decltype(n), decltype(from)::value>; });
    pool.run(panel_count(m), [&](int panel, int) { pack_one(source, m, panel); });
  });
}

template <class N>
void read_row(const Matrix& table, int id, float factor, float* row) {
  const int lane = id % kPair;
  for (int first = 0; first < table.inputs; first += N::kGroup) {
    const char* group = panel_at(table, id / kPair) + panel_bytes<N>(first);
    const int count = group_inputs<N>(first, table.inputs);
    typename N::Element rounded[N::kGroup];
    for (int step = 0; step < count / N::kPerWord; ++step) {
      store(rounded + step * N::kPerWord, load<uint32_t>(group + word_offset(lane, step)) ^ kOffsetBits<N>);
    }
    const uint32_t scale = uint32_t{load<uint16_t>(group + scale_offset(lane))} << 16;
    float values[N::kGroup];
    for (int i = 0; i < count; ++i) values[i] = rounded[i] * (load<float>(&scale) * factor);
    N::mix(values, count);
    std::copy_n(values, std::min(count, table.inputs - first), row + first);
  }
}
