// Which of the instruction sets that were built this processor runs.
#include <stdexcept>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tierserve {

// CMakeLists.txt lists what it built, best first, as SET(name, its function, its test).
#define SET(name, function, test) Kernels function(DType);
#include "instruction_sets.inc"
#undef SET

namespace {

bool has_portable() { return true; }

#if defined(__x86_64__)
#define CPU __builtin_cpu_supports
[[maybe_unused]] bool has_avx2() { return CPU("avx2") && CPU("fma"); }
[[maybe_unused]] bool has_avx512_bw() { return has_avx2() && CPU("avx512bw") && CPU("avx512dq") && CPU("avx512vl"); }
[[maybe_unused]] bool has_avx512_vnni() { return has_avx512_bw() && CPU("avx512vnni"); }
[[maybe_unused]] bool has_avx512() { return has_avx512_vnni() && CPU("avx512bf16"); }
[[maybe_unused]] bool has_avx_vnni() {
  unsigned features, unused;  // Clang before 19 has no name for it
  return has_avx2() && __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features & 1 << 4;
}
#elif defined(__aarch64__)
// By its name on macOS, or its bit in a word of Linux's hardware capabilities.
bool has_feature([[maybe_unused]] const char* name, [[maybe_unused]] int word, [[maybe_unused]] int bit) {
#if defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(name, &present, &size, nullptr, 0) == 0 && present;
#elif defined(__linux__)
  return getauxval(word == 1 ? AT_HWCAP : AT_HWCAP2) >> bit & 1;
#else
  return false;
#endif
}
[[maybe_unused]] bool has_neon_dot() { return has_feature("hw.optional.arm.FEAT_DotProd", 1, 20); }
[[maybe_unused]] bool has_neon_i8mm() { return has_neon_dot() && has_feature("hw.optional.arm.FEAT_I8MM", 2, 13); }
#endif

struct InstructionSet {
  const char* name;
  Kernels (*kernels)(DType);
};

std::vector<InstructionSet> supported() {
  std::vector<InstructionSet> sets;
#define SET(name, function, test) \
  if (test()) sets.push_back({name, function});
#include "instruction_sets.inc"
#if defined(__x86_64__)
  // On Emerald Rapids the bfloat16 instruction does half the work of the float32 one in the same time.
  if (__builtin_cpu_is("intel") && sets[0].name == std::string("avx512")) std::swap(sets[0], sets[1]);
#endif
  return sets;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.emplace_back(set.name);
  return names;
}

Kernels choose_kernels(const std::string& instruction_set, DType dtype) {
  for (const InstructionSet& set : supported())
    if (instruction_set == set.name) return set.kernels(dtype);
  throw std::invalid_argument("This processor does not run " + instruction_set + ".");
}

}  // namespace tierserve
