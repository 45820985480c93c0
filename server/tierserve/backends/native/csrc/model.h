// A network as the kernels read it: model/blocks.py, with the weights packed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

namespace tierserve {

enum class DType { float32, bfloat16, int8, int4 };

struct BFloat16 {
  uint16_t bits;
};

struct Int4 {};

constexpr int kPageTokens = 16;  // PAGE_TOKENS of model/kv_layout.py
constexpr int kLineBytes = 64;

// How many inputs share one scale. An output's int4 weights for those inputs share one too. Rescaling after every 64
// costs a tile a tenth of its time, and after every 32 a fifth.
constexpr int kGroupInputs = 64;

// The most rows in a patch. Their inputs stay in the cache while the panels stream past (144 rows of 2,048 bfloat16
// values take 576 KB), and this many do enough arithmetic to hide the reading of the weights once for each band.
constexpr int kBandRows = 144;

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
constexpr int round_up(int count, int unit) { return ceil_div(count, unit) * unit; }

// One float32 activation per row.
struct Buffer {
  float* data;
  size_t stride;
  float* row(int index) const { return data + index * stride; }
};

struct Span {
  int stats_start, start, stop;
};

struct Norm {
  std::vector<std::vector<Span>> spans;  // by tier
  std::vector<const float*> gains;       // by tier
  bool centred;                          // a layer norm takes the mean out
  float epsilon;
};

// Consecutive inputs of a matrix. None crosses the edge of a block, so no scale leaks from a shell into the core.
struct Group {
  int start, size;
};

// A panel is two vectors of outputs: their scales, then their weights in the order that a tile reads them.
struct Block {
  int first_tier, stop_tier, start, stop, inputs;
  float scale;
  int groups = 0, panels = 0;
  size_t panel_bytes = 0;
  char* weights = nullptr;
  const float* bias = nullptr;  // of whole panels, in the order of their lanes
  char* panel(int index) const { return weights + index * panel_bytes; }
};

// What is done with a product. The last two multiply each odd output by the SiLU or the GELU of the even one before it.
enum class Epilogue { store, add, swiglu, geglu };

constexpr bool pairs_outputs(Epilogue epilogue) { return epilogue >= Epilogue::swiglu; }

// Where outputs pair up, a panel holds the even ones in one vector and the odd in the other.
constexpr int lane_of(Epilogue epilogue, int output, int panel_outputs) {
  return pairs_outputs(epilogue) ? (output % 2 * panel_outputs + output) / 2 : output;
}

struct Matrix {
  std::vector<Block> blocks;
  std::vector<Group> groups;
  std::vector<int> groups_of_tier;
  std::vector<const float*> input_factors;  // by tier; null where the inputs are taken as they are
  Epilogue epilogue;
};

struct Heads {
  int size;     // features of a head
  int queries;  // to a KV head
  bool gated;
  bool centred;
  float epsilon;
  std::vector<int> of_tier;  // KV heads
  int record_size() const { return ((gated ? 2 : 1) * queries + 2) * size; }
};

struct Attention {
  const Heads* heads;
  const float *query_gain, *key_gain;  // null where heads are not normalised
  Buffer records, attended;
  Buffer angles;  // the rotary table: each row's cosines, then its sines
  int window;     // how many positions a query sees
  float scale;    // of the scores
  char* cache;    // this layer's part of every page
};

}  // namespace tierserve
