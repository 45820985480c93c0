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
      : pool(threads), kv_bytes_(kv_bytes), kv_(kv_arena_.allocate<char>(kv_bytes + kSlackBytes)) {}

  char* kv() const { return kv_; }
  size_t kv_bytes() const { return kv_bytes_; }

  // The same slot gives the same memory, unless it has to grow, so the largest program must be recorded first.
  float* activation(size_t slot, size_t floats) {
    if (slot >= activations_.size()) activations_.resize(slot + 1);
    if (activations_[slot].floats < floats) activations_[slot] = {arena_.allocate<float>(floats), floats};
    return activations_[slot].data;
  }

  // Faults in the activations. The KV pool's memory is taken only as it is written.
  void claim_memory() { arena_.populate(); }

  Pool pool;
  std::mutex running;  // the GIL is released, so two Python threads could call at once

 private:
  // Attention may read four vectors past the values of the last page, each a line at most.
  static constexpr size_t kSlackBytes = 4 * kLineBytes;

  struct Activation {
    float* data = nullptr;
    size_t floats = 0;
  };

  Arena arena_;
  Arena kv_arena_{false};  // no huge pages: a first token would wait for one to be zeroed in every layer
  const size_t kv_bytes_;
  char* const kv_;
  std::vector<Activation> activations_;
};

}  // namespace tierserve
