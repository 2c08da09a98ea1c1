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
    if (!p.tile.exists) continue;  // A sweep stays of use after a tile is dropped.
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

/// The chosen plan's time over the best one's.
double slowdown(const Product& product, const Card& card) {
  const std::vector<double> predicted = predict(product, card);
  std::pair<double, double> chosen{HUGE_VAL, HUGE_VAL};
  for (std::size_t i = 0; i < predicted.size(); ++i) {
    const Timed& timed = product.plans[i];
    if (timed.is_automatic && predicted[i] < chosen.first)
      chosen = {predicted[i], timed.microseconds};
  }
  return chosen.second / product.best();
}

/// The time lost to near choices, and the error of the times, which keeps the constants physical.
double loss(const Product& product, const Card& card) {
  constexpr double kNear = 0.012, kErrorWeight = 0.5;
  const std::vector<double> predicted = predict(product, card);
  const double least = std::ranges::min(predicted), best = product.best();
  const auto count = static_cast<double>(predicted.size());
  double weights = 0, lost = 0, mean = 0, squares = 0;
  for (std::size_t i = 0; i < predicted.size(); ++i) {
    const Timed& timed = product.plans[i];
    const double weight = timed.is_automatic ? std::exp((1 - predicted[i] / least) / kNear) : 0;
    weights += weight;
    lost += weight * (timed.microseconds / best - 1);
    mean += (predicted[i] - timed.microseconds) / best / count;
    squares += std::pow((predicted[i] - timed.microseconds) / best, 2) / count;
  }
  const bool is_part = product.work.family == Family::gated || product.work.previous_bytes > 0 ||
                       is_8_bit(product.work.kind);
  return lost / weights + kErrorWeight * (squares - (is_part ? mean * mean : 0));
}

using Constants = std::array<double, sizeof(Card) / sizeof(double)>;

/// A random search, a few constants at a time. DRAM's and L2's rates are limits, and stay.
Card calibrate(const std::vector<Product>& products, int trials) {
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
