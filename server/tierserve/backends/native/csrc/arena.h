// Zeroed, line-aligned memory that lives as long as its arena, by default in huge pages where the system has them.
#pragma once

#include <cstddef>
#include <vector>

namespace tierserve {

// Gives the heap's free pages back to the system. glibc keeps those between live allocations, and the copies made
// while 2 GB of weights load would stay resident as 750 MB of holes.
void trim_heap();

class Arena {
 public:
  explicit Arena(bool huge_pages = true) : huge_pages_(huge_pages) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  template <class T>
  T* allocate(size_t count) {
    return reinterpret_cast<T*>(take(count * sizeof(T)));
  }

  // Faults in all that was allocated, so that no step stalls on the first touch of a huge page.
  void populate();

 private:
  struct Mapping {
    char* start;
    size_t bytes, used;
  };

  char* take(size_t bytes);

  const bool huge_pages_;
  std::vector<Mapping> mappings_;
};

}  // namespace tierserve
