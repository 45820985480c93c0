// Compiled once for each instruction set, with its own TIERSERVE_LANES and TIERSERVE_KERNELS.
#include "attention.h"
#include "linear.h"
#include "pack.h"
#include "sample.h"

namespace tierserve {
namespace {

template <class F>
ProductKernels product_kernels() {
  return {sizeof(typename F::Input), group_bytes<F>, pack_panel<F>, stage<F>, multiply<F>};
}

template <class Cache>
Kernels table() {
  using Cached = typename Cache::Weight;
  Kernels kernels;
  kernels.panel_outputs = kPanelOutputs;
  kernels.tile_rows = kTileRows;
  kernels.cache_bytes = sizeof(Cached);
  kernels.products[int(DType::float32)] = product_kernels<Formats::Float32Format>();
  kernels.products[int(DType::bfloat16)] = product_kernels<Formats::BFloat16Format>();
  kernels.products[int(DType::int8)] = product_kernels<Formats::Int8Format>();
  kernels.products[int(DType::int4)] = product_kernels<Formats::Int4Format>();
  kernels.pack_embedding = pack_embedding<Cached>;
  kernels.embed = embed<Cached>;
  kernels.add_norm = add_norm;
  kernels.store_kv = store_kv<Cache>;
  kernels.attend = attend<Cache>;
  kernels.attention_scratch = attention_scratch;
  kernels.sample = sample;
  return kernels;
}

}  // namespace

Kernels TIERSERVE_KERNELS(DType dtype) {
  return dtype == DType::float32 ? table<Formats::Float32Format>() : table<Formats::BFloat16Format>();
}

}  // namespace tierserve
