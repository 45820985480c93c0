// Attention for one tile of queries: all their scores, a softmax for each, and the mix of values.
//
// An online softmax would round differently depending on how a prompt was chunked. So whole rows of scores are kept,
// and a tile's rows fit in L2 up to a context of about 10,000. "Shares" are the unnormalised attention weights.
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

// A few rows take more vectors of outputs at once, or each sum would wait for the one before it.
constexpr int kMostColumns = 4;
constexpr int columns_for(int rows) { return (rows + 1) * kMostColumns < 2 * kTileRows + 2 ? kMostColumns : 2; }

// The scratch holds one head, then the tile's queries, scores and shares. The mixed values overwrite the queries.
inline size_t attention_scratch(int head_size, int context) {
  return (kTileRows + 1) * size_t(round_up(head_size, kGroupInputs)) + 2 * kTileRows * score_stride(context);
}

// What a thread reads, in order, by halves of pages: a tile's keys, its values, and the upcoming tile's keys.
template <class F>
struct Reading {
  static constexpr int kHalvesAhead = 4;  // like kPrefetchBytes, for heads of 64

  Pages<F> own, upcoming;
  int pages, upcoming_pages;

  INLINE const char* half(int index) const {
    if (index < pages) return own.keys(index * kPageTokens);
    if (index < 2 * pages) return own.values((index - pages) * kPageTokens);
    return upcoming.keys(least(index - 2 * pages, upcoming_pages - 1) * kPageTokens);
  }

  INLINE const char* ahead_of(int index) const { return half(index + least(kHalvesAhead, pages)); }
};

// Reads a half page, and prefetches the same offset of a later one.
template <int columns>
struct PageCursor {
  const char *at[columns], *ahead[columns];
  size_t pace, offset = 0;

  INLINE Words word(int index, int column) const { return read<Words>(at[column] + offset + index * pace); }

  INLINE void advance(int words) {
    UNROLL for (int column = 0; column < columns; column += kLineBytes / sizeof(Words))
        prefetch(ahead[column] + offset);
    offset += words * pace;
  }
};

template <class F, int rows>
__attribute__((noinline)) void score(const typename F::Input* queries, const Reading<F>& reading, int context,
                                     float* scores) {
  constexpr int columns = columns_for(rows);
  const int size = reading.own.head_size;
  for (int first = 0; first < context; first += columns * kLanes) {
    PageCursor<columns> keys{{}, {}, kPageTokens * sizeof(uint32_t)};
    UNROLL for (int column = 0; column < columns; column++) {
      const unsigned position = first + column * kLanes, page = least(position / kPageTokens, reading.pages - 1);
      keys.at[column] = reading.half(page) + position % kPageTokens * sizeof(uint32_t);
      keys.ahead[column] = reading.ahead_of(page) + position % kPageTokens * sizeof(uint32_t);
    }
    Tile<F, rows, columns> tile;
    for (int i = 0; i < size; i += kGroupInputs)
      tile.accumulate(queries + staged(0, i), least(kGroupInputs, size - i), keys);
    tile.spill(scores + first, score_stride(context));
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

// Takes a few pages through all the features before the next few, so that memory is read in order.
template <class F, int rows>
__attribute__((noinline)) void mix(const typename F::Input* shares, const Reading<F>& reading, float* mixed,
                                   size_t stride) {
  constexpr int columns = columns_for(rows), pages_at_once = kGroupInputs / kPageTokens;
  const int size = reading.own.head_size;
  for (int first = 0; first < reading.pages; first += pages_at_once)
    for (int feature = 0; feature < size; feature += columns * kLanes) {
      Tile<F, rows, columns> tile;
      if (first > 0) tile.fill(mixed + feature, stride);
      for (int page = first; page < least(first + pages_at_once, reading.pages); page++) {
        const char *at = reading.half(reading.pages + page), *ahead = reading.ahead_of(reading.pages + page);
        PageCursor<columns> values{{}, {}, size * sizeof(uint32_t), feature * sizeof(uint32_t)};
        UNROLL for (int column = 0; column < columns; column++) {
          values.at[column] = at + column * sizeof(Words);
          values.ahead[column] = ahead + column * sizeof(Words);
        }
        tile.accumulate(shares + staged(0, page * kPageTokens), kPageTokens, values);
      }
      tile.spill(mixed + feature, stride);
    }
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
  const Reading<F> reading{{attention.cache, tile.pages + skipped_of(tile), size},
                           {attention.cache, upcoming.pages + skipped_of(upcoming), size},
                           ceil_div(context, kPageTokens),
                           ceil_div(seen_by(upcoming, upcoming.count - 1), kPageTokens)};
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

  with_rows(tile.count, [&](auto height) { score<F, height()>(queries, reading, context, scores); });
  for (int row = 0; row < tile.count; row++)
    rows[row].total = softmax(scores + row * score_stride(context), rows[row].seen - attention.window, rows[row].seen,
                              context, kLog2E * attention.scale, shares, row);

  float* mixed = scratch + padded;
  with_rows(tile.count, [&](auto height) { mix<F, height()>(shares, reading, mixed, padded); });
  for (int row = 0; row < tile.count; row++)
    for (int i = 0; i < size; i += kLanes) {
      Floats y = load(mixed + row * padded + i) * (1 / rows[row].total);
      if (rows[row].gate) y *= sigmoid(load(rows[row].gate + i, size - i));
      store(rows[row].y + i, y, size - i);
    }
}

}  // namespace
}  // namespace tierserve
