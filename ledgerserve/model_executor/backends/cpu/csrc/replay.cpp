#include "replay.h"

namespace ledgerserve {
namespace {

// Queries that go through a block of KV while it is in the first-level cache.
constexpr int kGroupQueries = 192;

const Matrix* next_matrix(const Op* op, const Op* end) {
  const Op* next = std::find_if(op + 1, end, [](const Op& later) { return later.kind == OpKind::kLinear; });
  return next == end ? nullptr : &next->matrix;
}

void copy_rows(Rows from, Rows to, int rows, int width) {
  if (from.data == to.data) return;
  for (int row = 0; row < rows; ++row) std::copy_n(from[row], width, to[row]);
}

}  // namespace

// A large batch is run in slices, which bounds the buffers. Like any other cut, this one changes no bit.
void Replay::run(const Program& program, const Batch& batch) {
  batch_ = batch;
  const int total = batch_tokens_ = std::accumulate(batch.counts, batch.counts + batch.row_count, 0);
  const int slices = std::max(1, ceil_div(total, batch.slice_tokens));
  first_output_ = 0;
  outputs_.clear();
  for (int slice = 0, row = 0, offset = 0, end = 0; slice == 0 || end < total; ++slice) {
    first_token_ = end;
    end = batch.whole_rows ? end + whole_rows_from(row) : cut(total, slices, slice + 1);
    first_output_ += static_cast<int>(outputs_.size());
    tokens_.clear(), outputs_.clear(), runs_.clear(), given_turns_.clear();
    token_adapters_.clear(), output_adapters_.clear();
    plan_count_ = 0, turned_ = nullptr;
    for (int left = end - first_token_; left > 0;) {
      const int count = std::min(left, batch.counts[row] - offset);
      add_to_slice(row, offset, count);
      left -= count, offset += count;
      if (offset == batch.counts[row]) ++row, offset = 0;
    }
    resume(program, 0);
  }
}

// The tokens of as many rows as fit in a slice.
int Replay::whole_rows_from(int row) const {
  int count = 0;
  while (row < batch_.row_count && count + batch_.counts[row] <= batch_.slice_tokens) count += batch_.counts[row++];
  return count;
}

void Replay::add_to_slice(int row, int offset, int count) {
  const int32_t* pages = batch_.page_table + int64_t{batch_.slots[row]} * batch_.pages_per_slot;
  const int first = static_cast<int>(tokens_.size()), start = batch_.starts[row] + offset;
  if (batch_.states) {
    runs_.push_back({first, count, std::clamp(batch_.kept[row] - offset, 0, count), batch_.states[row], start == 0});
  }
  for (int i = 0; i < count; ++i) {
    const int last_seen = batch_.last_seen ? batch_.last_seen[first_token_ + first + i] : start + i;
    tokens_.push_back({pages, batch_.page_size, start + i, last_seen, first + i, first + i});
    const int output = static_cast<int>(outputs_.size()), wanted = first_output_ + output;
    if (wanted < batch_.output_count && batch_.outputs[wanted] == first_token_ + first + i) {
      outputs_.push_back({pages, batch_.page_size, start + i, last_seen, first + i, output});
    }
  }
  if (!batch_.adapters) return;
  token_adapters_.resize(tokens_.size(), batch_.adapters[row]);
  output_adapters_.resize(outputs_.size(), batch_.adapters[row]);
}

void Replay::resume(const Program& program, int exchanged_rows) {
  const int rows[] = {static_cast<int>(tokens_.size()), static_cast<int>(outputs_.size()), exchanged_rows};
  for (const Op *op = program.ops, *end = op + program.op_count; op != end; ++op) {
    const int count = rows[static_cast<int>(op->rows)];
    if (batch_.adapters && op->matrix.low_ranks) {
      run_op(with_adapters(*op), count, next_matrix(op, end));
    } else {
      run_op(*op, count, next_matrix(op, end));
    }
  }
}

Op Replay::with_adapters(Op op) const {
  op.adapters = (op.rows == RowKind::kOutputs ? output_adapters_ : token_adapters_).data();
  return op;
}

void Replay::run_op(const Op& op, int rows, const Matrix* next) {
  switch (op.kind) {
    case OpKind::kEmbed:
      return kernels_.embed(pool_, op, batch_.tokens + first_token_, rows);
    case OpKind::kLookUp:
      return kernels_.embed(pool_, op, batch_.indices + int64_t{op.which} * batch_tokens_ + first_token_, rows);
    case OpKind::kLayerNorm:
      return kernels_.layer_norm(pool_, op, rows);
    case OpKind::kBidirectional:
      return kernels_.attend_spans(pool_, op, spans(op.which ? batch_.spans : batch_.counts),
                                   given_turns(op.attention.rotary_pairs));
    case OpKind::kFed:
      return copy_rows({batch_.fed[first_token_], batch_.fed.stride}, op.result, rows, op.width);
    case OpKind::kNorm:
      return kernels_.norm(pool_, op, rows);
    case OpKind::kAdd:
    case OpKind::kMultiply:
    case OpKind::kColumns:
    case OpKind::kJoin:
      return kernels_.elementwise(pool_, op, rows);
    case OpKind::kLinear:
      return kernels_.linear(pool_, op, rows, next);
    case OpKind::kAttention:
      if (op.attention.stores) kernels_.store_kv(pool_, op, in_group(tokens_, op.attention.group), turns(op.attention));
      return kernels_.attend(pool_, op, plan(op), turns(op.attention));
    case OpKind::kLatent:
      return kernels_.attend_latent(pool_, op, tokens_, op.rows == RowKind::kOutputs ? outputs_ : tokens_,
                                    turns(op.attention));
    case OpKind::kChoose:
      return kernels_.choose_positions(pool_, op, tokens_, turns(op.attention));
    case OpKind::kRecurrent:
      return kernels_.recur(pool_, op, runs_, rows);
    case OpKind::kExperts:
      return kernels_.experts(pool_, op, first_token_, rows);
    case OpKind::kCopy:
      return copy_rows(op.input, op.result, rows, op.width);
    case OpKind::kSelect:
      for (const Token& token : outputs_) std::copy_n(op.input[token.input_row], op.width, op.result[token.result_row]);
      return;
    case OpKind::kResult:
      const int first = op.rows == RowKind::kOutputs ? first_output_ : first_token_;
      return copy_rows(op.input, {batch_.result[first], batch_.result.stride}, rows, op.width);
  }
}

// The same tokens with another cache group's page tables. Valid until the next call.
const std::vector<Token>& Replay::in_group(const std::vector<Token>& tokens, int group) {
  if (group == 0) return tokens;
  regrouped_ = tokens;
  for (Token& token : regrouped_) token.pages += int64_t{group} * batch_.slot_count * batch_.pages_per_slot;
  return regrouped_;
}

const AttentionPlan& Replay::plan(const Op& op) {
  const Attention& layer = op.attention;
  for (size_t i = 0; i < plan_count_; ++i) {
    const auto& [rows, plan] = plans_[i];
    if (plan.group != layer.group || plan.chunk != layer.chunk) continue;
    if (rows == op.rows && plan.window == layer.window && plan.first_position == layer.first_position) return plan;
  }
  if (plan_count_ == plans_.size()) plans_.emplace_back();
  auto& [rows, plan] = plans_[plan_count_++];
  rows = op.rows, plan.window = layer.window, plan.first_position = layer.first_position;
  plan.group = layer.group, plan.chunk = layer.chunk;
  const std::vector<Token>& queries = in_group(rows == RowKind::kOutputs ? outputs_ : tokens_, layer.group);
  // Large groups read KV the fewest times, but each thread needs a few tasks for the work to come out even.
  const int even = ceil_div(static_cast<int>(queries.size()) * layer.kv_heads, 4 * pool_.threads());
  plan.make(queries, std::max(1, std::min(even, kGroupQueries / (layer.heads / layer.kv_heads))));
  return plan;
}

Rows Replay::turns(const Attention& layer) {
  const int half = layer.rotary_pairs;
  turns_.resize(tokens_.size() * 2 * half);
  const Rows table{turns_.data(), 2 * half};
  if (turned_ && turned_->inverse_frequencies == layer.inverse_frequencies && turned_->rotary_pairs == half &&
      turned_->rotary_scale == layer.rotary_scale) {
    return table;
  }
  pool_.run(static_cast<int>(tokens_.size()), [&](int row, int) {
    const int32_t* places = layer.axes && batch_.places ? batch_.places + 3 * int64_t{first_token_ + row} : nullptr;
    for (int i = 0; i < half; ++i) {
      const int position = places ? places[static_cast<int>(layer.axes[i])] : tokens_[row].position;
      const float angle = static_cast<float>(position) * layer.inverse_frequencies[i];
      table[row][i] = std::cos(angle) * layer.rotary_scale;
      table[row][half + i] = std::sin(angle) * layer.rotary_scale;
    }
  });
  turned_ = &layer;
  return table;
}

Rows Replay::given_turns(int pairs) {
  if (!pairs) return {};
  const bool made = !given_turns_.empty();
  given_turns_.resize(tokens_.size() * 2 * pairs);
  const Rows table{given_turns_.data(), 2 * pairs};
  if (made) return table;
  pool_.run(static_cast<int>(tokens_.size()), [&](int row, int) {
    const float* angles = batch_.angles + int64_t{first_token_ + row} * pairs;
    for (int i = 0; i < pairs; ++i) table[row][i] = std::cos(angles[i]), table[row][pairs + i] = std::sin(angles[i]);
  });
  return table;
}

// Those of the batch's that lie in the slice. Valid until the next call.
const std::vector<Span>& Replay::spans(const int32_t* counts) {
  spans_.clear();
  for (int first = -first_token_; first < static_cast<int>(tokens_.size()); first += *counts++) {
    if (first >= 0) spans_.push_back({first, *counts});
  }
  return spans_;
}

}  // namespace ledgerserve
