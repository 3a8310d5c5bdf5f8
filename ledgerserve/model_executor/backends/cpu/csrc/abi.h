// The structs that cross between Python and the library. native.py mirrors them field for field.
#pragma once

#include <cstdint>

namespace ledgerserve {

// A checkpoint holds one of the first three. Matrices and KV are stored in kFloat32 or one of the last two.
enum class Format : int32_t { kFloat32, kFloat16, kBfloat16, kInt8, kInt16 };

// Row-major floats. A kernel that writes rows may fill them up to the next multiple of 32.
struct Rows {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
};

// A matrix as a checkpoint holds it, [outputs, inputs]. A gated matrix has its second half in `up`.
struct Source {
  const void* weight;
  const void* up;
  Format format;
};

// A packed matrix: see kernels/weights.h. Each bias is padded to a multiple of 32 floats, or is null.
struct Matrix {
  char* data;
  const float* bias;
  const float* up_bias;
  int32_t outputs, inputs;
  Format format;
  int32_t gated;
};

// An RMS norm, or none if `weight` is null.
struct Norm {
  const float* weight;
  float eps;
};

struct Attention {
  char* kv;  // This layer's part of the pool: see kernels/kv.h.
  const float* inverse_frequencies;
  Norm q_norm, k_norm;
  float rotary_scale;
  int32_t heads, kv_heads, head_dim;
  int32_t strips;  // For each KV head.
  Format kv_format;
};

enum class OpKind : int32_t { kEmbed, kNorm, kLinear, kAttention, kSelect };

struct Op {
  OpKind kind;
  int32_t outputs_only;  // The result has only the rows of Batch::outputs.
  int32_t width;         // Of the result.
  Rows input, residual, result;
  Norm norm;  // Applied to the input of kNorm and kLinear.
  Matrix matrix;
  Attention attention;
};

// A traced forward pass. The last operation's result is the pass's.
struct Program {
  const Op* ops;
  int32_t op_count;
  int32_t max_tokens;  // The rows that its buffers hold.
  int32_t page_size;
};

struct Batch {
  const int32_t *tokens, *slots, *starts, *counts, *outputs, *page_table;
  int32_t row_count, output_count, pages_per_slot;
};

struct Draws {
  const float* temperature;
  const int32_t* top_k;
  const float* top_p;
  const float* min_p;
  const uint32_t* keys;
};

struct Scores {
  const int32_t* ids;  // [rows, id_count]
  float* of_ids;
  int32_t* top_ids;  // [rows, top_count]
  float* top;
  int32_t id_count, top_count;
};

}  // namespace ledgerserve
