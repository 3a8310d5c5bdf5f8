// The kernels in the compiler's own vectors, for isa_portable.cpp. kernels/vector.h says what is defined here.

constexpr int kLanes = 4, kRowsInRegisters = 6, kInt8Rows = 4, kInt8Offset = 0;
#include "kernels/vector.h"

LS_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
LS_INLINE Bytes low_bytes(Ints x) { return __builtin_convertvector(x, Bytes); }
LS_INLINE Halves to_halves(Bytes b) { return __builtin_convertvector(b, Halves); }
LS_INLINE Ints from_bytes(Bytes b) { return __builtin_convertvector(b, Ints); }

// Compilers do not find the widening multiplications, so they are named where every processor of the family has them.
#if defined(__aarch64__)

LS_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
LS_INLINE Floats from_halves(Halves h) { return vcvt_f32_f16(float16x4_t(h)); }
LS_INLINE Ints look_up(Ints table, Ints indices) { return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices))); }

struct PairSums {
  int32x4_t low, high;
};
LS_INLINE Ints fold(PairSums sums) { return vpaddq_s32(sums.low, sums.high); }
LS_INLINE PairSums dot2(PairSums sums, Ints weights, Ints x) {
  const int16x8_t a = int16x8_t(weights), b = int16x8_t(x);
  return {vmlal_s16(sums.low, vget_low_s16(a), vget_low_s16(b)), vmlal_high_s16(sums.high, a, b)};
}

LS_INLINE Ints dot4(Ints sums, Ints weights, Ints x) {
  if constexpr (kDotProduct) {
    asm(LS_ALLOW_SDOT "sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(weights), "w"(x));
    return sums;
  }
  const int8x16_t a = int8x16_t(weights), b = int8x16_t(x);
  return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}

#else

LS_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

LS_INLINE Floats from_halves(Halves h) {
  const Words bits = __builtin_convertvector(h, Words), size = bits & 0x7fff;
  const Words normal = (size << 13) + ((127 - 15) << 23);
  const Words subnormal = Words(to_floats(Ints(size)) * 0x1p-24f);
  const Words finite = Ints(size) < 0x400 ? subnormal : normal;
  return Floats((Ints(size) < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x8000) << 16);
}

LS_INLINE Ints look_up(Ints table, Ints indices) {
  using Lanes = uint8_t __attribute__((vector_size(16)));
  Lanes found{};
  for (int i = 0; i < 16; ++i) found[i] = Lanes(table)[Lanes(indices)[i]];
  return Ints(found);
}

using PairSums = Ints;
LS_INLINE Ints fold(PairSums sums) { return sums; }
LS_INLINE PairSums dot2(PairSums sums, Ints weights, Ints x) {
#if defined(__SSE2__)
  return sums + Ints(_mm_madd_epi16(__m128i(weights), __m128i(x)));
#else
  return sums + (Ints(Words(weights) << 16) >> 16) * (Ints(Words(x) << 16) >> 16) + (weights >> 16) * (x >> 16);
#endif
}

LS_INLINE Ints dot4(Ints sums, Ints weights, Ints x) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Pairs = uint16_t __attribute__((vector_size(16)));
  sums = dot2(sums, Ints(Shorts(Pairs(weights) << 8) >> 8), Ints(Shorts(Pairs(x) << 8) >> 8));
  return dot2(sums, Ints(Shorts(weights) >> 8), Ints(Shorts(x) >> 8));
}

#endif

#include "kernels/all.h"
