// The operations. kernels/ implements them once, and each isa_*.cpp compiles that for its own vector instructions.
#pragma once

// Everything that kernels/ uses is included here, before an isa_*.cpp changes the target. Otherwise the linker could
// choose an AVX-512 copy of a standard function for a processor that lacks it.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "abi.h"
#include "plan.h"
#include "pool.h"

namespace ledgerserve {

// The tokens of one sequence, as a recurrent layer takes them.
struct Run {
  int first_row, count, kept, state;
  bool fresh;  // It begins at position 0.
};

// Tokens that all see each other.
struct Span {
  int first, count;
};

struct Kernels {
  size_t (*matrix_bytes)(const Matrix&);
  void (*pack)(Pool&, const Source&, const Matrix&);
  void (*embed)(Pool&, const Op&, const int32_t* ids, int rows);
  void (*norm)(Pool&, const Op&, int rows);
  void (*elementwise)(Pool&, const Op&, int rows);
  // `next` is the matrix that will be needed after this one, or null.
  void (*linear)(Pool&, const Op&, int rows, const Matrix* next);
  // `turns` holds for each row rotary_pairs scaled cosines, then as many sines.
  void (*store_kv)(Pool&, const Op&, const std::vector<Token>&, Rows turns);
  void (*attend)(Pool&, const Op&, const AttentionPlan&, Rows turns);
  // It stores the first tokens, and attends with the second.
  void (*attend_latent)(Pool&, const Op&, const std::vector<Token>&, const std::vector<Token>&, Rows turns);
  void (*choose_positions)(Pool&, const Op&, const std::vector<Token>&, Rows turns);
  void (*recur)(Pool&, const Op&, const std::vector<Run>&, int rows);
  void (*experts)(Pool&, const Op&, int first_row, int rows);
  void (*sample)(Pool&, Rows logits, int rows, int vocab, const Draws&, int32_t* tokens);
  void (*logprobs)(Pool&, Rows logits, int rows, int vocab, const Scores&);
  void (*layer_norm)(Pool&, const Op&, int rows);
  void (*attend_spans)(Pool&, const Op&, const std::vector<Span>&, Rows turns);
};

// For a format that a kernel lacks. Nothing catches it on the pool's threads, so a kernel looks before it starts a job.
struct UnknownFormat {};

// Each is null on a processor that cannot run it.
const Kernels* avx512_kernels();
const Kernels* avx2_kernels();
const Kernels* portable_kernels();

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Where part `index` begins when `total` is cut into `parts` of nearly equal size.
constexpr int cut(int total, int parts, int index) { return static_cast<int>(int64_t{total} * index / parts); }

// Brings the `top` likeliest of `count` ids to the front. It is not in kernels/, as std::partial_sort could not inline
// a comparison that was compiled for another target.
inline void order_by_logit(const float* logits, int32_t* ids, int top, int count) {
  std::partial_sort(ids, ids + top, ids + count,
                    [=](int32_t a, int32_t b) { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); });
}

}  // namespace ledgerserve

#define LS_PRAGMA(text) _Pragma(#text)
#define LS_INLINE inline __attribute__((always_inline))
#define LS_INLINE_LAMBDA __attribute__((always_inline))
#define LS_NOINLINE __attribute__((noinline))

#if defined(__clang__)
#define LS_UNROLL LS_PRAGMA(unroll)
#define LS_BEGIN_TARGET(isa) LS_PRAGMA(clang attribute push(__attribute__((target(isa))), apply_to = function))
#define LS_END_TARGET LS_PRAGMA(clang attribute pop)
#else
#define LS_UNROLL LS_PRAGMA(GCC unroll 16)
#define LS_BEGIN_TARGET(isa) LS_PRAGMA(GCC push_options) LS_PRAGMA(GCC target(isa))
#define LS_END_TARGET LS_PRAGMA(GCC pop_options)
#endif
