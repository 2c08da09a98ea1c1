// Prints a Markdown table of the CPU back end's speed beside its rivals and the host's limits.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "formats.h"
#include "host.h"
#include "layers.h"
#include "rivals.h"
#include "workloads.h"

namespace nybl::bench {
namespace {

struct Settings {
  std::vector<std::int64_t> ms{1, 32, 512};
  std::int64_t n = 5760;
  std::int64_t k = 2880;
  std::vector<std::int64_t> tokens{1, 128};
  std::vector<std::string> modes{"fast", "mxfp4", "full", "bf16", "moe", "formats", "layers"};
  int rounds = 21;
  bool unpacked = false;
  bool cpu_time = false;
  std::string python;
  std::vector<std::string> rivals{"ggml", "bfloat16", "float32"};

  bool wants(const std::string& mode) const { return std::ranges::count(modes, mode) != 0; }
  bool races(const std::string& rival) const { return std::ranges::count(rivals, rival) != 0; }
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
  std::string tier;
  std::vector<std::string> names{};
  std::vector<Contender> contenders{};

  void add(const std::string& name, const Contender& contender) {
    names.push_back(name);
    contenders.push_back(contender);
  }
};

void report(Row row, const Settings& settings, const Limit& memory) {
  const std::size_t rivals_end = row.contenders.size();
  const std::optional<Limit> arithmetic = arithmetic_limit(row.tier);
  row.add(memory.name, memory.contender);
  if (arithmetic) row.add(arithmetic->name, arithmetic->contender);
  const std::vector<Race> results = race(row.contenders, settings.rounds);

  const auto share = [&](double amount, const Limit& limit, std::size_t index) {
    return amount / limit.amount * results[index].ratio;
  };
  const auto against = [&](double amount, const char* unit, const Limit& limit, std::size_t index) {
    return fmt::format("{:.0f} {} | {:.0f}% of {}", amount / results[0].seconds / 1e9, unit,
                       100 * share(amount, limit, index), limit.name);
  };
  const bool arithmetic_is_nearer = arithmetic && share(row.ops, *arithmetic, rivals_end + 1) >
                                                      share(row.bytes, memory, rivals_end);
  const std::string rate = arithmetic_is_nearer
                               ? against(row.ops, "GOP/s", *arithmetic, rivals_end + 1)
                               : against(row.bytes, "GB/s", memory, rivals_end);
  std::string rivals;
  for (std::size_t i = 1; i < rivals_end; ++i) {
    rivals += fmt::format("{}{:.2f}× {} ({:.3g} ms)", i > 1 ? ", " : "", results[i].ratio,
                          row.names[i], results[i].seconds * 1e3);
  }
  fmt::print("| {} | {} | {:.3g} | {} | {} |\n", row.label, row.m, results[0].seconds * 1e3, rate,
             rivals);
  std::fflush(stdout);
}

Row gemm_row(const Mode& mode, const GemmShape& shape, const Settings& settings,
             const std::optional<Torch>& torch) {
  const Gemm gemm(shape, mode.x, mode.w);
  const Options options{.precision = mode.precision};
  Row row{mode.label, shape.m, static_cast<double>(gemm.weight_bytes()),
          2.0 * shape.m * shape.n * shape.k, gemm.tier(options)};
  row.add("nybl", nybl_gemm(gemm, options, !settings.unpacked));
#ifdef NYBL_HAS_GGML
  if (mode.w == DType::mxfp4 && settings.races("ggml")) row.add("ggml", ggml_gemm(gemm));
#endif
  for (const std::string dtype : {"bfloat16", "float32"}) {
    if (torch && settings.races(dtype)) row.add("torch " + dtype, torch->linear(gemm, dtype));
  }
  return row;
}

void race_rivals(const Settings& settings) {
  std::optional<Torch> torch;
  if (!settings.python.empty()) torch.emplace(settings.python);
  const Limit memory = memory_limit();
  fmt::print("| Work | M | ms | Rate | Share of limit | Speed against rivals |\n");
  fmt::print("|---|---|---|---|---|---|\n");
  for (const std::int64_t m : settings.ms) {
    for (const Mode& mode : kModes) {
      if (!settings.wants(mode.name)) continue;
      report(gemm_row(mode, {m, settings.n, settings.k}, settings, torch), settings, memory);
    }
  }
  if (!settings.wants("moe")) return;
  for (const std::int64_t tokens : settings.tokens) {
    const ExpertLayer layer = gpt_oss_layer(tokens);
    Row row{"gpt-oss-20b expert layer, fast", tokens, layer.weight_bytes, layer.ops, layer.tier};
    row.add("nybl", layer.layer);
    row.add("its products alone", layer.products);
    report(row, settings, memory);
  }
}

void run(const Settings& settings) {
  fmt::print("{}\n\n", backends().front().description);
  const Clock clock = settings.cpu_time ? Clock::processor : Clock::wall;
  if (settings.wants("formats")) {
    compare_formats(settings.ms, settings.n, settings.k, settings.rounds, clock);
    fmt::print("\n");
  }
  if (settings.wants("layers")) {
    compare_layers(settings.tokens, settings.k, settings.rounds, clock);
    fmt::print("\n");
  }
  const auto has_rivals = [](const std::string& mode) {
    return mode != "formats" && mode != "layers";
  };
  if (std::ranges::any_of(settings.modes, has_rivals)) race_rivals(settings);
}

}  // namespace
}  // namespace nybl::bench

int main(int argc, char** argv) {
  nybl::bench::Settings settings;
  CLI::App app("Measures nybl's CPU back end. OMP_NUM_THREADS and NYBL_CPU_ISA apply.");
  app.option_defaults()->always_capture_default();
  app.add_option("-m", settings.ms, "Rows of x")->check(CLI::PositiveNumber);
  app.add_option("-n", settings.n, "Output features")->check(CLI::PositiveNumber);
  app.add_option("-k", settings.k, "The reduction, and the width in \"layers\"")
      ->check(CLI::PositiveNumber);
  app.add_option("--tokens", settings.tokens, "For the expert layer")->check(CLI::PositiveNumber);
  app.add_option("--modes", settings.modes, "What to measure")
      ->check(CLI::IsMember(settings.modes));
  app.add_option("--rounds", settings.rounds, "Turns for each contender")
      ->check(CLI::PositiveNumber);
  app.add_flag("--unpacked", settings.unpacked, "Leave the weights of gemm as they are");
  app.add_flag("--cpu-time", settings.cpu_time,
               "Compare formats by processor time, on a busy host");
  app.add_option("--python", settings.python, "An interpreter with torch, to add it as a rival");
  app.add_option("--rivals", settings.rivals, "ggml, and the types that torch multiplies in")
      ->check(CLI::IsMember(settings.rivals));
  CLI11_PARSE(app, argc, argv);
  try {
    nybl::bench::run(settings);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
