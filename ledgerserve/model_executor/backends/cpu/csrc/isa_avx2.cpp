// The kernels for AVX2 with FMA and F16C: Haswell, Zen and later. kernels/vector.h says what is defined here.
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

LS_BEGIN_TARGET("avx2,fma,f16c,prfchw")
namespace ledgerserve::avx2 {

constexpr int kLanes = 8, kRowsInRegisters = 6, kInt8Rows = 4, kInt8Offset = 0;
#define LS_SHORT_SUMS
#include "kernels/vector.h"

LS_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
LS_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
LS_INLINE Floats from_halves(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
LS_INLINE Halves to_halves(Bytes b) { return Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(int64_t(b)))); }
LS_INLINE Ints from_bytes(Bytes b) { return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(int64_t(b)))); }
LS_INLINE Ints look_up(Ints table, Ints indices) { return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(indices))); }

LS_INLINE Bytes low_bytes(Ints x) {
  const __m256i halves = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  const __m128i both = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  return load<Bytes>(&both);
}

// Left to itself, GCC reorders these additions, and runs out of registers.
LS_INLINE Ints add_in_place(Ints sums, __m256i products) {
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));
  return sums;
}

LS_INLINE Ints dot4(Ints sums, Ints weights, Ints x) {
  // The first factor must be unsigned. An offset would saturate the 16-bit pairs, so its sign moves to the second.
  const __m256i w = __m256i(weights);
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(__m256i(x), w));
  return add_in_place(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

LS_INLINE Ints short_dot4(Ints sums, Ints weights, Ints x) {
  asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16(__m256i(weights), __m256i(x))));
  return sums;
}

LS_INLINE Ints fold_shorts(Ints sums) { return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }

using PairSums = Ints;
LS_INLINE Ints fold(PairSums sums) { return sums; }
LS_INLINE PairSums dot2(PairSums sums, Ints weights, Ints x) {
  return add_in_place(sums, _mm256_madd_epi16(__m256i(weights), __m256i(x)));
}

#include "kernels/all.h"

}  // namespace ledgerserve::avx2
LS_END_TARGET
#endif

const ledgerserve::Kernels* ledgerserve::avx2_kernels() {
#if defined(__x86_64__)
  // Every processor with these two has F16C, which older compilers cannot ask for.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &avx2::kKernels;
#endif
  return nullptr;
}
