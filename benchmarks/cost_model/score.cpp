// Says how near the cost model comes to the best plans of a sweep, and measures its constants.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <iostream>
#include <map>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "hopper/plan/estimate.h"
#include "hopper/plan/pipeline_size.h"

namespace nybl::hopper {
namespace {

constexpr double kCyclesPerMicrosecond = 1755;

struct Timed {
  Plan plan;
  bool is_automatic;
  double microseconds;  ///< Of the whole call, of which a layer's product is a part.
};

struct Product {
  int shape;
  Workload work;
  std::vector<Timed> plans{};
  std::size_t present = 0;  ///< The plan that the constants in card.h choose.

  double best() const { return std::ranges::min(plans, {}, &Timed::microseconds).microseconds; }
};

/// The columns are those of sweep.cpp.
std::vector<Product> read_sweep(std::istream& in) {
  std::vector<Product> products;
  std::string line;
  for (std::getline(in, line); std::getline(in, line);) {
    std::ranges::replace(line, ',', ' ');
    std::istringstream cells(line);
    int shape = 0, kind = 0, family = 0, step = 0, calls = 0;
    Workload w;
    Timed timed{};
    Plan& p = timed.plan;
    cells >> shape >> kind >> family >> w.tokens >> w.features >> w.k_blocks >> w.groups >>
        w.sm_count >> w.memory_gbps >> w.is_ragged >> w.is_gathered >> w.previous_bytes >>
        w.may_claim >> p.tile_index >> p.cluster.m >> p.cluster.n >> p.blocks_per_sm >>
        p.leaves_room >> p.split.splits >> step >> p.split.in_cluster >> p.split.claims >>
        p.split.stream_k_splits >> p.split.stream_k_tiles >> p.split.stream_k_cost >>
        timed.is_automatic >> calls >> timed.microseconds;
    if (!cells) throw std::runtime_error("expected a row of a sweep, got " + line);
    w.kind = static_cast<OperandKind>(kind);
    w.family = static_cast<Family>(family);
    p.split.step = static_cast<std::int8_t>(step);
    p.tile = tile_layout(w.kind, w.family, p.tile_index);
    // A sweep stays of use after a tile is dropped, or stops serving experts.
    if (!p.tile.exists || (p.split.claims && !p.tile.claims) || (w.is_gathered && !p.tile.gathers))
      continue;
    size_pipeline(w, p);
    if (products.empty() || products.back().shape != shape || products.back().work != w) {
      products.push_back({shape, w});
    }
    products.back().plans.push_back(timed);
  }
  return products;
}

std::vector<double> predict(const Product& product, const Card& card) {
  std::vector<double> microseconds;
  for (const Timed& timed : product.plans) {
    microseconds.push_back(Estimate(product.work, timed.plan, card).cycles(timed.plan.split) /
                           kCyclesPerMicrosecond);
  }
  return microseconds;
}

std::size_t choice(const Product& product, const std::vector<double>& predicted) {
  std::pair<double, std::size_t> chosen{HUGE_VAL, 0};
  for (std::size_t i = 0; i < predicted.size(); ++i) {
    if (product.plans[i].is_automatic) chosen = std::min(chosen, {predicted[i], i});
  }
  return chosen.second;
}

/// The chosen plan's time over the best one's.
double slowdown(const Product& product, const Card& card) {
  return product.plans[choice(product, predict(product, card))].microseconds / product.best();
}

/// The time lost to near choices. A miss of 10% costs more, and the present choice wins near ties.
double regret(const Product& product, const std::vector<double>& predicted) {
  constexpr double kNear = 0.012, kMiss = 0.05, kChange = 0.025;
  const double least = predicted[choice(product, predicted)], best = product.best();
  double weights = 0, lost = 0;
  for (std::size_t i = 0; i < predicted.size(); ++i) {
    if (!product.plans[i].is_automatic) continue;
    const double weight = std::exp((least - predicted[i]) / best / kNear);
    const double excess = product.plans[i].microseconds / best - 1;
    weights += weight;
    lost += weight * (excess + kMiss / (1 + std::exp((0.09 - excess) / kNear)) +
                      (i == product.present ? 0 : kChange));
  }
  return lost / weights;
}

/// A square up to about `knee`, and a line beyond it.
double robust_square(double error, double knee) {
  return 2 * knee * (std::hypot(error, knee) - knee);
}

/// The error of the times, which keeps the constants physical. It counts most between good plans.
double error(const Product& product, const std::vector<double>& predicted, bool is_part) {
  const double best = product.best();
  const auto mean_of = [&](auto function) {
    double weights = 0, sum = 0;
    for (std::size_t i = 0; i < predicted.size(); ++i) {
      const Timed& timed = product.plans[i];
      const double weight =
          (std::exp(4 * (1 - timed.microseconds / best)) + 0.05) * (timed.is_automatic ? 1 : 0.2);
      weights += weight;
      sum += weight * function((predicted[i] - timed.microseconds) / best);
    }
    return sum / weights;
  };
  const double mean = mean_of([](double each) { return each; });
  return 2.5 * mean_of([&](double each) { return robust_square(each - mean, 0.05); }) +
         (is_part ? 0 : 0.6 * robust_square(mean, 0.1));
}

/// Other cards count less, and dense layers more, since sweeps have few of them.
double loss(const Product& product, const Card& card) {
  const Workload& work = product.work;
  const bool is_layer = work.is_in_layer();
  const double weight =
      (work.memory_gbps == kH100MemoryGbps ? 1 : 0.35) * (is_layer && work.groups == 1 ? 2 : 1);
  const std::vector<double> predicted = predict(product, card);
  return weight *
         (regret(product, predicted) + error(product, predicted, is_layer || is_8_bit(work.kind)));
}

using Constants = std::array<double, sizeof(Card) / sizeof(double)>;

/// A random search, a few constants at a time. The first two stay.
Card calibrate(std::vector<Product> products, int trials) {
  for (Product& product : products) product.present = choice(product, predict(product, kH100));
  const auto total = [&](const Constants& constants) {
    double sum = 0;
#pragma omp parallel for reduction(+ : sum) schedule(dynamic, 16)
    for (const Product& product : products) sum += loss(product, std::bit_cast<Card>(constants));
    return sum;
  };
  std::mt19937 random(1);
  auto best = std::bit_cast<Constants>(kH100);
  double least = total(best);
  for (int trial = 0; trial < trials; ++trial) {
    std::lognormal_distribution<> factor(0, std::lerp(0.3, 0.04, 1.0 * trial / trials));
    Constants constants = best;
    for (int i = 0; i <= trial % 3; ++i)
      constants.at(2 + random() % (best.size() - 2)) *= factor(random);
    if (const double now = total(constants); now < least * 0.99995) {
      least = now;
      best = constants;
    }
  }
  return std::bit_cast<Card>(best);
}

void report(const std::vector<Product>& products, const Card& card) {
  // The format of the weights, in the order of `OperandKind`.
  constexpr std::array<const char*, kOperandKindCount> kWeights{
      "bf16", "f16",  "mxfp4", "mxfp4", "mxfp4", "mxfp4", "nvfp4",
      "int4", "int4", "fp8",   "fp8",   "mxfp4", "mxfp4"};
  std::map<std::string, std::vector<double>> by_kind;
  for (const Product& product : products) {
    const double each = slowdown(product, card);
    by_kind["all"].push_back(each);
    by_kind[kWeights.at(static_cast<int>(product.work.kind))].push_back(each);
  }
  for (const auto& [kind, all] : by_kind) {
    const auto count = static_cast<double>(all.size());
    double sum = 0, near = 0;
    for (const double each : all) sum += each, near += each <= 1.1 ? 1 : 0;
    fmt::print("{}: {} products, {:.1f}% within 10%, mean {:.3f}, worst {:.2f}\n", kind, all.size(),
               100 * near / count, sum / count, std::ranges::max(all));
  }
}

}  // namespace
}  // namespace nybl::hopper

int main(int argc, char** argv) try {
  using namespace nybl::hopper;
  const bool calibrates = argc == 3 && std::string(argv[1]) == "--calibrate";
  if (argc > 1 && !calibrates) throw std::runtime_error("usage: [--calibrate TRIALS] < sweep.csv");
  const std::vector<Product> products = read_sweep(std::cin);
  const Card card = calibrates ? calibrate(products, std::stoi(argv[2])) : kH100;
  if (calibrates) fmt::print("Card{{{:.3g}}}\n", fmt::join(std::bit_cast<Constants>(card), ", "));
  report(products, card);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
