#include "product.h"

#include <algorithm>
#include <set>

namespace tierserve {
namespace {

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

Product::Product(std::vector<Block> blocks, DType dtype, Epilogue epilogue, const Norm* norm, Buffer x, Buffer y,
                 const Staircase* staircase, int tiers, const Kernels& all)
    : matrix{blocks, cut_into_groups(blocks), std::vector<int>(tiers), std::vector<const float*>(tiers), epilogue},
      kernels(all.products[int(dtype)]),
      norm(norm),
      x(x),
      y(y),
      staircase(staircase) {
  for (Block& block : matrix.blocks) {
    block.panels = ceil_div(block.stop - block.start, all.panel_outputs);
    block.panel_bytes = all.panel_outputs * sizeof(float);  // the outputs' scales
    for (const Group& group : matrix.groups) {
      if (group.start >= block.inputs) break;
      block.groups++;
      block.panel_bytes += kernels.group_bytes(group.size);
    }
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
