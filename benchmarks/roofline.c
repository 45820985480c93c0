// The machine's limits for inference, as JSON: the rate at which it reads memory, and its peak multiply-add rates.
// roofline.py builds and runs it. Each figure is the best of several passes on all OpenMP threads.
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
  PASSES = 7,
  STREAMS = 4,       // read at once by each thread
  LINES_AHEAD = 64,  // of the prefetch
  CHAINS = 14,       // independent sums: enough to hide an instruction's latency, and few enough for AVX2's registers
  ROUNDS = 10000000,
};

typedef uint64_t line __attribute__((vector_size(64)));

static const size_t BYTES = (size_t)1 << 30;  // far more than any cache
static line *memory;
static volatile uint64_t sink;

static void read_memory(void) {
  const size_t run = BYTES / sizeof(line) / omp_get_num_threads() / STREAMS;
  const line *mine = memory + run * STREAMS * omp_get_thread_num();
  line sum = {0};
  for (size_t i = 0; i < run; i++)
    for (int stream = 0; stream < STREAMS; stream++) {
      __builtin_prefetch(mine + stream * run + i + LINES_AHEAD);
      sum += mine[stream * run + i];
    }
  for (int lane = 0; lane < 8; lane++) sink += sum[lane];
}

// Billions a second, where all threads together do `amount` in one pass of `work`.
static double best_rate(void (*work)(void), double amount) {
  double best = 0;
  for (int pass = 0; pass < PASSES; pass++) {
    const double start = omp_get_wtime();
#pragma omp parallel
    work();
    const double rate = amount / (omp_get_wtime() - start) / 1e9;
    if (rate > best) best = rate;
  }
  return best;
}

#define DEFINE_LOOP(instruction, bytes)                                                 \
  static void instruction(void) {                                                       \
    uint64_t __attribute__((vector_size(bytes))) zero = {0}, sums[CHAINS] = {0};        \
    for (int round = 0; round < ROUNDS; round++)                                        \
      _Pragma("GCC unroll 16") for (int chain = 0; chain < CHAINS; chain++)             \
          __asm__ volatile(#instruction " %1, %1, %0" : "+v"(sums[chain]) : "v"(zero)); \
  }

// `operations` are those of one instruction, with a multiply-add as two.
static inline void print_peak(const char *dtype, void (*loop)(void), double operations) {
  printf(", \"%s\": %.0f", dtype, best_rate(loop, operations * ROUNDS * CHAINS * omp_get_max_threads()));
}

#if defined(__AVX512BF16__) && defined(__AVX512VNNI__)
DEFINE_LOOP(vfmadd231ps, 64)
DEFINE_LOOP(vdpbf16ps, 64)
DEFINE_LOOP(vpdpbusd, 64)

static void print_peaks(void) {
  print_peak("float32", vfmadd231ps, 32);
  print_peak("bfloat16", vdpbf16ps, 64);
  print_peak("int8", vpdpbusd, 128);
}
#elif defined(__AVX2__) && defined(__FMA__)
DEFINE_LOOP(vfmadd231ps, 32)
DEFINE_LOOP(vpmaddwd, 32)

// With no exact product of the narrow types, both widen.
static void print_peaks(void) {
  print_peak("float32", vfmadd231ps, 16);
  print_peak("bfloat16", vfmadd231ps, 16);
  print_peak("int8", vpmaddwd, 32);
}
#else
static void print_peaks(void) {}
#endif

int main(void) {
  memory = aligned_alloc(1 << 21, BYTES);
#ifdef MADV_HUGEPAGE
  madvise(memory, BYTES, MADV_HUGEPAGE);
#endif
  memset(memory, 1, BYTES);
  printf("{\"read\": %.1f", best_rate(read_memory, BYTES));
  print_peaks();
  puts("}");
}
