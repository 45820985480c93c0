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

#define DEFINE_LOOP(name, instruction)                                                 \
  static void name(void) {                                                             \
    uint64_t __attribute__((vector_size(VECTOR))) zero = {0}, sums[CHAINS] = {0};      \
    for (int round = 0; round < ROUNDS; round++)                                       \
      _Pragma("GCC unroll 16") for (int chain = 0; chain < CHAINS; chain++)            \
          __asm__ volatile(instruction " %1, %1, %0" : "+v"(sums[chain]) : "v"(zero)); \
  }

// `operations` are those of one instruction, with a multiply-add as two.
static inline double peak(void (*loop)(void), double operations) {
  return best_rate(loop, operations * ROUNDS * CHAINS * omp_get_max_threads());
}

// Without VNNI, a product of bytes takes two multiplications, vpmaddubsw and vpmaddwd. int4 needs only the first.
#if defined(__AVX512BW__) || (defined(__AVX2__) && defined(__FMA__))
#ifdef __AVX512BW__
#define VECTOR 64
#else
#define VECTOR 32
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define VNNI
#endif

DEFINE_LOOP(floats, "vfmadd231ps")
#ifdef __AVX512BF16__
DEFINE_LOOP(halves, "vdpbf16ps")
#endif
#if defined(__AVX512VNNI__)
DEFINE_LOOP(bytes, "vpdpbusd")
#elif defined(__AVXVNNI__)
DEFINE_LOOP(bytes, "%{vex%} vpdpbusd")
#else
DEFINE_LOOP(bytes, "vpmaddubsw")
#endif

static void print_peaks(void) {
  const double widened = peak(floats, VECTOR / 2), int4 = peak(bytes, 2 * VECTOR);
  double bfloat16 = widened, int8 = int4 / 2;
#ifdef __AVX512BF16__
  const double paired = peak(halves, VECTOR);
  if (paired > widened) bfloat16 = paired;
#endif
#ifdef VNNI
  int8 = int4;
#endif
  printf(", \"float32\": %.0f, \"bfloat16\": %.0f, \"int8\": %.0f, \"int4\": %.0f", widened, bfloat16, int8, int4);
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
