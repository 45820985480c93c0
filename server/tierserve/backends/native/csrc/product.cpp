#include "product.h"

#include <algorithm>
#include <set>

namespace tierserve {
namespace {

// A band's inputs stay in L2 while the panels stream past (144 rows of 2,048 bfloat16 values take 576 KB),
// and this many rows do enough arithmetic to hide the reading of the weights once for each band.
constexpr int kBandRows = 144;

std::vector<Group> cut_into_groups(const std::vector<Block>& blocks) {
  std::set<int> edges;
  for (const Block& block : blocks) edges.insert(block.inputs);
  std::vector<Group> groups;
  int start = 0;
  for (int edge : edges)
    for (; start < edge; start += groups.back().size) groups.push_back({start, std::min(kGroupInputs, edge - start)});
  return groups;
}

}  // namespace

Product::Product(std::vector<Block> blocks, Epilogue epilogue, const Norm* norm, Buffer x, Buffer y,
                 const Staircase* staircase, int tiers, const Kernels& kernels)
    : matrix{blocks, cut_into_groups(blocks), std::vector<int>(tiers), epilogue},
      norm(norm),
      x(x),
      y(y),
      staircase(staircase) {
  for (Block& block : matrix.blocks) {
    size_t words = 1;  // for each output: its scale, then its weights
    for (const Group& group : matrix.groups) {
      if (group.start >= block.inputs) break;
      block.groups++;
      words += ceil_div(group.size, kernels.depth);
    }
    block.panels = ceil_div(block.stop - block.start, kernels.panel_outputs);
    block.panel_bytes = words * kernels.panel_outputs * sizeof(uint32_t);
    for (int tier = block.first_tier; tier < block.stop_tier; tier++)
      matrix.groups_of_tier.at(tier) = std::max(matrix.groups_of_tier.at(tier), block.groups);
  }
}

void Product::plan() {
  shares_.clear();
  patches_ = 0;
  for (const Block& block : matrix.blocks) {
    const int first_row = staircase->stairs[block.stop_tier], rows = staircase->stairs[block.first_tier] - first_row;
    shares_.push_back({&block, first_row, rows, ceil_div(rows, kBandRows)});
    patches_ += shares_.back().bands * block.panels;
  }
}

Patch Product::patch(int index) const {
  const Share* share = shares_.data();
  for (; index >= share->bands * share->block->panels; share++) index -= share->bands * share->block->panels;
  const int band = index / share->block->panels;
  const int first = share->rows * band / share->bands, stop = share->rows * (band + 1) / share->bands;
  return {share->block, index % share->block->panels, share->first_row + first, stop - first};
}

}  // namespace tierserve
