// What the attention kernels see of one sequence: its queries, where its keys lie, and which of them a query sees.
#pragma once

#include <cmath>
#include <vector>

#include "tile.h"

struct AttentionTensors {
  Matrix q, out;  // [tokens, heads * head_dim]
  KeysAndValues own, stored;
  int64_t head_dim;
  int64_t page_size;

  int64_t kv_heads() const { return (page_size ? stored : own).keys.columns / head_dim; }
  int64_t group() const { return q.columns / head_dim / kv_heads(); }
  float scale() const { return kLog2E / std::sqrt(static_cast<float>(head_dim)); }  // for a softmax to base 2
};

// Position i sees position j < context if j / block <= i / block. So a block of 1 is causal.
struct Sequence {
  int64_t start, length;  // of its tokens in q
  int64_t first;          // the position of the first of them
  int64_t context, block;
  int64_t prefix_start;  // Without pages, the positions before `first` lie in the prefix from here.
  const int32_t* pages;

  int64_t slot(int64_t position, int64_t page_size) const {
    return pages[position / page_size] * page_size + position % page_size;
  }
};

// The rows of a page table. It throws `out_of_range` if one reaches past the `tokens` of the pass or the pool's
// `slots`.
std::vector<Sequence> paged_sequences(const SequenceTable& table, int64_t tokens, int64_t slots);

// One K/V head of a sequence. Its queries are [tokens, group]: all heads of a group read the keys together.
class Head {
 public:
  Head(const AttentionTensors& tensors, const Sequence& sequence, int64_t index)
      : tensors_(tensors), sequence_(sequence), index_(index), group_(tensors.group()) {}

  int64_t dim() const { return tensors_.head_dim; }
  float scale() const { return tensors_.scale(); }

  Row query(int64_t query) const { return of_query(tensors_.q, query); }
  Row output(int64_t query) const { return of_query(tensors_.out, query); }
  Row key(int64_t position) const { return at_position(tensors_.stored.keys, tensors_.own.keys, position); }
  Row value(int64_t position) const { return at_position(tensors_.stored.values, tensors_.own.values, position); }

  // The query sees this many keys, from the first. It never falls from one query to the next.
  int64_t visible(int64_t query) const {
    const int64_t position = sequence_.first + query / group_;
    return std::min(sequence_.context, (position / sequence_.block + 1) * sequence_.block);
  }

 private:
  Row of_query(const Matrix& matrix, int64_t query) const {
    return row_of(matrix, sequence_.start + query / group_).part((index_ * group_ + query % group_) * dim(), dim());
  }

  Row at_position(const Matrix& stored, const Matrix& own, int64_t position) const {
    const auto head_in = [&](const Matrix& matrix, int64_t row) {
      return row_of(matrix, row).part(index_ * dim(), dim());
    };
    if (sequence_.pages) return head_in(stored, sequence_.slot(position, tensors_.page_size));
    if (position < sequence_.first) return head_in(stored, sequence_.prefix_start + position);
    return head_in(own, sequence_.start + position - sequence_.first);
  }

  const AttentionTensors& tensors_;
  const Sequence& sequence_;
  const int64_t index_, group_;
};
