#include "step.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace tierserve {
namespace {

void require(bool holds, const char* fault) {
  if (!holds) throw std::invalid_argument(std::string("Bad batch: ") + fault + ".");
}

bool within(int value, int stop) { return 0 <= value && value < stop; }

void append(Staircase& staircase, int source, int tier) {
  require(within(tier, int(staircase.stairs.size()) - 1), "a tier is unknown");
  require(staircase.rows.empty() || tier <= staircase.rows.back().tier, "the tiers are not sorted widest first");
  staircase.rows.push_back({source, tier});
  for (int below = 0; below <= tier; below++) staircase.stairs[below]++;
}

}  // namespace

void Step::lay_out(const Batch& given, const Limits& limits, const Heads& heads, int tile_rows) {
  batch = given;
  const int runs = batch.tiers.size;
  for (const IntSpan& array : {batch.starts, batch.angle_starts, batch.lengths})
    require(array.size == runs, "the runs' arrays differ in length");
  require(batch.output_rows.size == batch.output_tiers.size, "the outputs' arrays differ in length");
  require(batch.tokens.size <= limits.rows, "it has more rows than the back end was set up for");
  require(batch.output_rows.size <= limits.outputs, "it has more outputs than the back end was set up for");
  for (Staircase* staircase : {&trunk, &outputs}) {
    staircase->rows.clear();
    staircase->stairs.assign(heads.of_tier.size() + 1, 0);
  }
  tokens.clear();
  queries.clear();
  context = 0;

  for (int run = 0; run < runs; run++) {
    const int tier = batch.tiers[run], start = batch.starts[run], length = batch.lengths[run];
    const int first_row = int(tokens.size());
    require(0 < length && length <= batch.tokens.size - first_row, "the runs do not add up to the tokens");
    require(0 <= start && start <= batch.blocks * kPageTokens - length, "a run goes past its pages");
    require(within(batch.angle_starts[run], limits.angles - length + 1), "a run goes past the context");
    context = std::max(context, start + length);
    for (int offset = 0; offset < length; offset++) {
      const int id = batch.tokens[first_row + offset];
      require(within(id, limits.vocabulary), "a token is outside the vocabulary");
      tokens.push_back({id, run, start + offset, batch.angle_starts[run] + offset});
      append(trunk, first_row + offset, tier);
    }
    require(heads.of_tier[tier] <= batch.kv_heads, "a run lacks pages for some heads");
    for (int head = 0; head < heads.of_tier[tier]; head++) {
      for (int block = 0; block < ceil_div(start + length, kPageTokens); block++)
        require(within(pages(run, head)[block], limits.pages), "a page is outside the pool");
      for (int first = 0, all = length * heads.queries; first < all; first += tile_rows)
        queries.push_back({pages(run, head), first_row, start, head, first, std::min(tile_rows, all - first)});
    }
  }
  require(int(tokens.size()) == batch.tokens.size, "the runs do not add up to the tokens");

  for (int output = 0; output < batch.output_rows.size; output++) {
    const int row = batch.output_rows[output], tier = batch.output_tiers[output];
    require(within(row, batch.tokens.size), "an output names no row");
    require(tier <= trunk.rows[row].tier, "an output is above its row's tier");
    append(outputs, row, tier);
  }
}

}  // namespace tierserve
