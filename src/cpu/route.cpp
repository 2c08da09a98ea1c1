// Scores are doubles: in FP32, a sigmoid or a far tail would tie experts whose logits differ.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <span>

#include "core/limits.h"
#include "cpu/experts.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace nybl::cpu {
namespace {

template <class T>
using PerExpert = std::array<T, core::kMaxExperts>;

using Index = std::int16_t;

/// Makes one token's scores from its logits, one at a time.
class Scorer {
 public:
  Scorer(std::span<const float> logits, Scoring scoring) : logits_(logits), scoring_(scoring) {
    if (scoring != Scoring::softmax) return;
    largest_ = *std::max_element(logits.begin(), logits.end());
    for (const double logit : logits) total_ += std::exp(logit - largest_);
  }

  double operator()(int expert) const {
    const double logit = logits_[expert];
    if (scoring_ == Scoring::softmax) return std::exp(logit - largest_) / total_;
    if (scoring_ == Scoring::sigmoid) return 1 / (1 + std::exp(-logit));
    return std::sqrt(logit > 0 ? logit + std::log1p(std::exp(-logit))
                               : std::log1p(std::exp(logit)));
  }

 private:
  std::span<const float> logits_;
  Scoring scoring_;
  double largest_ = 0;
  double total_ = 0;
};

/// Moves the `count` best indices to the front, in order, ties to the lower one.
void rank(std::span<Index> indices, int count, const double* merits) {
  std::partial_sort(indices.begin(), indices.begin() + count, indices.end(), [&](Index a, Index b) {
    return merits[a] != merits[b] ? merits[a] > merits[b] : a < b;
  });
}

/// Lists the experts of the best groups at the front of `experts`.
std::span<Index> candidates(const Routing& routing, const double* merits,
                            std::span<Index> experts) {
  std::iota(experts.begin(), experts.end(), Index{0});
  if (routing.top_groups == routing.groups) return experts;

  const std::size_t size = experts.size() / routing.groups;
  const int counted = routing.group_score == GroupScore::top2 ? 2 : 1;
  PerExpert<double> group_merits;
  PerExpert<Index> groups;
  for (int group = 0; group < routing.groups; ++group) {
    const std::span<Index> members = experts.subspan(group * size, size);
    rank(members, counted, merits);
    group_merits[group] = merits[members[0]] + (counted == 2 ? merits[members[1]] : 0);
    groups[group] = static_cast<Index>(group);
  }
  rank(std::span(groups).first(routing.groups), routing.top_groups, group_merits.data());
  for (int i = 0; i < routing.top_groups; ++i) {
    const std::span<Index> members = experts.subspan(i * size, size);
    std::iota(members.begin(), members.end(), static_cast<Index>(groups[i] * size));
  }
  return experts.first(routing.top_groups * size);
}

struct Choices {
  std::array<std::int32_t, core::kMaxTopK> ids{};
  std::array<float, core::kMaxTopK> weights{};
};

Choices choose(const core::RouteProblem& problem, const float* bias, std::int64_t token) {
  PerExpert<float> logits;
  read_floats(problem.logits, {0, token, 0, problem.experts}, logits.data());
  const Scorer score{std::span(logits).first(problem.experts), problem.routing.scoring};

  Choices choices;
  PerExpert<double> merits;
  for (int expert = 0; expert < problem.experts; ++expert) {
    merits[expert] = score(expert) + bias[expert];
    if (std::isnan(merits[expert])) {
      // Ids in range, so that `moe` does not skip them and the fault shows in its output.
      std::iota(choices.ids.begin(), choices.ids.end(), 0);
      choices.weights.fill(std::numeric_limits<float>::quiet_NaN());
      return choices;
    }
  }

  PerExpert<Index> indices;
  const std::span<Index> experts =
      candidates(problem.routing, merits.data(), std::span(indices).first(problem.experts));
  rank(experts, problem.top_k, merits.data());
  double total = 0;
  for (int j = 0; j < problem.top_k; ++j) total += score(experts[j]);
  total = problem.routing.normalize ? total + 1e-20 : 1;
  for (int j = 0; j < problem.top_k; ++j) {
    choices.ids[j] = experts[j];
    choices.weights[j] = static_cast<float>(score(experts[j]) / total * problem.routing.scale);
  }
  return choices;
}

}  // namespace

void route(const core::RouteProblem& problem) {
  constexpr std::int64_t kElementsPerScore = 16;  // What an exponential costs.
  PerExpert<float> bias{};
  if (problem.bias.data != nullptr) {
    read_floats(problem.bias, {0, 0, 0, problem.experts}, bias.data());
  }
  parallel_for(problem.tokens, problem.experts * kElementsPerScore, [&](std::int64_t token) {
    const Choices choices = choose(problem, bias.data(), token);
    write_raw(choices.ids.data(), problem.ids, {0, token, 0, problem.top_k});
    write_raw(choices.weights.data(), problem.weights, {0, token, 0, problem.top_k});
  });
}

}  // namespace nybl::cpu
