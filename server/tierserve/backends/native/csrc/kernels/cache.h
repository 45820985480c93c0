// The KV cache. Keys and values are stored as the weights of a tile: keys with positions along the lanes, and
// values with features along them.
#pragma once

#include "../kernels.h"
#include "pack.h"

namespace tierserve {
namespace {

// One sequence's keys and values for one head of one layer.
template <class F>
struct Pages {
  char* cache;
  const int32_t* table;
  int head_size;

  size_t token_bytes() const { return head_size * sizeof(typename F::Weight); }
  // [head_size / kWordWeights][kPageTokens] words
  char* keys(size_t position) const {
    return cache + table[position / kPageTokens] * (2 * kPageTokens * token_bytes());
  }
  // [kPageTokens / kWordWeights][head_size] words
  char* values(size_t position) const { return keys(position) + kPageTokens * token_bytes(); }
};

// Normalises a query or a key if it has a gain, and rotates it.
INLINE void prepare_head(const Heads& heads, const float* x, const float* gains, int head, const float* rotation,
                         float* y) {
  if (gains) {
    normalise(x, {0, 0, heads.size}, gains + head * heads.size, heads.centred, heads.epsilon, y);
    x = y;
  }
  for (int i = 0, pairs = heads.size / 2; i < pairs; i += kLanes) {
    const int left = pairs - i;
    const Floats cos = load(rotation + i, left), sin = load(rotation + pairs + i, left);
    const Floats low = load(x + i, left), high = load(x + pairs + i, left);
    store(y + i, low * cos - high * sin, left);
    store(y + pairs + i, high * cos + low * sin, left);
  }
}

template <class F>
void store_kv(const Attention& attention, const Step& step, int row, float* scratch) {
  using Weight = typename F::Weight;
  const Heads& heads = *attention.heads;
  const Step::Token token = step.tokens[row];
  const int size = heads.size, slot = token.position % kPageTokens;
  for (int head = 0; head < heads.of_tier[step.trunk.rows[row].tier]; head++) {
    const Pages<F> pages{attention.cache, step.pages(token.run, head), size};
    const float* key = attention.records.row(row) + head * heads.record_size() + heads.queries * size;
    prepare_head(heads, key, attention.key_gain, head, attention.angles.row(token.angles), scratch);
    uint32_t* keys = reinterpret_cast<uint32_t*>(pages.keys(token.position)) + slot;
    Weight* values = reinterpret_cast<Weight*>(pages.values(token.position));
    values += slot / F::kWordWeights * size * F::kWordWeights + slot % F::kWordWeights;
    for (int i = 0; i < size; i += kLanes) {
      const int count = least(kLanes, size - i);
      // A stored value must be finite: earlier positions, and the page's next owner, multiply it by a weight of zero.
      // So a value that is not finite is stored as zero, and its key as NaN. That reaches only the queries that attend
      // to this position.
      const Floats value = load(key + size + i, count);
      const Ints finite = magnitude(value) < 3e38f;
      Weight narrowed[kLanes];
      narrow(narrowed, finite ? load(scratch + i, count) : splat(NAN));
      for (int j = 0; j < count; j += F::kWordWeights)
        keys[(i + j) / F::kWordWeights * kPageTokens] = read<uint32_t>(narrowed + j);
      narrow(narrowed, finite ? value : Floats{});
      for (int j = 0; j < count; j++) values[(i + j) * F::kWordWeights] = narrowed[j];
    }
  }
}

}  // namespace
}  // namespace tierserve
