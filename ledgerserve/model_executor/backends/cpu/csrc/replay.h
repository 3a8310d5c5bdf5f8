// Runs a traced forward pass on a batch.
#pragma once

#include "kernels.h"

namespace ledgerserve {

class Replay {
 public:
  Replay(const Kernels& kernels, Pool& pool) : kernels_(kernels), pool_(pool) {}

  // Writes a row of `hidden` for each of the batch's outputs.
  void run(const Program& program, const Batch& batch, Rows hidden);

 private:
  void run_slice(const Program& program, const int32_t* ids);
  void attention(const Op& op);
  Rows turns(const Attention& layer);

  const Kernels& kernels_;
  Pool& pool_;

  // Of the slice being run. They are members so that a step allocates nothing.
  std::vector<Token> tokens_, outputs_;
  AttentionPlan plan_;
  const std::vector<Token>* planned_ = nullptr;  // Which of the two plan_ is for.
  std::vector<float> turns_;
  const Attention* turned_ = nullptr;  // The layer that turns_ was made for.
};

}  // namespace ledgerserve
