// What the programs of a ladder share: the threads, the KV pool and the activations. One program runs at a time.
#pragma once

#include <mutex>
#include <vector>

#include "arena.h"
#include "pool.h"

namespace tierserve {

class Workspace {
 public:
  Workspace(int threads, size_t kv_bytes)
      : pool(threads), kv_bytes_(kv_bytes), kv_(arena_.allocate<char>(kv_bytes + kSlackBytes)) {}

  char* kv() const { return kv_; }
  size_t kv_bytes() const { return kv_bytes_; }

  // The same slot gives the same memory, unless it has to grow: so record the largest program first.
  float* activation(size_t slot, size_t floats) {
    if (slot >= activations_.size()) activations_.resize(slot + 1);
    if (activations_[slot].floats < floats) activations_[slot] = {arena_.allocate<float>(floats), floats};
    return activations_[slot].data;
  }

  // Comes after every program has loaded, so that the KV pool and the loading's copies are never held together.
  void claim_memory() { arena_.populate(); }

  Pool pool;
  std::mutex running;  // the GIL is released, so two Python threads could call at once

 private:
  // Attention may read one panel past the values of the last page. A panel is two vectors, each a line at most.
  static constexpr size_t kSlackBytes = 2 * kLineBytes;

  struct Activation {
    float* data = nullptr;
    size_t floats = 0;
  };

  Arena arena_;
  const size_t kv_bytes_;
  char* const kv_;
  std::vector<Activation> activations_;
};

}  // namespace tierserve
