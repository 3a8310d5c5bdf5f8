#include "plan.h"

namespace ledgerserve {
namespace {

bool share_block(const Token& a, const Token& b, int position) {
  if (a.pages == b.pages) return true;
  const int last = position + kBlock - 1;
  if (a.last_seen < last || b.last_seen < last) return false;
  const int first_page = position / a.page_size, end_page = last / a.page_size + 1;
  return std::equal(a.pages + first_page, a.pages + end_page, b.pages + first_page);
}

// The strip that holds `count` positions from `position` on, each in its own lane, if there is one.
int find_strip(const Token& token, int position, int count) {
  const int64_t first = token.place(position);
  if (first % kStrip != 0) return AttentionPlan::kScattered;
  if (token.page_size % kStrip != 0) {
    for (int i = 1; i < count; ++i) {
      if (token.place(position + i) != first + i) return AttentionPlan::kScattered;
    }
  }
  return static_cast<int>(first / kStrip);
}

}  // namespace

void AttentionPlan::make(const std::vector<Token>& queries, int max_group_tokens) {
  tokens = queries;
  groups.clear();
  visits.clear();
  strips.clear();
  // Sequences with a common prefix begin with the same page. Side by side, they read the prefix once.
  std::stable_sort(tokens.begin(), tokens.end(), [](auto& a, auto& b) { return a.pages[0] < b.pages[0]; });
  const int count = static_cast<int>(tokens.size());
  for (int first = 0, end = 0; first < count; first = end) {
    while (end < count && end - first < max_group_tokens && tokens[end].pages[0] == tokens[first].pages[0]) ++end;
    add_group(first, end);
  }
}

bool AttentionPlan::sees_block(const Token& token, int position) const {
  return std::max(position, oldest(token)) <= std::min(position + kBlock - 1, token.last_seen);
}

void AttentionPlan::add_group(int first, int end) {
  const int first_visit = static_cast<int>(visits.size());
  int last_position = 0;
  for (int i = first; i < end; ++i) last_position = std::max(last_position, tokens[i].last_seen);

  for (int position = 0; position <= last_position; position += kBlock) {
    for (int from = first, to; from < end; from = to) {
      to = from + 1;
      if (!sees_block(tokens[from], position)) continue;
      while (to < end && sees_block(tokens[to], position) && share_block(tokens[to - 1], tokens[to], position)) ++to;
      add_visit(from, to, position);
    }
  }
  groups.push_back({first, end - first, first_visit, static_cast<int>(visits.size()) - first_visit});
}

void AttentionPlan::add_visit(int first, int end, int position) {
  const Token& last = tokens[end - 1];
  const int length = std::min(kBlock, last.last_seen + 1 - position);
  visits.push_back({first, end - first, position, length, static_cast<int>(strips.size())});
  int seen_from = length - 1;
  for (int t = first; t < end; ++t) seen_from = std::min(seen_from, std::max(oldest(tokens[t]) - position, 0));
  for (int i = 0; i < length; i += kStrip) {
    // The pages of strips that no token sees may be gone, and reading one would make it resident again.
    const int at = std::max(i, seen_from / kStrip * kStrip);
    strips.push_back(find_strip(last, position + at, std::min(kStrip, length - at)));
  }
}

}  // namespace ledgerserve
