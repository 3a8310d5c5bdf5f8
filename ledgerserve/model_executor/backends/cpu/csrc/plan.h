// Which queries meet which stored positions, and in what order. Made once for a step, and used by all layers alike.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace ledgerserve {

constexpr int kStrip = 16;   // Tokens whose KV is stored together.
constexpr int kBlock = 128;  // Positions in one step of the softmax. Blocks begin at multiples of it, in every batch.
constexpr int kBlockStrips = kBlock / kStrip;

struct Token {
  const int32_t* pages;  // Its sequence's page table.
  int page_size;
  int position, last_seen;
  int input_row, result_row;

  // Where the pool holds a position of this token's sequence, counted in tokens.
  int64_t place(int at) const { return int64_t{pages[at / page_size]} * page_size + at % page_size; }
};

// Tokens that read one block of the same KV: a run of one sequence, or of several that share the block's pages.
struct Visit {
  int first_token, token_count;
  int position, length;  // Of the block, as far as the last of the tokens sees it.
  int first_strip;
};

// Tokens that one task takes through all their blocks, for one KV head.
struct Group {
  int first_token, token_count;
  int first_visit, visit_count;
};

struct AttentionPlan {
  static constexpr int kScattered = -1;

  int window = 0, chunk = 0, first_position = 0, group = 0;
  std::vector<Token> tokens;
  std::vector<Group> groups;
  std::vector<Visit> visits;
  std::vector<int> strips;  // What the visits read, in order. Odd page sizes leave some kScattered.

  // `queries` holds each sequence's tokens together and in order.
  void make(const std::vector<Token>& queries, int max_group_tokens);

  // The first position that a token sees. If that is past its own, it sees nothing.
  int oldest(const Token& token) const {
    const int at = token.position;
    return std::max({first_position, window ? at - window + 1 : 0, chunk ? at - at % chunk : 0});
  }

 private:
  bool sees_block(const Token& token, int position) const;
  void add_group(int first, int end);
  void add_visit(int first, int end, int position);
};

}  // namespace ledgerserve
