// The kernels for AVX-512 with VNNI: Cascade Lake, Zen 4 and later. kernels/vector.h says what is defined here.
#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

LS_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace ledgerserve::avx512 {

constexpr int kLanes = 16, kTileRows = 12, kInt8TileRows = 6, kInt8Offset = 128;
#include "kernels/vector.h"

LS_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
LS_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
LS_INLINE Floats from_halves(Halves h) { return _mm512_cvtph_ps(__m256i(h)); }
LS_INLINE Halves to_halves(Floats x) { return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

LS_INLINE Ints dot4(Ints sums, Ints weights, Ints x) {
  // Given the intrinsic, GCC copies each sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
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
