// The half of Program that runs at start-up.
#include <algorithm>
#include <stdexcept>

#include "program.h"

namespace tierserve {

Program::Program(const Kernels& kernels, Workspace& workspace, const Limits& limits, std::vector<int> widths,
                 Heads heads)
    : kernels_(kernels),
      limits_(limits),
      widths_(std::move(widths)),
      heads_(std::move(heads)),
      workspace_(workspace),
      pool_(workspace.pool) {
  embedding_ = arena_.allocate<char>(size_t(limits.vocabulary) * widths_.back() * kernels.cache_bytes);
  logits_ = {logits_arena_.allocate<float>(size_t(limits.outputs) * limits.vocabulary), size_t(limits.vocabulary)};
  reserve_scratch(std::max(widths_.back(), 3 * round_up(limits.vocabulary, kGroupInputs)));
}

Buffer Program::buffer(int width) {
  // An odd number of lines to a row, so that a column does not fall into one set of the cache.
  constexpr int line = kLineBytes / sizeof(float);
  const size_t stride = (ceil_div(width, line) | 1) * line;
  return {workspace_.activation(buffers_++, stride * limits_.rows), stride};
}

const float* Program::keep(const std::vector<float>& values) {
  if (values.empty()) return nullptr;
  float* kept = arena_.allocate<float>(values.size());
  std::copy(values.begin(), values.end(), kept);
  return kept;
}

const Norm& Program::norm(const std::vector<std::vector<Span>>& spans, const std::vector<std::vector<float>>& gains) {
  Norm& norm = norms_.emplace_back(Norm{spans, {}, heads_.centred, heads_.epsilon});
  for (const std::vector<float>& gain : gains) norm.gains.push_back(keep(gain));
  return norm;
}

Buffer Program::rotary_table(const float* values, int rows, int columns) {
  if (rows != limits_.angles || columns != heads_.size)
    throw std::invalid_argument("A rotary table does not have the shape that the limits give.");
  const Buffer table{arena_.allocate<float>(size_t(rows) * columns), size_t(columns)};
  std::copy_n(values, size_t(rows) * columns, table.data);
  return table;
}

void Program::embed(Buffer y, float scale) {
  operations_.push_back([this, y, scale] { run_embed(y, scale); });
}

void Program::add_norm(const Norm& norm, Buffer x, Buffer y) {
  operations_.push_back([this, &norm, x, y] { run_add_norm(norm, x, y); });
}

Product& Program::linear(std::vector<Block> blocks, DType dtype, Epilogue epilogue, const Norm* norm, Buffer x,
                         Buffer y) {
  return add_product(std::move(blocks), dtype, epilogue, norm, x, y, step_.trunk);
}

Product& Program::readout(std::vector<Block> blocks, DType dtype, const Norm* norm, Buffer x) {
  return add_product(std::move(blocks), dtype, Epilogue::store, norm, x, logits_, step_.outputs);
}

Product& Program::add_product(std::vector<Block> blocks, DType dtype, Epilogue epilogue, const Norm* norm, Buffer x,
                              Buffer y, const Staircase& staircase) {
  Product* previous = products_.empty() ? nullptr : &products_.back();
  Product& product =
      products_.emplace_back(std::move(blocks), dtype, epilogue, norm, x, y, &staircase, int(widths_.size()), kernels_);
  if (previous) previous->next = &product;
  for (Block& block : product.matrix.blocks) block.weights = arena_.allocate<char>(block.panels * block.panel_bytes);
  const size_t groups = product.matrix.groups.size(), bytes = groups * kGroupInputs * product.kernels.input_bytes;
  const size_t rows = std::max(limits_.rows, limits_.outputs);
  if (groups > operand_groups_) operand_.scales = arena_.allocate<Operand::Scale>((operand_groups_ = groups) * rows);
  if (bytes > operand_bytes_) operand_.values = arena_.allocate<char>((operand_bytes_ = bytes) * rows);
  reserve_scratch(groups * kGroupInputs);
  operations_.push_back([this, &product] { run_product(product); });
  return product;
}

void Program::attend(size_t first_tile, Buffer records, Buffer y, Buffer angles, int window, float scale,
                     const std::vector<float>& query_gain, const std::vector<float>& key_gain) {
  // The pool is laid out by layer. By page, the parts that one layer reads would lie a power of two apart, and
  // share a few sets of the cache.
  const size_t tile_bytes = size_t(2) * kPageTokens * heads_.size * kernels_.cache_bytes;
  if ((first_tile + limits_.pages) * tile_bytes > workspace_.kv_bytes())
    throw std::invalid_argument("A layer's pages go past the end of the KV pool.");
  char* cache = workspace_.kv() + first_tile * tile_bytes;
  const Attention attention{&heads_, keep(query_gain), keep(key_gain), records, y, angles, window, scale, cache};
  operations_.push_back([this, attention] { run_attention(attention); });
}

void Program::load_embedding(int first, const float* values, int rows, int columns) {
  if (first < 0 || first + rows > limits_.vocabulary || columns != widths_.back())
    throw std::invalid_argument("The embedding does not have the shape that the model's spec gives.");
  pool_.run(rows, [&](Task task) {
    kernels_.pack_embedding(values + size_t(task.index) * columns, columns, embedding(first + task.index));
  });
}

void Program::load_block(const Product& product, int index, int first, const float* values, int rows, int columns) {
  const Block& block = product.matrix.blocks.at(index);
  const int unit = kernels_.panel_outputs, left = block.stop - block.start - first;
  if (first < 0 || first % unit || rows > left || (rows < left && rows % unit) || columns != block.inputs)
    throw std::invalid_argument("A weight does not have the shape that its block gives.");
  pool_.run(ceil_div(rows, unit), [&](Task task) {
    const float* weights = values + size_t(task.index) * unit * columns;
    product.kernels.pack_panel(product.matrix, block, first / unit + task.index, weights);
  });
}

void Program::load_bias(Product& product, int index, const std::vector<float>& values) {
  Block& block = product.matrix.blocks.at(index);
  const int unit = kernels_.panel_outputs, outputs = block.stop - block.start;
  if (int(values.size()) != outputs) throw std::invalid_argument("A bias does not have its block's length.");
  std::vector<float> lanes(block.panels * unit);
  for (int output = 0; output < outputs; output++)
    lanes[output / unit * unit + lane_of(product.matrix.epilogue, output % unit, unit)] = values[output];
  block.bias = keep(lanes);
}

void Program::load_input_factors(Product& product, int tier, const std::vector<float>& values) {
  const Group last = product.matrix.groups.at(product.matrix.groups_of_tier.at(tier) - 1);
  if (int(values.size()) != last.start + last.size)
    throw std::invalid_argument("There must be a factor for each input.");
  product.matrix.input_factors[tier] = keep(values);
}

}  // namespace tierserve
