// The kernels for any processor, in the compiler's own vectors. kernels/vector.h says what is defined here.
#include "kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace ledgerserve::portable {

constexpr int kLanes = 4, kTileRows = 6, kInt8TileRows = 4, kInt8Offset = 0;
#include "kernels/vector.h"

LS_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

#if defined(__aarch64__)

LS_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
LS_INLINE Floats from_halves(Halves h) { return vcvt_f32_f16(float16x4_t(h)); }
LS_INLINE Halves to_halves(Floats x) { return Halves(vcvt_f16_f32(x)); }

#else

LS_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

LS_INLINE Floats from_halves(Halves h) {
  const Words bits = __builtin_convertvector(h, Words), size = bits & 0x7fff;
  const Words normal = (size << 13) + ((127 - 15) << 23);
  const Words subnormal = Words(to_floats(Ints(size)) * 0x1p-24f);
  const Words finite = Ints(size) < 0x400 ? subnormal : normal;
  return Floats((Ints(size) < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x8000) << 16);
}

LS_INLINE Halves to_halves(Floats x) {
  const Words size = Words(x) & 0x7fffffff;
  const Words normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;  // Ties go to even.
  const Words subnormal = Words(Floats(size) + 0.5f) & 0x7ff;  // Floats near 0.5 are 2^-24 apart, as these halves are.
  const Words finite = Floats(size) < 0x1p-14f ? subnormal : normal;
  return __builtin_convertvector((x == x ? finite : Words{} + 0x7e00) | (Words(x) >> 16 & 0x8000), Halves);
}

#endif

LS_INLINE Ints dot4(Ints sums, Ints weights, Ints x) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Pairs = uint16_t __attribute__((vector_size(16)));
  const Shorts low = (Shorts(Pairs(weights) << 8) >> 8) * (Shorts(Pairs(x) << 8) >> 8);
  const Ints pairs = Ints(low + (Shorts(weights) >> 8) * (Shorts(x) >> 8));  // 2 * 127 * 127 fits in 16 bits.
  return sums + (Ints(Words(pairs) << 16) >> 16) + (pairs >> 16);
}

#include "kernels/all.h"

}  // namespace ledgerserve::portable

const ledgerserve::Kernels* ledgerserve::portable_kernels() { return &portable::kKernels; }
