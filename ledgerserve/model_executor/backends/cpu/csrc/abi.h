// The structs that cross between Python and the library. native.py reads them from this file, and repeats the enums.
#pragma once

#include <cstdint>

namespace ledgerserve {

// Raised with every change to this file or to the functions of api.cpp: a clone may hold a library that is out of date.
constexpr int kAbiVersion = 12;

// Checkpoints come in the first three or kCodes. Matrices are stored in kFloat32, kInt16, kInt8 or kCodes, KV in
// kFloat32, kInt16 or kFloat8, and a Part in any but kInt16 and kCodes.
enum class Format : int32_t { kFloat32, kFloat16, kBfloat16, kInt8, kInt16, kFloat8, kUint8, kUint4, kCodes };

// What a code stands for. The levels of a small table are from -16 to 16.
enum class Levels : int32_t { kInteger, kSmallTable, kTable, kFloat8 };

// How a call ended.
enum class Status : int32_t { kDone, kNoMemory, kUnknownFormat };

// Row-major floats. A kernel that writes rows may fill them up to the next multiple of 32.
struct Rows {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
};

// Numbers that go with the codes: `count` for each output, each for `group` inputs. A part that is absent has none.
struct Part {
  Format format;
  int32_t group, count;
};

// Of a matrix in kCodes. A weight is (level - zero) * scale - offset, where each of the last two is the product of a
// part and its super part. With `zero_points`, the offset is multiplied by the scale.
struct Layout {
  Levels levels;
  int32_t bits, zero, zero_points;
  int32_t width;      // The inputs with their padding: a multiple of 32.
  int32_t unit;       // 16 or 32 inputs, which lie in one group of every part.
  int32_t scattered;  // Whether the matrix has an order: see Quantized.
  int32_t precise;    // Whether all activations have remainders: see kernels/coded_staging.h.
  Part parts[4];      // Scales, super scales, offsets, super offsets.
  int8_t table[16];
  float table_scale;  // Makes levels of the table's integers. 1 without a table.
};

// Two dimensions, with strides in bytes.
struct Strided {
  const char* data;
  int64_t row_stride, column_stride, columns;
};

struct Quantized {
  Strided codes, parts[4];
  // If scattered: the input at each of `width` places, with `inputs` for padding, and then the group of each unit.
  const int32_t* order;
};

// A matrix as a checkpoint holds it, [outputs, inputs]. A gated matrix has its second half in `up`. In kCodes, each
// half is a Quantized.
struct Source {
  const void* weight;
  const void* up;
  Format format;
};

constexpr int kMostLowRanks = 4;  // Of one matrix.

// backends/low_rank.py defines it. Those of one matrix agree in the last three.
struct LowRank {
  const int32_t* ranks;
  const float* scales;
  const char *a, *b;
  int64_t slot_bytes;
  int32_t first, outputs;
  int32_t most_rank, width;  // The shape of a slot's a.
  Format format;             // kFloat32 or kInt16
};

// A packed matrix: see kernels/weights.h. Each bias is padded to a multiple of 32 floats, or is null.
struct Matrix {
  char* data;
  const float* bias;
  const float* up_bias;
  int32_t outputs, inputs;
  Format format;
  int32_t gated;
  const Matrix* rest;  // Further outputs in another format, or null.
  Layout layout;
  const LowRank* low_ranks;  // They cover the rest too.
  int32_t low_rank_count;
};

// An RMS norm, or none if `weight` is null.
struct Norm {
  const float* weight;
  float eps;
};

// architectures/layers.py defines these.
enum class ActivationKind : int32_t { kNone, kSilu, kGeluTanh, kRelu2, kCapped, kClampedSilu, kGelu, kQuickGelu };

struct Activation {
  ActivationKind kind;
  float limit, slope;
};

struct QueryScaling {
  float strength;  // 0 for none.
  int32_t period, offset;
};

struct Routing {
  int32_t sigmoid, normalize;
  float scale;
  int32_t groups, chosen_groups, weighs_input;
};

// backends/ops.py defines what these three compute.
struct Attention {
  char* kv;  // This layer's part of the pool: see kernels/kv.h.
  const float *inverse_frequencies, *axes;
  Norm q_norm, k_norm;
  const float* sinks;
  QueryScaling query_scaling;
  float rotary_scale, scale, cap;
  int32_t rotary_pairs;
  int32_t heads, kv_heads, head_dim;
  int32_t window, chunk, first_position, gated, value_norm, stores;
  int32_t group;   // Whose page table it uses.
  int32_t strips;  // For each KV head.
  Format kv_format;
};

// What kLatent and kChoose need beside an Attention, whose `kv` is then the row of keys that turn.
struct Latent {
  Matrix absorb, expand;  // Of the first head. The others follow it in memory.
  char* vectors;          // See kernels/key_rows.h.
  const float* norm_bias;
  int32_t budget;  // 0 if all positions are seen.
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
  Matrix gate_up, down;  // Of the first expert that is here. The others follow it in memory, as do their biases.
  int32_t count, chosen, own_first, own_count;
  Routing routing;
  const float *choice_bias, *scales;
  int32_t* record;  // Gets the choices of the batch's first `record_rows` rows.
  int32_t record_rows;
};

enum class OpKind : int32_t {
  kEmbed,
  kFed,
  kNorm,
  kLinear,
  kAttention,
  kRecurrent,
  kExperts,
  kCopy,
  kSelect,
  kResult,
  kAdd,       // Of `input` and `residual`, as is
  kMultiply,  // this one.
  kColumns,
  kJoin,  // Of `input` and `shared`.
  kLatent,
  kChoose,  // Its result holds int32.
  kLookUp,
  kLayerNorm,
  kBidirectional,  // Of `attention`, it uses the sizes, `scale` and `kv_format`.
};

// What an operation has a row for: each token, each of Batch::outputs, or each row that an exchange gave.
enum class RowKind : int32_t { kTokens, kOutputs, kExchanged };

struct Op {
  OpKind kind;
  RowKind rows;
  int32_t width;        // Of the result.
  float scale;          // On the result of kEmbed.
  const float* factor;  // On the result of kAdd, or null.
  int32_t column;       // The first that kColumns takes, or where the second part of kJoin begins.
  Rows result, input, residual, scores, shared, keys, chosen;
  Norm norm;               // Applied to the input of kNorm, kLayerNorm, kLinear and kExperts.
  const float* norm_bias;  // Of kLayerNorm.
  int32_t which;           // The row of Batch::indices for kLookUp. For kBidirectional, 1 to keep within Batch::spans.
  Matrix matrix;
  const int32_t* adapters;  // Each row's slot in the matrix's LowRanks, or -1. Null if they add to no row.
  Rows shrunk;              // See kernels/low_rank.h.
  int32_t first_output;     // Where `matrix` begins, if it is a part of the one that has the LowRanks.
  Activation activation;    // Of kLinear, and of the first products of kExperts.
  Attention attention;
  Latent latent;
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
  int32_t row_count, output_count, slot_count, pages_per_slot, page_size;
  int32_t slice_tokens;  // A larger batch is run in slices.
  int32_t whole_rows;    // Whether a slice must end where a row does. None is then longer than a slice.
  const int32_t *indices, *spans;
  const float* angles;
  const int32_t *places, *last_seen, *adapters;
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
