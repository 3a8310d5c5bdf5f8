// The structs that cross between Python and the library. native.py mirrors them field for field.
#pragma once

#include <cstdint>

namespace ledgerserve {

// Checkpoints come in the first three. Matrices are stored in kFloat32, kInt16 or kInt8, KV in kFloat32,
// kInt16 or kFloat8.
enum class Format : int32_t { kFloat32, kFloat16, kBfloat16, kInt8, kInt16, kFloat8 };

// How a call ended.
enum class Status : int32_t { kDone, kNoMemory, kUnknownFormat };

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

// backends/ops.py defines what these three compute.
struct Attention {
  char* kv;  // This layer's part of the pool: see kernels/kv.h.
  const float* inverse_frequencies;
  Norm q_norm, k_norm;
  float rotary_scale, scale;
  int32_t rotary_pairs;
  int32_t heads, kv_heads, head_dim;
  int32_t window, first_position, gated;
  int32_t strips;  // For each KV head.
  Format kv_format;
};

struct Recurrence {
  float* inputs;    // [slots, conv_width - 1, channels]
  float* matrices;  // [slots, value_heads, key_dim, value_dim]
  const float *conv, *conv_bias, *dt_bias, *rate;
  const float* skip;  // Mamba2 has it, and Gated DeltaNet does not.
  Norm norm;
  int32_t key_heads, value_heads, key_dim, value_dim, conv_width;
};

struct Experts {
  Matrix gate_up, down;  // Of the first expert. The others follow it in memory.
  int32_t count, chosen, normalize;
};

enum class OpKind : int32_t { kEmbed, kFed, kNorm, kLinear, kAttention, kRecurrent, kExperts, kCopy, kSelect, kResult };

// What an operation has a row for: each token, each of Batch::outputs, or each row that an exchange gave.
enum class RowKind : int32_t { kTokens, kOutputs, kExchanged };

struct Op {
  OpKind kind;
  RowKind rows;
  int32_t width;  // Of the result.
  float scale;    // On the result of kEmbed.
  Rows result, input, residual, scores, shared;
  Norm norm;  // Applied to the input of kNorm, kLinear and kExperts.
  Matrix matrix;
  Attention attention;
  Recurrence recurrence;
  Experts experts;
};

// A traced forward pass, or its part between two exchanges.
struct Program {
  const Op* ops;
  int32_t op_count;
};

struct Batch {
  const int32_t *tokens, *slots, *starts, *counts, *outputs, *page_table;
  const int32_t *states, *kept;  // Null without recurrent layers.
  Rows fed, result;
  int32_t row_count, output_count, pages_per_slot, page_size;
  int32_t slice_tokens;  // A larger batch is run in slices.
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
