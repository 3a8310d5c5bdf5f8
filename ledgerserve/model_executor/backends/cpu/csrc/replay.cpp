#include "replay.h"

namespace ledgerserve {
namespace {

// Queries that go through a block of KV while it is in the first-level cache.
constexpr int kGroupQueries = 192;

const Matrix* next_matrix(const Op* op, const Op* end) {
  const Op* next = std::find_if(op + 1, end, [](const Op& later) { return later.kind == OpKind::kLinear; });
  return next == end ? nullptr : &next->matrix;
}

}  // namespace

// A large batch is run in slices, which bounds the buffers. Like any other cut, this one changes no bit.
void Replay::run(const Program& program, const Batch& batch, Rows hidden) {
  const int total = std::accumulate(batch.counts, batch.counts + batch.row_count, 0);
  const int slices = ceil_div(total, program.max_tokens);
  int row = 0, offset = 0, output = 0;
  for (int slice = 0; slice < slices; ++slice) {
    const int first = cut(total, slices, slice), count = cut(total, slices, slice + 1) - first;
    const Rows results{hidden[output], hidden.stride};
    tokens_.clear();
    outputs_.clear();
    for (int i = 0; i < count; ++i) {
      const int32_t* pages = batch.page_table + int64_t{batch.slots[row]} * batch.pages_per_slot;
      const int position = batch.starts[row] + offset;
      tokens_.push_back({pages, program.page_size, position, i, i});
      if (output < batch.output_count && batch.outputs[output] == first + i) {
        outputs_.push_back({pages, program.page_size, position, i, static_cast<int>(outputs_.size())});
        ++output;
      }
      if (++offset == batch.counts[row]) ++row, offset = 0;
    }
    run_slice(program, batch.tokens + first);

    const Op& last = program.ops[program.op_count - 1];
    for (const Token& token : outputs_) {
      std::copy_n(last.result[token.result_row], last.width, results[token.result_row]);
    }
  }
}

void Replay::run_slice(const Program& program, const int32_t* ids) {
  planned_ = nullptr;
  turned_ = nullptr;
  for (const Op *op = program.ops, *end = op + program.op_count; op != end; ++op) {
    const int rows = static_cast<int>((op->outputs_only ? outputs_ : tokens_).size());
    switch (op->kind) {
      case OpKind::kEmbed:
        kernels_.embed(pool_, *op, ids, rows);
        break;
      case OpKind::kNorm:
        kernels_.norm(pool_, *op, rows);
        break;
      case OpKind::kLinear:
        kernels_.linear(pool_, *op, rows, next_matrix(op, end));
        break;
      case OpKind::kAttention:
        attention(*op);
        break;
      case OpKind::kSelect:
        for (const Token& token : outputs_) {
          std::copy_n(op->input[token.input_row], op->width, op->result[token.result_row]);
        }
        break;
    }
  }
}

void Replay::attention(const Op& op) {
  const Attention& layer = op.attention;
  const std::vector<Token>& queries = op.outputs_only ? outputs_ : tokens_;
  if (planned_ != &queries) {
    // Large groups read KV the fewest times, but each thread needs a few tasks for the work to come out even.
    const int even = ceil_div(static_cast<int>(queries.size()) * layer.kv_heads, 4 * pool_.threads());
    plan_.make(queries, std::max(1, std::min(even, kGroupQueries / (layer.heads / layer.kv_heads))));
    planned_ = &queries;
  }
  const Rows angles = turns(layer);
  kernels_.store_kv(pool_, op, tokens_, angles);
  kernels_.attend(pool_, op, plan_, angles);
}

Rows Replay::turns(const Attention& layer) {
  const int half = layer.head_dim / 2;
  turns_.resize(tokens_.size() * layer.head_dim);
  const Rows table{turns_.data(), layer.head_dim};
  if (turned_ && turned_->inverse_frequencies == layer.inverse_frequencies &&
      turned_->rotary_scale == layer.rotary_scale) {
    return table;
  }
  pool_.run(static_cast<int>(tokens_.size()), [&](int row, int) {
    for (int i = 0; i < half; ++i) {
      const float angle = static_cast<float>(tokens_[row].position) * layer.inverse_frequencies[i];
      table[row][i] = std::cos(angle) * layer.rotary_scale;
      table[row][half + i] = std::sin(angle) * layer.rotary_scale;
    }
  });
  turned_ = &layer;
  return table;
}

}  // namespace ledgerserve
