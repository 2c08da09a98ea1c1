// Prints a Markdown table of the CPU back end's speed beside its rivals and the host's limits.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "host.h"
#include "rivals.h"
#include "workloads.h"

namespace nybl::bench {
namespace {

struct Settings {
  std::vector<std::int64_t> ms{1, 32, 512};
  std::int64_t n = 5760;
  std::int64_t k = 2880;
  std::vector<std::int64_t> tokens{1, 128};
  std::vector<std::string> modes{"fast", "mxfp4", "full", "bf16", "moe"};
  int rounds = 21;
  bool unpacked = false;
  std::string python;

  bool wants(const std::string& mode) const { return std::ranges::count(modes, mode) != 0; }
};

struct Mode {
  const char* name;
  const char* label;
  DType x;
  DType w;
  Precision precision;
};

constexpr Mode kModes[] = {
    {"fast", "BF16 × MXFP4, fast", DType::bf16, DType::mxfp4, Precision::fast},
    {"mxfp4", "MXFP4 × MXFP4", DType::mxfp4, DType::mxfp4, Precision::full},
    {"full", "BF16 × MXFP4", DType::bf16, DType::mxfp4, Precision::full},
    {"bf16", "BF16 × BF16", DType::bf16, DType::bf16, Precision::full}};

struct Row {
  std::string label;
  std::int64_t m = 0;
  double bytes = 0;
  double ops = 0;
  bool integer = false;
  std::vector<std::string> names{};
  std::vector<Contender> contenders{};

  void add(const std::string& name, const Contender& contender) {
    names.push_back(name);
    contenders.push_back(contender);
  }
};

/// The rate against whichever limit is nearer.
std::string share_of_limit(const Row& row, double seconds, const Limits& limits) {
  const double peak = row.integer ? limits.int8_ops_per_second : limits.fp32_ops_per_second;
  const double memory = row.bytes / seconds / limits.bytes_per_second;
  const double arithmetic = peak > 0 ? row.ops / seconds / peak : 0;
  if (memory > arithmetic) {
    return fmt::format("{:.1f} GB/s | {:.0f}% of memory", row.bytes / seconds / 1e9, 100 * memory);
  }
  return fmt::format("{:.0f} GOP/s | {:.0f}% of {}", row.ops / seconds / 1e9, 100 * arithmetic,
                     row.integer ? "INT8" : "FP32");
}

void report(const Row& row, const Settings& settings, const Limits& limits) {
  const std::vector<Race> results = race(row.contenders, settings.rounds);
  std::string rivals;
  for (std::size_t i = 1; i < results.size(); ++i) {
    rivals += fmt::format("{}{:.2f}× {} ({:.3g} ms)", i > 1 ? ", " : "", results[i].ratio,
                          row.names[i], results[i].seconds * 1e3);
  }
  fmt::print("| {} | {} | {:.3g} | {} | {} |\n", row.label, row.m, results[0].seconds * 1e3,
             share_of_limit(row, results[0].seconds, limits), rivals);
  std::fflush(stdout);
}

Row gemm_row(const Mode& mode, const GemmShape& shape, bool packed) {
  const Gemm gemm(shape, mode.x, mode.w);
  Row row{mode.label, shape.m, static_cast<double>(gemm.weight_bytes()),
          2.0 * shape.m * shape.n * shape.k,
          mode.x == DType::mxfp4 || mode.precision == Precision::fast};
  row.add("nybl", nybl_gemm(gemm, {.precision = mode.precision}, packed));
#ifdef NYBL_HAS_GGML
  if (mode.w == DType::mxfp4) row.add("ggml", ggml_gemm(gemm));
#endif
  return row;
}

void run(const Settings& settings) {
  const Limits limits = measure_limits();
  fmt::print("{}. Limits: memory {:.1f} GB/s, FP32 {:.0f} GOP/s, INT8 {:.0f} GOP/s.\n\n",
             backends().front().description, limits.bytes_per_second / 1e9,
             limits.fp32_ops_per_second / 1e9, limits.int8_ops_per_second / 1e9);
  fmt::print("| Work | M | ms | Rate | Share of limit | Speed against rivals |\n");
  fmt::print("|---|---|---|---|---|---|\n");
  for (const std::int64_t m : settings.ms) {
    const GemmShape shape{m, settings.n, settings.k};
    const Contender torch = settings.python.empty() ? nullptr : torch_gemm(shape, settings.python);
    for (const Mode& mode : kModes) {
      if (!settings.wants(mode.name)) continue;
      Row row = gemm_row(mode, shape, !settings.unpacked);
      if (torch) row.add("torch FP32", torch);
      report(row, settings, limits);
    }
  }
  if (!settings.wants("moe")) return;
  for (const std::int64_t tokens : settings.tokens) {
    const ExpertLayer layer = gpt_oss_layer(tokens);
    Row row{"gpt-oss-20b expert layer, fast", tokens, layer.weight_bytes, layer.ops, true};
    row.add("nybl", layer.layer);
    row.add("its products alone", layer.products);
    report(row, settings, limits);
  }
}

}  // namespace
}  // namespace nybl::bench

int main(int argc, char** argv) {
  nybl::bench::Settings settings;
  CLI::App app("Measures nybl's CPU back end. OMP_NUM_THREADS and NYBL_CPU_ISA apply.");
  app.option_defaults()->always_capture_default();
  app.add_option("-m", settings.ms, "Rows of x")->check(CLI::PositiveNumber);
  app.add_option("-n", settings.n, "Output features")->check(CLI::PositiveNumber);
  app.add_option("-k", settings.k, "The reduction")->check(CLI::PositiveNumber);
  app.add_option("--tokens", settings.tokens, "For the expert layer")->check(CLI::PositiveNumber);
  app.add_option("--modes", settings.modes, "What to measure")
      ->check(CLI::IsMember(settings.modes));
  app.add_option("--rounds", settings.rounds, "Turns for each contender")
      ->check(CLI::PositiveNumber);
  app.add_flag("--unpacked", settings.unpacked, "Leave the weights of gemm as they are");
  app.add_option("--python", settings.python, "An interpreter with torch, to add it as a rival");
  CLI11_PARSE(app, argc, argv);
  try {
    nybl::bench::run(settings);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
