// A forward pass, recorded once and replayed for every step.
#pragma once

#include <deque>
#include <functional>

#include "arena.h"
#include "kernels.h"
#include "product.h"
#include "workspace.h"

namespace tierserve {

class Program {
 public:
  // `widths` gives the model width of each tier.
  Program(const Kernels&, Workspace&, const Limits&, std::vector<int> widths, Heads);

  // Recording. Operations run in the order in which they were added.
  Buffer buffer(int width);
  const Norm& norm(const std::vector<std::vector<Span>>& spans, const std::vector<std::vector<float>>& gains);
  Buffer rotary_table(const float* values, int rows, int columns);
  void embed(Buffer y, float scale);
  void add_norm(const Norm&, Buffer x, Buffer y);
  Product& linear(std::vector<Block>, DType, Epilogue, const Norm*, Buffer x, Buffer y);
  Product& readout(std::vector<Block>, DType, const Norm*, Buffer x);
  // Page 0 of this layer is tile `first_tile` of the KV pool. The gains are empty where heads are not normalised.
  void attend(size_t first_tile, Buffer records, Buffer y, Buffer angles, int window, float scale,
              const std::vector<float>& query_gain, const std::vector<float>& key_gain);

  // Loading: rows [first, first + rows) of a weight, row-major. A block's slices start at whole panels.
  void load_embedding(int first, const float* values, int rows, int columns);
  void load_block(const Product&, int block, int first, const float* values, int rows, int columns);
  void load_bias(Product&, int block, const std::vector<float>& values);
  void load_input_factors(Product&, int tier, const std::vector<float>& values);

  // Faults in the program's memory. Call it after loading, when the float32 copies have been freed.
  void claim_memory() { arena_.populate(); }

  void forward(const Batch&);
  void sample(const float* logits, size_t stride, int ids, const std::vector<Draw>&, int64_t* sampled);

  const Limits& limits() const { return limits_; }
  float* logits() const { return logits_.data; }

 private:
  Product& add_product(std::vector<Block>, DType, Epilogue, const Norm*, Buffer x, Buffer y, const Staircase&);
  const float* keep(const std::vector<float>&);
  char* embedding(int id) const;
  void reserve_scratch(size_t floats);
  template <class Body>
  void for_rows(int rows, const Body&);

  void run_embed(Buffer y, float scale);
  void run_add_norm(const Norm&, Buffer x, Buffer y);
  void run_product(const Product&);
  void run_attention(const Attention&);

  const Kernels kernels_;
  const Limits limits_;
  const std::vector<int> widths_;
  const Heads heads_;
  Arena arena_;
  Arena logits_arena_;  // is not faulted in: with 260,000 ids it is 270 MB, and most steps use a few rows
  Workspace& workspace_;
  Pool& pool_;
  size_t buffers_ = 0;

  std::vector<std::function<void()>> operations_;
  std::deque<Norm> norms_;  // a deque never moves what it holds
  std::deque<Product> products_;
  char* embedding_;

  Step step_;
  Buffer logits_;
  Buffer scratch_{nullptr, 0};  // a row for each thread
  Operand operand_{nullptr, nullptr, 0};
  size_t operand_groups_ = 0, operand_bytes_ = 0;  // of a row
};

}  // namespace tierserve
