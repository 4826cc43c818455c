// Cuts attention into jobs, for sequences with a stored prefix and for sequences in pages.
#include <vector>

#include "decode_attention.h"
#include "flash_attention.h"

namespace {

struct Job {
  const Sequence* sequence;
  int64_t head;
  Range queries;
};

bool is_within(int64_t start, int64_t length, int64_t count) {
  return start >= 0 && length >= 0 && start + length <= count;
}

std::vector<Job> jobs_for(const AttentionTensors& tensors, const std::vector<Sequence>& sequences, int threads) {
  // Smaller jobs leave less for one thread to finish alone, and larger ones transpose V less often.
  const int64_t all_queries = tensors.q.rows * tensors.q.columns / tensors.head_dim;
  const int64_t job_queries =
      std::clamp<int64_t>(round_up(all_queries / (2 * threads), kPanelTokens), kPanelTokens, kJobQueries);

  std::vector<Job> jobs;
  for (const Sequence& sequence : sequences) {
    const int64_t queries = sequence.length * tensors.group();
    const int64_t parts = ceil_div(queries, job_queries);
    for (int64_t head = 0; head < tensors.kv_heads(); head++) {
      // Under a causal mask the last queries are the most work, so they go first.
      for (int64_t part = parts - 1; part >= 0; part--) {
        jobs.push_back({&sequence, head, Range::share(part, parts, queries, kPanelTokens)});
      }
    }
  }
  return jobs;
}

void attend(const AttentionTensors& tensors, const std::vector<Sequence>& sequences, int threads) {
  const std::vector<Job> jobs = jobs_for(tensors, sequences, threads);
  parallel_for(jobs.size(), threads, [&](int64_t index) {
    const Job& job = jobs[index];
    const Head head(tensors, *job.sequence, job.head);
    if (job.sequence->length * tensors.group() <= kFewQueries) return DecodeAttention(head, job.queries).run();
    with_arithmetic(tensors.q.dtype,
                    [&](auto arithmetic) { FlashAttention<decltype(arithmetic)>(head, job.queries).run(); });
  });
}

std::vector<Sequence> prefixed_sequences(const SequenceTable& table, int64_t tokens, const Matrix& prefix,
                                         bool causal) {
  std::vector<Sequence> sequences;
  for (int64_t row = 0; row < table.rows; row++) {
    const int32_t* entry = table.entries + row * table.stride;
    const int64_t start = entry[0], length = entry[1];
    const int64_t prefix_start = entry[2], prefix_length = prefix.data ? entry[3] : 0;
    require(is_within(start, length, tokens));
    require(prefix_length == 0 || is_within(prefix_start, prefix_length, prefix.rows));
    const int64_t context = prefix_length + length;
    sequences.push_back({start, length, prefix_length, context, causal ? 1 : context, prefix_start, nullptr});
  }
  return sequences;
}

}  // namespace

std::vector<Sequence> paged_sequences(const SequenceTable& table, int64_t tokens, int64_t slots) {
  std::vector<Sequence> sequences;
  for (int64_t row = 0; row < table.rows; row++) {
    const int32_t* entry = table.entries + row * table.stride;
    const Sequence sequence = {entry[0], entry[1], entry[2], entry[3], entry[4], 0, entry + 5};
    const int64_t pages = ceil_div(sequence.context, table.page_size);
    require(is_within(sequence.start, sequence.length, tokens));
    require(is_within(sequence.first, sequence.length, sequence.context));
    require(sequence.block > 0 && 5 + pages <= table.stride);
    for (int64_t i = 0; i < pages; i++) require(is_within(sequence.pages[i], 1, slots / table.page_size));
    sequences.push_back(sequence);
  }
  return sequences;
}

Status omni_attention(const Matrix& q, const KeysAndValues& own, const KeysAndValues& stored,
                      const SequenceTable& table, int64_t head_dim, bool causal, const Matrix& out, int threads) {
  return status_of([&] {
    const std::vector<Sequence> sequences = table.page_size ? paged_sequences(table, q.rows, stored.keys.rows)
                                                            : prefixed_sequences(table, q.rows, stored.keys, causal);
    attend({q, out, own, stored, head_dim, table.page_size}, sequences, threads);
  });
}
