// The kernels for AVX-512 with VNNI: Cascade Lake, Zen 4 and later. kernels/vector.h says what is defined here.
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

LS_BEGIN_TARGET("avx2,fma,f16c,prfchw,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace ledgerserve::avx512 {

constexpr int kLanes = 16, kRowsInRegisters = 12, kInt8Rows = 12, kInt8Offset = 128;
#include "kernels/vector.h"

LS_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
// GCC 12 warns about its own definitions of the forms without a mask.
LS_INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
LS_INLINE Floats from_halves(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(h)); }
LS_INLINE Bytes low_bytes(Ints x) { return Bytes(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x))); }
LS_INLINE Halves to_halves(Bytes b) { return Halves(_mm256_cvtepi8_epi16(__m128i(b))); }
LS_INLINE Ints from_bytes(Bytes b) { return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, __m128i(b))); }
LS_INLINE Ints look_up(Ints table, Ints indices) { return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(indices))); }

// Given the intrinsics, GCC copies each sum to another register and back.
LS_INLINE Ints dot4(Ints sums, Ints weights, Ints x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
  return sums;
}

using PairSums = Ints;
LS_INLINE Ints fold(PairSums sums) { return sums; }
LS_INLINE PairSums dot2(PairSums sums, Ints weights, Ints x) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
  return sums;
}

#include "kernels/all.h"

}  // namespace ledgerserve::avx512
LS_END_TARGET
#endif

const ledgerserve::Kernels* ledgerserve::avx512_kernels() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
    return &avx512::kKernels;
  }
#endif
  return nullptr;
}
