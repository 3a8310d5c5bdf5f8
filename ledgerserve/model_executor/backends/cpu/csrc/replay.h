// Runs a traced forward pass on a batch.
#pragma once

#include "kernels.h"

namespace ledgerserve {

class Replay {
 public:
  Replay(const Kernels& kernels, Pool& pool) : kernels_(kernels), pool_(pool) {}

  void run(const Program& program, const Batch& batch);

  // Goes on with the last batch, which was a single slice, after an exchange.
  void resume(const Program& program, int exchanged_rows);

 private:
  struct Planned {
    RowKind rows;
    AttentionPlan plan;
  };

  int whole_rows_from(int row) const;
  void add_to_slice(int row, int offset, int count);
  Op with_adapters(Op op) const;
  void run_op(const Op& op, int rows, const Matrix* next);
  const std::vector<Token>& in_group(const std::vector<Token>& tokens, int group);
  const AttentionPlan& plan(const Op& op);
  Rows turns(const Attention& layer);
  Rows given_turns(int pairs);
  const std::vector<Span>& spans(const int32_t* counts);

  const Kernels& kernels_;
  Pool& pool_;
  Batch batch_{};
  int batch_tokens_ = 0;

  // Of the slice being run. They are members so that a step allocates little.
  int first_token_ = 0, first_output_ = 0;
  std::vector<Token> tokens_, outputs_;  // With the first cache group's page tables.
  std::vector<Token> regrouped_;
  std::vector<int32_t> token_adapters_, output_adapters_;  // Empty if the batch has none.
  std::vector<Run> runs_;
  std::vector<Planned> plans_;  // One for each kind of attention layer.
  size_t plan_count_ = 0;
  std::vector<float> turns_;
  const Attention* turned_ = nullptr;  // The layer that turns_ was made for.
  std::vector<Span> spans_;
  std::vector<float> given_turns_;  // Empty until a layer asks for them.
};

}  // namespace ledgerserve
