// The half of Program that runs for every step.
#include <algorithm>

#include "program.h"

namespace tierserve {
namespace {

// A row is normalised or stored in less time than it takes to hand a task to another thread.
constexpr int kRowsPerTask = 4;

const char* weights_of(const Patch& patch) { return patch.block->panel(patch.panel); }

}  // namespace

void Program::forward(const Batch& batch) {
  std::lock_guard lock(workspace_.running);
  step_.lay_out(batch, limits_, heads_, kernels_.tile_rows);
  reserve_scratch(kernels_.attention_scratch(heads_.size, step_.context));
  for (Product& product : products_) product.plan();
  for (const auto& operation : operations_) operation();
}

void Program::sample(const float* logits, size_t stride, int ids, const std::vector<Draw>& draws, int64_t* sampled) {
  std::lock_guard lock(workspace_.running);
  reserve_scratch(size_t(3) * round_up(ids, kGroupInputs));
  pool_.run(int(draws.size()), [&](Task task) {
    sampled[task.index] =
        kernels_.sample(logits + task.index * stride, ids, draws[task.index], scratch_.row(task.thread));
  });
}

// The arena never frees. Growing by doubling keeps the abandoned buffers smaller in all than the one in use.
void Program::reserve_scratch(size_t floats) {
  if (floats <= scratch_.stride) return;
  const size_t stride = round_up(int(std::max(floats, 2 * scratch_.stride)), kGroupInputs);
  scratch_ = {arena_.allocate<float>(stride * pool_.threads()), stride};
}

char* Program::embedding(int id) const { return embedding_ + size_t(id) * widths_.back() * kernels_.cache_bytes; }

template <class Body>
void Program::for_rows(int rows, const Body& body) {
  pool_.run(ceil_div(rows, kRowsPerTask), [&](Task task) {
    const int first = task.index * kRowsPerTask;
    for (int row = first; row < std::min(first + kRowsPerTask, rows); row++) body(row, scratch_.row(task.thread));
  });
}

void Program::run_embed(Buffer y, float scale) {
  for_rows(int(step_.tokens.size()), [&](int row, float*) {
    kernels_.embed(embedding(step_.tokens[row].id), widths_[step_.trunk.rows[row].tier], scale, y.row(row));
  });
}

void Program::run_add_norm(const Norm& norm, Buffer x, Buffer y) {
  for_rows(int(step_.tokens.size()),
           [&](int row, float*) { kernels_.add_norm(norm, step_.trunk.rows[row].tier, x.row(row), y.row(row)); });
}

void Program::run_product(const Product& product) {
  const std::vector<Staircase::Row>& rows = product.staircase->rows;
  const Operand operand{operand_.values, operand_.scales, int(rows.size())};
  for_rows(operand.rows, [&](int row, float* scratch) {
    const float* x = product.x.row(rows[row].source);
    product.kernels.stage(product.matrix, product.norm, rows[row].tier, x, operand, row, scratch);
  });
  pool_.run(product.patches(), [&](Task task) {
    const Patch patch = product.patch(task.index);
    Patch upcoming = patch;
    if (task.upcoming >= 0) {
      upcoming = product.patch(task.upcoming);
    } else if (const Product* next = product.next) {
      const int first = pool_.first_task(next->patches(), task.thread);
      if (first < next->patches()) upcoming = next->patch(first);
    }
    product.kernels.multiply(product.matrix, patch, operand, product.y, weights_of(upcoming));
  });
}

void Program::run_attention(const Attention& attention) {
  for_rows(int(step_.tokens.size()),
           [&](int row, float* scratch) { kernels_.store_kv(attention, step_, row, scratch); });
  pool_.run(int(step_.queries.size()), [&](Task task) {
    const Queries& upcoming = step_.queries[task.upcoming < 0 ? task.index : task.upcoming];
    kernels_.attend(attention, step_, step_.queries[task.index], upcoming, scratch_.row(task.thread));
  });
}

}  // namespace tierserve
