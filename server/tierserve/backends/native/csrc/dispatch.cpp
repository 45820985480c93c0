#include <stdexcept>

#include "kernels.h"

namespace tierserve {
namespace {

struct InstructionSet {
  const char* name;
  Kernels (*kernels)(DType);
};

std::vector<InstructionSet> supported() {
  std::vector<InstructionSet> sets;
#ifdef TIERSERVE_X86
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bf16"))
    sets.push_back({"avx512", avx512_kernels});
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back({"avx2", avx2_kernels});
#endif
  sets.push_back({"portable", portable_kernels});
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
