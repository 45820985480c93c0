// A matrix applied to a staircase of rows, cut into the patches that threads take.
#pragma once

#include "kernels.h"

namespace tierserve {

class Product {
 public:
  Matrix matrix;
  const ProductKernels& kernels;
  const Norm* norm;  // of the inputs, or null
  Buffer x, y;
  const Staircase* staircase;
  const Product* next = nullptr;  // whose weights are read after these

  // Cuts the blocks into groups and panels, and so fixes their sizes in memory.
  Product(std::vector<Block> blocks, DType, Epilogue, const Norm*, Buffer x, Buffer y, const Staircase*, int tiers,
          const Kernels&);

  // Plans this step's patches.
  void plan();
  int patches() const { return patches_; }
  Patch patch(int index) const;

 private:
  // The rows that one block serves, in bands. A band is multiplied by every panel before the next starts.
  struct Share {
    const Block* block;
    int first_row, rows, bands;
  };

  std::vector<Share> shares_;
  int patches_ = 0;
};

}  // namespace tierserve
