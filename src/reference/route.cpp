#include <algorithm>
#include <cmath>
#include <numeric>

#include "nybl/reference.h"
#include "reference/activation.h"
#include "reference/checks.h"
#include "reference/elements.h"

namespace nybl::reference {
namespace {

void turn_into_scores(std::vector<double>& values, Scoring scoring) {
  switch (scoring) {
    case Scoring::softmax: {
      const double largest = std::ranges::max(values);
      for (double& value : values) value = std::exp(value - largest);
      const double sum = std::accumulate(values.begin(), values.end(), 0.0);
      for (double& value : values) value /= sum;
      return;
    }
    case Scoring::sigmoid:
      for (double& value : values) value = sigmoid(value);
      return;
    case Scoring::sqrt_softplus:
      for (double& value : values) {
        value = std::sqrt(std::max(value, 0.0) + std::log1p(std::exp(-std::abs(value))));
      }
  }
}

/// Positions from the best value to the worst, ties to the lower one.
std::vector<int> ranking(std::span<const double> values) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return values[a] > values[b]; });
  return order;
}

std::vector<int> eligible_experts(std::span<const double> biased, const Routing& routing) {
  std::vector<int> experts = ranking(biased);
  if (routing.top_groups == routing.groups) return experts;
  const int size = static_cast<int>(biased.size()) / routing.groups;
  std::vector<double> merits;
  for (int group = 0; group < routing.groups; ++group) {
    const std::span<const double> members = biased.subspan(group * size, size);
    const std::vector<int> order = ranking(members);
    const double second = routing.group_score == GroupScore::top2 ? members[order[1]] : 0;
    merits.push_back(members[order[0]] + second);
  }
  std::vector<int> kept = ranking(merits);
  kept.resize(routing.top_groups);
  std::erase_if(experts, [&](int expert) { return std::ranges::count(kept, expert / size) == 0; });
  return experts;
}

void route_token(const RouteArgs& args, std::int64_t token) {
  const std::int64_t top_k = args.ids.shape[1];
  std::vector<double> scores(args.logits.shape[1]);
  load_row(args.logits, 0, token, scores);
  turn_into_scores(scores, args.routing.scoring);
  std::vector<double> biased = scores;
  for (int expert = 0; args.bias && expert < std::ssize(biased); ++expert) {
    biased[expert] += load(*args.bias, {0, 0, expert});
  }
  if (std::ranges::any_of(biased, [](double score) { return std::isnan(score); })) {
    for (int j = 0; j < top_k; ++j) {
      store(args.ids, {0, token, j}, j);
      store(args.weights, {0, token, j}, std::nan(""));
    }
    return;
  }

  const std::vector<int> experts = eligible_experts(biased, args.routing);
  double sum = 0;
  for (int j = 0; j < top_k; ++j) sum += scores[experts[j]];
  const double divisor = args.routing.normalize ? sum + 1e-20 : 1;
  for (int j = 0; j < top_k; ++j) {
    store(args.ids, {0, token, j}, experts[j]);
    store(args.weights, {0, token, j}, scores[experts[j]] / divisor * args.routing.scale);
  }
}

}  // namespace

void route(const RouteArgs& args) {
  if (check("reference::route", args).top_k == 0) return;
#pragma omp parallel for if (uses_threads(args.logits.shape[0] * args.logits.shape[1]))
  for (std::int64_t token = 0; token < args.logits.shape[0]; ++token) route_token(args, token);
}

}  // namespace nybl::reference
