// Compiled once for each instruction set, with its own TIERSERVE_LANES and TIERSERVE_KERNELS.
#include "attention.h"
#include "linear.h"
#include "pack.h"
#include "sample.h"

namespace tierserve {
namespace {

template <class Weights, class Cache>
Kernels table() {
  using Cached = typename Cache::Weight;
  Kernels kernels;
  kernels.panel_outputs = kPanelOutputs;
  kernels.tile_rows = kTileRows;
  kernels.depth = Weights::kDepth;
  kernels.input_bytes = sizeof(typename Weights::Input);
  kernels.cache_bytes = sizeof(Cached);
  kernels.pack_panel = pack_panel<Weights>;
  kernels.pack_embedding = pack_embedding<Cached>;
  kernels.embed = embed<Cached>;
  kernels.add_norm = add_norm;
  kernels.stage = stage<Weights>;
  kernels.multiply = multiply<Weights>;
  kernels.store_kv = store_kv<Cache>;
  kernels.attend = attend<Cache>;
  kernels.attention_scratch = attention_scratch;
  kernels.sample = sample;
  return kernels;
}

}  // namespace

Kernels TIERSERVE_KERNELS(DType dtype) {
  if (dtype == DType::float32) return table<Float32Format, Float32Format>();
  if (dtype == DType::bfloat16) return table<BFloat16Format, BFloat16Format>();
  return table<Int8Format, BFloat16Format>();
}

}  // namespace tierserve
