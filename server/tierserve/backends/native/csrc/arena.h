// Zeroed, line-aligned memory that lives as long as its arena, and costs nothing until it is touched.
#pragma once

#include <cstddef>
#include <vector>

namespace tierserve {

class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  template <class T>
  T* allocate(size_t count) {
    return reinterpret_cast<T*>(take(count * sizeof(T)));
  }

 private:
  struct Mapping {
    char* start;
    size_t bytes, used;
  };

  char* take(size_t bytes);

  std::vector<Mapping> mappings_;
};

}  // namespace tierserve
