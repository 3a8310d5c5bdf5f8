// The kernels for any processor. On Arm they are compiled twice: with the dot-product instructions, and without. Those
// add integers, so both give the same bits, and share a name.
#include "kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>
// Only the assembler is told. A compiler with that target would also use instructions that the kernels do not ask for.
#if defined(__ARM_FEATURE_DOTPROD)
#define LS_ALLOW_SDOT ""
#else
#define LS_ALLOW_SDOT ".arch armv8.2-a+dotprod\n"
#endif
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace ledgerserve::portable {
#if defined(__ARM_FEATURE_DOTPROD)
constexpr bool kDotProduct = true;
#else
[[maybe_unused]] constexpr bool kDotProduct = false;
#endif
#include "portable.h"
}  // namespace ledgerserve::portable

#if defined(__aarch64__) && defined(__linux__) && !defined(__ARM_FEATURE_DOTPROD)
#include <sys/auxv.h>

namespace ledgerserve::dot_product {
constexpr bool kDotProduct = true;
#include "portable.h"
}  // namespace ledgerserve::dot_product
#endif

const ledgerserve::Kernels* ledgerserve::portable_kernels() {
#if defined(__aarch64__) && defined(__linux__) && !defined(__ARM_FEATURE_DOTPROD)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return &dot_product::kKernels;
#endif
  return &portable::kKernels;
}
