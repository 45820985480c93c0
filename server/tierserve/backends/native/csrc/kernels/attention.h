// Attention for one tile of queries: all their scores, a softmax for each, and the mix of values.
//
// A running softmax would round by where a prompt was cut into chunks. Whole rows of scores do not, and a
// tile's rows fit in L2 up to a context of about 10,000.
#pragma once

#include "cache.h"

namespace tierserve {
namespace {

// Queries and shares are held like an Operand of kTileRows rows.
INLINE size_t staged(size_t row, size_t index) {
  return (index / kGroupInputs * kTileRows + row) * kGroupInputs + index % kGroupInputs;
}

// A line more than is needed, so that the rows fall into different sets of the cache.
inline size_t score_stride(int context) { return round_up(context, kGroupInputs) + kLineBytes / sizeof(float); }

// One head, then the tile's queries, scores and shares.
inline size_t attention_scratch(int head_size, int context) {
  return (kTileRows + 1) * size_t(round_up(head_size, kGroupInputs)) + 2 * kTileRows * score_stride(context);
}

// Prefetches the values of the positions that it scores.
template <class F, int rows>
__attribute__((noinline)) void score(const typename F::Input* queries, Pages<F> pages, int context, float* scores) {
  const auto keys = [&](int at) { return pages.keys(at) + at % kPageTokens * sizeof(uint32_t); };
  const auto values = [&](int at) { return pages.values(at) + at % kPageTokens * pages.token_bytes(); };
  for (int left = 0; left < context; left += kPanelOutputs) {
    const int right = left + kLanes < context ? left + kLanes : left;
    Cursor weights{keys(left), keys(right), kPageTokens * sizeof(uint32_t)};
    Cursor ahead{values(left), values(right), sizeof(Words)};
    Tile<F, rows> tile;
    for (int i = 0; i < pages.head_size; i += kGroupInputs)
      tile.accumulate(queries + staged(0, i), least(kGroupInputs, pages.head_size - i), weights,
                      [&] { ahead.prefetch(); });
    tile.spill(scores + left, score_stride(context));
  }
}

// Writes the row's shares, unnormalised, to the end of the context's last page. They are zero before `hidden` and from
// `seen` on. Gives their sum, in which a position has the same lane wherever the tile's first page is.
template <class Input>
INLINE float softmax(float* scores, int hidden, int seen, int context, float scale, Input* shares, int row) {
  for (int i = 0; i < hidden; i++) scores[i] = -INFINITY;
  const int last = (seen - 1) / kLanes * kLanes;
  store(scores + last, lane_indices() < seen - last ? load(scores + last) : splat(-INFINITY));
  Floats largest = splat(-INFINITY), total{};
  for (int i = 0; i < seen; i += kLanes) largest = larger(load(scores + i), largest);
  const float top = max_of(largest);
  for (int i = 0; i < seen; i += kLanes) {
    const Floats share = exp2((load(scores + i) - top) * scale);
    narrow(shares + staged(row, i), share);
    total += share;
  }
  for (int i = last + kLanes; i < round_up(context, kPageTokens); i += kLanes)
    narrow(shares + staged(row, i), Floats{});
  return sum_of(total);
}

// Mixes one panel of features, and prefetches a like part of the upcoming keys.
template <class F, int rows>
__attribute__((noinline)) void mix(const typename F::Input* shares, Pages<F> pages, int context, int feature,
                                   Pages<F> upcoming, int upcoming_context, float* mixed) {
  constexpr size_t feature_bytes = kPageTokens * sizeof(typename F::Weight);
  Tile<F, rows> tile;
  for (int position = 0; position < context; position += kPageTokens) {
    const char* values = pages.values(position) + feature * sizeof(uint32_t);
    const char* keys = upcoming.keys(least(position, upcoming_context - 1)) + feature * feature_bytes;
    Cursor weights{values, values + sizeof(Words), pages.head_size * sizeof(uint32_t)};
    Cursor ahead{keys, keys + kLanes * feature_bytes, sizeof(Words)};
    tile.accumulate(shares + staged(0, position), kPageTokens, weights, [&] { ahead.prefetch(); });
  }
  tile.spill(mixed, kPanelOutputs);
}

template <class F>
void attend(const Attention& attention, const Step& step, const Queries& tile, const Queries& upcoming,
            float* scratch) {
  using Input = typename F::Input;
  const Heads& heads = *attention.heads;
  // Pages that end before the window of a tile's first query are never read, and positions count from the next.
  const auto skipped_of = [&](const Queries& of) {
    const int hidden = of.first_position + of.first / heads.queries + 1 - attention.window;
    return hidden > 0 ? hidden / kPageTokens : 0;
  };
  const auto seen_by = [&](const Queries& of, int row) {
    return of.first_position + (of.first + row) / heads.queries + 1 - skipped_of(of) * kPageTokens;
  };
  const int size = heads.size, padded = round_up(size, kGroupInputs), context = seen_by(tile, tile.count - 1);
  const int upcoming_context = seen_by(upcoming, upcoming.count - 1);
  const Pages<F> pages{attention.cache, tile.pages + skipped_of(tile), size};
  const Pages<F> upcoming_pages{attention.cache, upcoming.pages + skipped_of(upcoming), size};
  Input* queries = reinterpret_cast<Input*>(scratch + padded);
  float* scores = scratch + (kTileRows + 1) * padded;
  Input* shares = reinterpret_cast<Input*>(scores + kTileRows * score_stride(context));

  struct {
    const float* gate;
    float* y;
    int seen;
    float total;
  } rows[kTileRows];
  for (int row = 0; row < tile.count; row++) {
    const int offset = (tile.first + row) / heads.queries, member = (tile.first + row) % heads.queries;
    const int source = tile.first_row + offset, head = tile.kv_head * heads.queries + member;
    const float* query = attention.records.row(source) + tile.kv_head * heads.record_size() + member * size;
    rows[row] = {heads.gated ? query + (heads.queries + 2) * size : nullptr,
                 attention.attended.row(source) + head * size, seen_by(tile, row), 0};
    prepare_head(heads, query, attention.query_gain, head, attention.angles.row(step.tokens[source].angles), scratch);
    for (int i = 0; i < size; i += kLanes) narrow(queries + staged(row, i), load(scratch + i, size - i));
  }

  with_rows(tile.count, [&](auto height) { score<F, height()>(queries, pages, context, scores); });
  for (int row = 0; row < tile.count; row++)
    rows[row].total = softmax(scores + row * score_stride(context), rows[row].seen - attention.window, rows[row].seen,
                              context, kLog2E * attention.scale, shares, row);

  for (int feature = 0; feature < size; feature += kPanelOutputs) {
    alignas(kLineBytes) float mixed[kTileRows][kPanelOutputs];
    with_rows(tile.count, [&](auto height) {
      mix<F, height()>(shares, pages, context, feature, upcoming_pages, upcoming_context, mixed[0]);
    });
    for (int row = 0; row < tile.count; row++)
      for (int i = feature; i < least(size, feature + kPanelOutputs); i += kLanes) {
        Floats y = load(mixed[row] + i - feature) * (1 / rows[row].total);
        if (rows[row].gate) y *= sigmoid(load(rows[row].gate + i, size - i));
        store(rows[row].y + i, y, size - i);
      }
  }
}

}  // namespace
}  // namespace tierserve
