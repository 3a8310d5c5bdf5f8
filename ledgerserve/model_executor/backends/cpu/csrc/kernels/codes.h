// The layouts of a quantized matrix's codes.
//
// A panel in kCodes holds its parts, one after the other, and then its codes in blocks of 32 inputs. A group of a part
// has a number for each of the panel's outputs. Each layout of a block has:
//   N                           the kind of number that it is multiplied in
//   kBytes
//   kBias                       what `get` adds to each level
//   kGain                       what levels are, as a multiple of what `get` gives without that
//   put(words, block)           from eight steps of one byte for each code
//   get(block, step, half, table)   one of the two vectors of a step, ready for N::add

constexpr int kCodeBlock = 32;
constexpr uint32_t kEachByte = 0x01010101;

// For levels so small that half of a unit's products fit 16 bits. Sums may wrap on the way.
#if defined(LS_SHORT_SUMS)
struct SmallInt8 : Int8 {
  static constexpr int kTileRows = kRowsInRegisters;

  static LS_INLINE Sum add(Sum sum, Ints weights, Ints x) { return short_dot4(sum, weights, x); }
  static LS_INLINE Floats total(Sum sum) { return to_floats(fold_shorts(sum)); }
};
#else
using SmallInt8 = Int8;
#endif

// Steps as they are multiplied. This holds codes of 8 bits, and any others once they are unpacked.
template <class Numbers>
struct Plain {
  using N = Numbers;
  static constexpr int kBytes = kCodeBlock / N::kPerWord * kStepBytes, kBias = kInt8Offset, kGain = 1;

  static LS_INLINE void put(const Words (*words)[2], char* block) {
    for (int i = 0; i < 16; ++i) store(block + i * sizeof(Words), words[i / 2][i % 2] ^ (128 - kBias) * kEachByte);
  }

  static LS_INLINE Ints get(const char* block, int step, int half, Ints) {
    return load<Ints>(block + step * kStepBytes + half * sizeof(Words));
  }
};

// Some bits of a step's codes: word >> shift & mask, for one of the words that an output has in a block.
struct BitField {
  int word, shift;
  uint32_t mask;
};

// Field `index` of the three that a step has at most. The first `bits` steps are the low bits of their own words'
// bytes, and cost one instruction. The other steps are cut from the high bits, taken word after word.
constexpr BitField bit_field(int bits, int step, int index) {
  if (step < bits) return {step, 0, index ? 0 : ((1u << bits) - 1) * kEachByte};
  const int high = 8 - bits, first = (step - bits) * bits, word = first / high + index;
  const int from = std::max(word * high - first, 0), to = std::min((word + 1) * high - first, bits);
  if (from >= to) return {};
  return {word, bits + first - word * high, ((1u << to) - (1u << from)) * kEachByte};
}

template <int kBits>
struct Integers {
  using N = SmallInt8;
  static constexpr int kBytes = kBits * kStepBytes, kBias = 1 << (kBits - 1), kGain = 1;
  static constexpr auto kFields = [] {
    std::array<BitField, 8 * 3> fields{};
    for (int i = 0; i < 8 * 3; ++i) fields[i] = bit_field(kBits, i / 3, i % 3);
    return fields;
  }();

  static LS_INLINE void put(const Words (*words)[2], char* block) {
    for (int half = 0; half < 2; ++half, block += sizeof(Words)) {
      Words packed[kBits] = {};
      LS_UNROLL
      for (int step = 0; step < 8; ++step) {
        LS_UNROLL
        for (int i = 0; i < 3; ++i) {
          const BitField field = kFields[3 * step + i];
          packed[field.word] |= (words[step][half] & field.mask) << field.shift;
        }
      }
      for (int i = 0; i < kBits; ++i) store(block + i * kStepBytes, packed[i]);
    }
  }

  static LS_INLINE Ints get(const char* block, int step, int half, Ints) {
    Words codes{};
    LS_UNROLL
    for (int i = 0; i < 3; ++i) {
      const BitField field = kFields[3 * step + i];
      codes |= load<Words>(block + field.word * kStepBytes + half * sizeof(Words)) >> field.shift & field.mask;
    }
    return Ints(codes);
  }
};

// Four bits choose a level. The table that `get` is given has the bias in it.
template <class Numbers, int kTableBias>
struct Table : Integers<4> {
  using N = Numbers;
  static constexpr int kBias = kTableBias;

  static LS_INLINE Ints get(const char* block, int step, int half, Ints table) {
    return look_up(table, Integers<4>::get(block, step, half, table));
  }
};

// E4M3 spans 18 bits, so it is multiplied as floats. A step is one input, with a byte for each output.
struct Float8Codes {
  using N = Float32;
  static constexpr int kBytes = kCodeBlock * kPair, kBias = 0, kGain = 256;

  static LS_INLINE void put(const Words (*words)[2], char* block) {
    for (int i = 0; i < 2 * kCodeBlock; ++i) {
      store(block + i * kLanes, low_bytes(Ints(words[i / 8][i % 2] >> i / 2 % 4 * 8)));
    }
  }

  static LS_INLINE Ints get(const char* block, int step, int half, Ints) {
    return Ints(Float8::read_256ths(block + step * kPair + half * kLanes));
  }
};

// Calls body(C{}, unit) for a layout's codes, with its unit as a compile-time constant.
template <class Body>
LS_INLINE auto with_codes(const Layout& layout, const Body& body) {
  // Formats give some codes only in groups of 16, and 32 products of 6 bits would not fit SmallInt8.
  const auto in_16 = [&](auto codes) LS_INLINE_LAMBDA {
    if (layout.unit != 16) throw UnknownFormat{};
    return body(codes, std::integral_constant<int, 16>{});
  };
  const auto in_any = [&](auto codes) LS_INLINE_LAMBDA {
    return layout.unit == 32 ? body(codes, std::integral_constant<int, 32>{}) : in_16(codes);
  };
  if (layout.levels == Levels::kSmallTable) return in_any(Table<SmallInt8, 16>{});
  if (layout.levels == Levels::kTable) return in_any(Table<Int8, kInt8Offset>{});
  if (layout.levels == Levels::kFloat8) return in_16(Float8Codes{});
  if (layout.bits == 2) return in_16(Integers<2>{});
  if (layout.bits == 3) return in_16(Integers<3>{});
  if (layout.bits == 4) return in_any(Integers<4>{});
  if (layout.bits == 5) return in_any(Integers<5>{});
  if (layout.bits == 6) return in_16(Integers<6>{});
  if (layout.bits == 8) return in_any(Plain<Int8>{});
  throw UnknownFormat{};
}

constexpr int part_bits(Format format) {
  if (format == Format::kFloat32) return 32;
  if (format == Format::kFloat16 || format == Format::kBfloat16) return 16;
  return format == Format::kUint4 ? 4 : 8;
}

constexpr int group_bytes(Format format) { return kPair * part_bits(format) / 8; }
constexpr int block_bytes(const Layout& layout) { return layout.bits * kStepBytes; }

// Where a part begins in a panel. The codes follow the last one.
constexpr size_t part_offset(const Layout& layout, int part) {
  int offset = 0;
  for (int i = 0; i < part; ++i) offset += layout.parts[i].count * group_bytes(layout.parts[i].format);
  return offset;
}

constexpr size_t codes_offset(const Layout& layout) { return round_up(part_offset(layout, 4), sizeof(Words)); }

constexpr size_t coded_panel_bytes(const Layout& layout) {
  return codes_offset(layout) + size_t(layout.width / kCodeBlock) * block_bytes(layout);
}
