// Reads shapes, times each one's likely plans on a GPU, and writes a CSV row for every plan.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <tuple>

#include "hopper/launch/launcher.h"
#include "hopper/plan/candidates.h"
#include "operands.h"

namespace nybl::cost_model {
namespace {

using hopper::check;
using hopper::Family;
using hopper::Plan;
using hopper::Workload;

/// A plan for one of a call's GEMMs. The other GEMM, if any, keeps its default.
struct Trial {
  Workload work;
  Plan plan;
  bool is_automatic;  ///< Whether it is a candidate without a Config.
};

const Trial* forced = nullptr;
std::map<Family, Workload> planned;  ///< Where there are tiers, that of the first, which runs.

/// Those that the present model does not rule out.
std::vector<Trial> likely_trials(const Workload& work) {
  constexpr double kAutomaticSlack = 1.35, kConfigSlack = 1.1;
  std::vector<Trial> trials;
  const double best = std::ranges::min(candidates(work), {}, &Plan::cycles).cycles;
  const auto identity = [](const Plan& p) {
    return std::tuple(p.tile_index, p.cluster.m, p.cluster.n, p.blocks_per_sm, p.leaves_room,
                      p.blocks, p.cycles);
  };
  const auto add = [&](const Config& config, double slack) {
    Workload asked = work;
    asked.wanted = config;
    for (const Plan& plan : candidates(asked)) {
      const auto same = [&](const Trial& t) { return identity(t.plan) == identity(plan); };
      if (plan.cycles > slack * best || std::ranges::any_of(trials, same)) continue;
      trials.push_back({work, plan, config == Config{}});
    }
  };
  add({}, kAutomaticSlack);
  for (const Config& config : configs(work.kind, work.family)) add(config, kConfigSlack);
  return trials;
}

void expect_alike(const std::vector<float>& got, const std::vector<float>& expected, bool is_fast) {
  double error = 0, size = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    error += std::pow(got[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  if (!(error <= (is_fast ? 1e-2 : 1e-4) * size))
    throw Error("a plan's result differs from the default's");
}

using Graph = std::shared_ptr<CUgraphExec_st>;

Graph capture(Operands& operands, int calls, cudaStream_t stream) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capture");
  for (int i = 0; i < calls; ++i) operands.call();
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(stream, &graph), "capture");
  cudaGraphExec_t ready = nullptr;
  check(cudaGraphInstantiate(&ready, graph), "instantiate a graph");
  check(cudaGraphDestroy(graph), "destroy a graph");
  check(cudaGraphUpload(ready, stream), "upload a graph");
  return {ready, cudaGraphExecDestroy};
}

/// The graphs take turns in a shuffled order, and each gives its second-best time. The power limit
/// slows some replays by a tenth, and the best may have found its weights in L2.
std::vector<double> microseconds_of(const std::vector<Graph>& graphs, cudaStream_t stream) {
  constexpr std::size_t kRounds = 5;
  static std::vector<cudaEvent_t> marks;
  static std::mt19937 random;
  std::vector<std::size_t> turns(kRounds * graphs.size());
  for (std::size_t i = 0; i < turns.size(); ++i) turns[i] = i % graphs.size();
  for (std::size_t round = 0; round < kRounds; ++round) {
    std::ranges::shuffle(std::span(turns).subspan(round * graphs.size(), graphs.size()), random);
  }
  while (marks.size() <= turns.size())
    check(cudaEventCreate(&marks.emplace_back()), "create an event");
  check(cudaGraphLaunch(graphs.back().get(), stream), "replay a graph");
  for (std::size_t i = 0; i <= turns.size(); ++i) {
    check(cudaEventRecord(marks[i], stream), "record an event");
    if (i < turns.size()) check(cudaGraphLaunch(graphs[turns[i]].get(), stream), "replay");
  }
  check(cudaStreamSynchronize(stream), "run a plan");
  std::vector<std::vector<float>> milliseconds(graphs.size());
  for (std::size_t i = 0; i < turns.size(); ++i) {
    check(cudaEventElapsedTime(&milliseconds[turns[i]].emplace_back(), marks[i], marks[i + 1]),
          "read time");
  }
  std::vector<double> microseconds;
  for (std::vector<float>& times : milliseconds) {
    std::ranges::sort(times);
    microseconds.push_back(1e3 * times[1]);
  }
  return microseconds;
}

constexpr const char* kHeader =
    "shape,kind,family,tokens,features,k_blocks,groups,sm_count,memory_gbps,is_ragged,is_gathered,"
    "previous_bytes,may_claim,tile,cluster_m,cluster_n,blocks_per_sm,leaves_room,splits,step,"
    "in_cluster,claims,stream_k_splits,stream_k_tiles,stream_k_cost,is_automatic,calls,us";

void print_row(int shape, const Trial& trial, int calls, double microseconds) {
  const Workload& w = trial.work;
  const Plan& p = trial.plan;
  const hopper::SplitPolicy& s = p.split;
  fmt::print("{},{},{},{},{},{},{},{},{},{:d},{:d},{},{:d},", shape, static_cast<int>(w.kind),
             static_cast<int>(w.family), w.tokens, w.features, w.k_blocks, w.groups, w.sm_count,
             w.memory_gbps, w.is_ragged, w.is_gathered, w.previous_bytes, w.may_claim);
  fmt::print("{},{},{},{},{:d},{},{},{:d},{:d},{},{},{},{:d},{},{:.3f}\n", p.tile_index,
             p.cluster.m, p.cluster.n, p.blocks_per_sm, p.leaves_room, s.splits, s.step,
             s.in_cluster, s.claims, s.stream_k_splits, s.stream_k_tiles, s.stream_k_cost,
             trial.is_automatic, calls, microseconds);
}

void sweep(int index, Operands& operands, cudaStream_t stream) {
  constexpr double kGraphCycles = 6e5;
  forced = nullptr;
  planned.clear();
  const std::vector<float> expected = operands.sample_of_result();
  std::vector<Trial> trials;
  double cycles = 0;
  for (const auto& [family, work] : std::map(planned)) {
    std::ranges::copy(likely_trials(work), std::back_inserter(trials));
    cycles += plan(work).cycles;
  }
  if (trials.empty()) return;  // A fused layer has no plans.
  const int calls = std::clamp(static_cast<int>(kGraphCycles / cycles), 2, 16);
  std::vector<Graph> graphs;
  for (const Trial& trial : trials) {
    forced = &trial;
    expect_alike(operands.sample_of_result(), expected,
                 is_8_bit(trials[0].work.kind) || is_8_bit(trials.back().work.kind));
    graphs.push_back(capture(operands, calls, stream));
  }
  const std::vector<double> times = microseconds_of(graphs, stream);
  for (std::size_t i = 0; i < trials.size(); ++i)
    print_row(index, trials[i], calls, times[i] / calls);
  std::fflush(stdout);
}

}  // namespace
}  // namespace nybl::cost_model

/// Linked in place of the library's own.
nybl::hopper::Plan nybl::hopper::plan(const Workload& workload) {
  using namespace nybl::cost_model;
  planned.try_emplace(workload.family, workload);
  if (forced != nullptr && forced->work.family == workload.family &&
      forced->work.kind == workload.kind)
    return forced->plan;
  static std::map<std::pair<Family, OperandKind>, std::pair<Workload, Plan>> last;
  auto& [known, answer] = last[{workload.family, workload.kind}];
  if (known != workload) {
    known = workload;
    answer = std::ranges::min(candidates(workload), {}, &Plan::cycles);
  }
  return answer;
}

int main() {
  using namespace nybl::cost_model;
  int index = 0;
  try {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreate(&stream), "create a stream");
    Operands operands(stream);
    fmt::print("{}\n", kHeader);
    for (Shape shape; std::cin >> shape; ++index) {
      operands.prepare(shape);
      sweep(index, operands, stream);
    }
    if (!std::cin.eof()) throw nybl::Error("expected: operation weights tokens n k experts top_k");
  } catch (const std::exception& error) {
    std::cerr << "line " << index + 1 << ": " << error.what() << '\n';
    return 1;
  }
}
