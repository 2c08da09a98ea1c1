#include "cpu/experts.h"

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "cpu/rows.h"
#include "cpu/threads.h"

namespace nybl::cpu {
namespace {

/// The expert of a (token, choice) pair, or −1 if the pair is skipped.
std::int64_t expert_of(const core::DispatchProblem& problem, std::int64_t pair) {
  const core::Array& ids = problem.choices.ids;
  const int top_k = problem.choices.top_k;
  const std::int64_t offset = ids.offset(0, pair / top_k, pair % top_k);
  const std::int64_t id = ids.dtype == DType::i64
                              ? static_cast<const std::int64_t*>(ids.data)[offset]
                              : static_cast<const std::int32_t*>(ids.data)[offset];
  return problem.choices.expert_of(id);
}

}  // namespace

void dispatch(const core::DispatchProblem& problem) {
  const std::int64_t pairs = problem.x.rows * problem.choices.top_k;
  // A counting sort: `ends` holds each expert's count, then its next free row.
  std::int32_t* ends = problem.ends;
  std::fill_n(ends, problem.choices.experts, 0);
  for (std::int64_t pair = 0; pair < pairs; ++pair) {
    if (const std::int64_t expert = expert_of(problem, pair); expert >= 0) ++ends[expert];
  }
  std::exclusive_scan(ends, ends + problem.choices.experts, ends, 0);
  for (std::int64_t pair = 0; pair < pairs; ++pair) {
    const std::int64_t expert = expert_of(problem, pair);
    problem.sorted_row[pair] = expert >= 0 ? ends[expert]++ : -1;
  }

  const Plane x = values_of(problem.x, 0);
  parallel_for(pairs, x.cols, [&](std::int64_t pair) {
    const std::int64_t row = problem.sorted_row[pair];
    if (row < 0) return;
    const int top_k = problem.choices.top_k;
    read_floats(problem.choices.weights, {0, pair / top_k, pair % top_k, 1},
                problem.sorted_weights + row);
    read_raw(x, {0, pair / top_k, 0, x.cols},
             static_cast<std::byte*>(problem.sorted_x.data) +
                 problem.sorted_x.offset(0, row, 0) * x.element_bytes);
  });
}

void combine(const core::CombineProblem& problem) {
  parallel_for(problem.tokens, problem.features * problem.top_k, [&](std::int64_t token) {
    for_each_piece({0, token, 0, problem.features}, [&](const Run& piece) {
      Piece<float> sums{};
      for (int choice = 0; choice < problem.top_k; ++choice) {
        const std::int64_t row = problem.sorted_row[token * problem.top_k + choice];
        if (row < 0) continue;
        Piece<float> y;
        read_floats(problem.sorted_y, {0, row, piece.col, piece.count}, y.data());
        for (std::int64_t i = 0; i < piece.count; ++i) sums[i] += y[i];
      }
      write_floats(sums.data(), problem.out, piece);
    });
  });
}

}  // namespace nybl::cpu
