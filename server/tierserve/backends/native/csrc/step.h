// One step's batch, checked and laid out for the kernels.
#pragma once

#include "model.h"

namespace tierserve {

struct IntSpan {
  const int32_t* data;
  int size;
  int operator[](int index) const { return data[index]; }
};

// The arrays of batch.py's Batch.
struct Batch {
  IntSpan tiers, starts, angle_starts, lengths, tokens, output_rows, output_tiers;
  const int32_t* pages;  // [runs, kv_heads, blocks]
  int kv_heads, blocks;
};

struct Limits {
  int vocabulary, pages, rows, outputs;
  int angles;  // rows of a rotary table
};

// Rows sorted by tier, widest first: those of tiers [a, b) are [stairs[b], stairs[a]).
struct Staircase {
  struct Row {
    int source, tier;
  };
  std::vector<Row> rows;
  std::vector<int> stairs;
};

// A tile of one run's queries to one KV head, counted through the heads of a row and then through the rows.
struct Queries {
  const int32_t* pages;
  int first_row, first_position, kv_head, first, count;
};

struct Step {
  struct Token {
    int id, run, position, angles;
  };

  Batch batch;
  std::vector<Token> tokens;
  Staircase trunk, outputs;
  std::vector<Queries> queries;
  int context;  // of the longest run

  // Throws std::invalid_argument for a batch that would lead a kernel out of bounds.
  void lay_out(const Batch& batch, const Limits& limits, const Heads& heads, int tile_rows);

  const int32_t* pages(int run, int kv_head) const {
    return batch.pages + (size_t(run) * batch.kv_heads + kv_head) * batch.blocks;
  }
};

}  // namespace tierserve
