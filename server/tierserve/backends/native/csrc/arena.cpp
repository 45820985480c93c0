#include "arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "model.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

namespace tierserve {
namespace {

// Large enough that the partly used huge pages at the two ends of a mapping do not count.
constexpr size_t kMappingBytes = size_t(256) << 20;
// Left after each allocation, for AddressSanitizer to watch.
constexpr size_t kGuardBytes = 4 * kLineBytes;

}  // namespace

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

Arena::~Arena() {
  for (const Mapping& mapping : mappings_) {
    ASAN_UNPOISON_MEMORY_REGION(mapping.start, mapping.used);
    munmap(mapping.start, mapping.bytes);
  }
}

void Arena::populate() {
#ifdef MADV_POPULATE_WRITE
  for (const Mapping& mapping : mappings_) madvise(mapping.start, mapping.used, MADV_POPULATE_WRITE);
#endif
}

char* Arena::take(size_t bytes) {
  const size_t padded = (bytes + kGuardBytes) / kLineBytes * kLineBytes;
  if (mappings_.empty() || mappings_.back().bytes - mappings_.back().used < padded) {
    const size_t size = std::max(padded, kMappingBytes);
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    // With small pages, the weight stream stalls on a TLB miss every 4 KB.
    madvise(start, size, huge_pages_ ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
    mappings_.push_back({static_cast<char*>(start), size, 0});
  }
  Mapping& mapping = mappings_.back();
  char* taken = mapping.start + mapping.used;
  mapping.used += padded;
  ASAN_POISON_MEMORY_REGION(taken + bytes, padded - bytes);
  return taken;
}

}  // namespace tierserve
