// Holds every instruction set of this processor to a slow, obvious layer. It needs no Python, so it runs under qemu.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "program.h"

using namespace tierserve;
using Vector = std::vector<float>;

namespace {

// They fit no vector, panel or group. The two queries share one KV head.
constexpr int kWidth = 203, kHidden = 541, kHead = 74, kQueries = 2, kIds = 99, kTokens = 99, kPages = 7;
constexpr float kScale = 0.1f;

std::mt19937 generator;

// Every group has the level -8, so even int4 holds these exactly.
Vector random_weights(int outputs, int inputs) {
  Vector weights(outputs * inputs);
  for (size_t i = 0; i < weights.size(); i++)
    weights[i] = (i % inputs % kGroupInputs ? int(generator() % 15) - 7 : -8) / 64.f;
  return weights;
}

const Vector embedding = random_weights(kIds, kWidth), qkv = random_weights((kQueries + 2) * kHead, kWidth),
             out = random_weights(kWidth, kQueries* kHead), up = random_weights(2 * kHidden, kWidth),
             down = random_weights(kWidth, kHidden), readout = random_weights(kIds, kWidth);

float dot(const float* a, const float* b, size_t count) { return std::inner_product(a, a + count, b, 0.0); }

Vector times(const Vector& weights, const Vector& x) {
  Vector y(weights.size() / x.size());
  for (size_t i = 0; i < y.size(); i++) y[i] = dot(&weights[i * x.size()], x.data(), x.size());
  return y;
}

Vector normalised(Vector x) {
  const float size = std::sqrt(dot(x.data(), x.data(), x.size()) / x.size());
  for (float& value : x) value /= size;
  return x;
}

void add(Vector& x, const Vector& y) { std::transform(x.begin(), x.end(), y.begin(), x.begin(), std::plus()); }

// Token i has the id i. Nothing rotates.
Vector slow_logits() {
  Vector logits;
  std::vector<Vector> records;
  for (int token = 0; token < kTokens; token++) {
    Vector x(&embedding[token * kWidth], &embedding[token * kWidth] + kWidth), attended(kQueries * kHead);
    records.push_back(times(qkv, normalised(x)));
    for (int query = 0; query < kQueries; query++) {
      float total = 0;
      for (const Vector& seen : records) {
        const float share = std::exp(kScale * dot(&records.back()[query * kHead], &seen[kQueries * kHead], kHead));
        for (int i = 0; i < kHead; i++) attended[query * kHead + i] += share * seen[(kQueries + 1) * kHead + i];
        total += share;
      }
      for (int i = 0; i < kHead; i++) attended[query * kHead + i] /= total;
    }
    add(x, times(out, attended));
    Vector pairs = times(up, normalised(x)), hidden(kHidden);
    for (int i = 0; i < kHidden; i++) hidden[i] = pairs[2 * i] / (1 + std::exp(-pairs[2 * i])) * pairs[2 * i + 1];
    add(x, times(down, hidden));
    for (float logit : times(readout, normalised(x))) logits.push_back(logit);
  }
  return logits;
}

// The first step has `rows` rows, and each later one has one more.
Vector fast_logits(const std::string& set, DType dtype, int threads, int rows) {
  Workspace workspace(threads, kPages * 2 * kPageTokens * kHead * sizeof(float));
  const Limits limits{kIds, kPages, kTokens, kTokens, kTokens};
  Program program(choose_kernels(set, dtype), workspace, limits, {kWidth}, {kHead, kQueries, false, false, 0, {1}});
  const Norm* norm = &program.norm({{{0, 0, kWidth}}}, {Vector(kWidth, 1)});
  const auto linear = [&](const Vector& weights, int inputs, Epilogue epilogue, const Norm* by, Buffer x, Buffer y) {
    const int outputs = int(weights.size()) / inputs;
    const Product& product = program.linear({{0, 1, 0, outputs, inputs, 1}}, dtype, epilogue, by, x, y);
    program.load_block(product, 0, 0, weights.data(), outputs, inputs);
  };
  Vector angles(kTokens * kHead);
  for (size_t i = 0; i < angles.size(); i++) angles[i] = i % kHead < kHead / 2;
  const Buffer x = program.buffer(kWidth), records = program.buffer((kQueries + 2) * kHead),
               attended = program.buffer(kQueries * kHead), hidden = program.buffer(kHidden);
  program.embed(x, 1);
  program.load_embedding(0, embedding.data(), kIds, kWidth);
  linear(qkv, kWidth, Epilogue::store, norm, x, records);
  program.attend(0, records, attended, program.rotary_table(angles.data(), kTokens, kHead), kTokens, kScale, {}, {});
  linear(out, kQueries * kHead, Epilogue::add, nullptr, attended, x);
  linear(up, kWidth, Epilogue::swiglu, norm, x, hidden);
  linear(down, kHidden, Epilogue::add, nullptr, hidden, x);
  program.load_block(program.readout({{0, 1, 0, kIds, kWidth, 1}}, dtype, norm, x), 0, 0, readout.data(), kIds, kWidth);

  Vector logits;
  int32_t zeros[kTokens] = {}, counting[kTokens];
  std::iota(counting, counting + kTokens, 0);
  for (int start = 0; start < kTokens; start += rows++) {
    rows = std::min(rows, kTokens - start);
    program.forward({{zeros, 1}, {&start, 1}, {&start, 1}, {&rows, 1}, {counting + start, rows}, {counting, rows},
                     {zeros, rows}, counting, 1, kPages});
    logits.insert(logits.end(), program.logits(), program.logits() + rows * kIds);
  }
  return logits;
}

}  // namespace

int main() {
  const Vector wanted = slow_logits();
  const char* names[] = {"float32", "bfloat16", "int8", "int4"};
  const float tolerances[] = {1e-5, 0.015, 0.04, 0.04};  // those of test_forward.py
  bool passed = true;
  for (const std::string& set : instruction_sets())
    for (int dtype = 0; dtype < 4; dtype++) {
      Vector found = fast_logits(set, DType(dtype), 1, kTokens);
      const bool steady = found == fast_logits(set, DType(dtype), 2, 1);
      std::transform(found.begin(), found.end(), wanted.begin(), found.begin(), std::minus());
      const size_t count = wanted.size();
      const float error = std::sqrt(dot(found.data(), found.data(), count) / dot(wanted.data(), wanted.data(), count));
      std::printf("%s %s: error %.1e, %s\n", set.c_str(), names[dtype], error,
                  steady ? "the same bits in any batch" : "BITS DEPEND ON THE BATCH");
      passed &= steady && error < tolerances[dtype];
    }
  return !passed;
}
