// The kernels of one instruction set. Each does one task on one thread, and allocates nothing.
#pragma once

#include <string>

#include "model.h"
#include "step.h"

namespace tierserve {

// A product's inputs, converted for the tile, as [group][row][kGroupInputs]: a tile finds its rows at fixed
// offsets from one pointer, whichever row it starts at.
struct Operand {
  struct Scale {
    float step;    // the value of one integer unit
    int32_t bias;  // what the integer sum starts from
  };
  char* values;
  Scale* scales;  // [group][row]
  int rows;
};

// Some rows times one panel.
struct Patch {
  const Block* block;
  int panel, first_row, rows;
};

// The sampling parameters of one output, from batch.py's SamplingBatch.
struct Draw {
  float temperature, top_p, min_p;
  int top_k;
  uint64_t key;
};

// For one type of weight.
struct ProductKernels {
  int input_bytes;                    // of a value in an Operand
  size_t (*group_bytes)(int inputs);  // in a panel

  // `weights` is the panel's rows of the block, row-major.
  void (*pack_panel)(const Matrix&, const Block&, int panel, const float* weights);
  // Normalises a row if there is a norm, and puts it in the operand. Scratch: the row.
  void (*stage)(const Matrix&, const Norm*, int tier, const float* x, const Operand&, int row, float* scratch);
  // `upcoming` is the panel to prefetch.
  void (*multiply)(const Matrix&, const Patch&, const Operand&, const Buffer& y, const char* upcoming);
};

struct Kernels {
  int panel_outputs, tile_rows;
  int cache_bytes;             // of a value in the KV cache or the embedding
  ProductKernels products[4];  // by DType

  void (*pack_embedding)(const float* values, int count, char* packed);
  void (*embed)(const char* packed, int count, float scale, float* values);
  // y += norm(x), which overwrites x.
  void (*add_norm)(const Norm&, int tier, float* x, float* y);

  // Both need attention_scratch() floats. `upcoming` is the tile whose keys to prefetch.
  void (*store_kv)(const Attention&, const Step&, int row, float* scratch);
  void (*attend)(const Attention&, const Step&, const Queries&, const Queries& upcoming, float* scratch);
  size_t (*attention_scratch)(int head_size, int context);

  // Scratch: three times `ids`, rounded up to whole groups.
  int (*sample)(const float* logits, int ids, const Draw&, float* scratch);
};

// The instruction sets that this processor runs, best first.
std::vector<std::string> instruction_sets();
// The DType is the model's, and decides the type of the KV cache and the embedding. Each product has its own.
Kernels choose_kernels(const std::string& instruction_set, DType);

}  // namespace tierserve
