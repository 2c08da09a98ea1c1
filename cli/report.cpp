#include "cli/report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

#include "cli/devices.h"

namespace nybl::cli {
namespace {

using Json = nlohmann::ordered_json;
using Texts = std::vector<std::string>;

std::string join(const Texts& texts) {
  std::string result;
  for (const std::string& text : texts) result += (result.empty() ? "" : ", ") + text;
  return result;
}

void print_json(const Json& object) {
  // A file's name need not be UTF-8.
  fmt::print("{}\n", object.dump(-1, ' ', false, Json::error_handler_t::replace));
}

void print_line(std::string_view label, std::string_view text) {
  fmt::print("{:<13}{}\n", label, text);
}

std::string name_of(ActivationKind kind) {
  for (const auto& [name, named] : support::activations_by_name()) {
    if (named.kind == kind) return name;
  }
  return "?";
}

std::string name_of(DType dtype, const std::map<std::string, DType>& names = dtypes_by_name()) {
  for (const auto& [name, named] : names) {
    if (named == dtype) return name;
  }
  return "?";
}

bool has_choice_of_scaling(const Format& w) {
  return w.dtype == DType::fp8 || w.dtype == DType::int4;
}

std::string describe(const Scaling& scaling) {
  const auto side = [](int size) { return size == support::kWhole ? "all" : std::to_string(size); };
  return fmt::format("{} for blocks of {} x {}{}", name_of(scaling.dtype, scale_types_by_name()),
                     side(scaling.block.rows), side(scaling.block.cols),
                     scaling.has_zeros ? ", with zeros" : "");
}

const char* name_of(Precision precision) { return precision == Precision::full ? "full" : "fast"; }
const char* name_of(Metric metric) {
  return metric == Metric::row_norm ? "row_norm" : "difference";
}

double tflops(const Summary& summary, double seconds) { return summary.flops / seconds * 1e-12; }

double gigabytes_per_second(const Summary& summary, double seconds) {
  return (summary.activation_bytes + summary.weight_bytes) / seconds * 1e-9;
}

Json as_json(const Verdict& verdict) {
  return {{"passed", verdict.passed()},    {"metric", name_of(verdict.metric)},
          {"error", verdict.error},        {"tolerance", verdict.tolerance},
          {"compared", verdict.compared},  {"elements", verdict.elements},
          {"unwritten", verdict.unwritten}};
}

Json as_json(const Summary& summary) {
  Json object{{"operation", summary.operation}};
  for (const auto& [name, size] : summary.sizes) object[name] = size;
  if (summary.activation) {
    object.update({{"activation", name_of(*summary.activation)}, {"gated", summary.gated}});
  }
  object.update({{"x", name_of(summary.types.x.dtype)},
                 {"w", name_of(summary.types.w.dtype)},
                 {"out", name_of(summary.types.out)},
                 {"packed", summary.packed}});
  if (has_choice_of_scaling(summary.types.w)) {
    const auto& [block, dtype, has_zeros] = summary.types.w.scaling;
    object["scaling"] = {{"block", {block.rows, block.cols}},
                         {"type", name_of(dtype, scale_types_by_name())},
                         {"zeros", has_zeros}};
  }
  return object;
}

Json call_as_json(const Summary& summary, const Settings& settings, std::size_t workspace_bytes) {
  Json object = as_json(summary);
  object.update({{"precision", name_of(settings.options.precision)},
                 {"batch_invariant", settings.options.batch_invariant},
                 {"config", to_string(settings.options.config)},
                 {"device", cli::name_of(settings.device)},
                 {"hardware", backend_of(settings.device).description},
                 {"workspace_bytes", workspace_bytes}});
  return object;
}

std::string sizes_of(const Summary& summary) {
  Texts sizes;
  for (const auto& [name, size] : summary.sizes) sizes.push_back(fmt::format("{} {}", name, size));
  return join(sizes);
}

void print_call(const Summary& summary, const Settings& settings) {
  print_line(summary.operation, sizes_of(summary));
  if (summary.activation) {
    print_line("activation", name_of(*summary.activation) + (summary.gated ? "" : ", no gate"));
  }
  print_line("types", fmt::format("{} x {}{} -> {}, {} precision", name_of(summary.types.x.dtype),
                                  summary.packed ? "packed " : "", name_of(summary.types.w.dtype),
                                  name_of(summary.types.out), name_of(settings.options.precision)));
  if (has_choice_of_scaling(summary.types.w))
    print_line("scales", describe(summary.types.w.scaling));
  if (settings.options.config != Config{}) print_line("config", to_string(settings.options.config));
  print_line("device", fmt::format("{} ({})", cli::name_of(settings.device),
                                   backend_of(settings.device).description));
}

std::string describe(const Step& step) {
  Texts parts{step.kernel};
  if (!step.tier.empty()) parts.push_back("tier " + step.tier);
  if (step.config != Config{}) parts.push_back(to_string(step.config));
  if (!step.reduction.empty()) parts.push_back("reduction " + step.reduction);
  if (step.blocks != 0) parts.push_back(fmt::format("blocks {}", step.blocks));
  if (step.is_conditional) parts.emplace_back("conditional");
  if (step.claims_tiles) parts.emplace_back("claims tiles");
  if (step.has_head_start) parts.emplace_back("head start");
  return join(parts);
}

}  // namespace

const std::map<std::string, DType>& dtypes_by_name() {
  static const std::map<std::string, DType> dtypes = {
      {"bf16", DType::bf16}, {"f16", DType::f16},     {"f32", DType::f32},  {"mxfp4", DType::mxfp4},
      {"fp8", DType::fp8},   {"nvfp4", DType::nvfp4}, {"int4", DType::int4}};
  return dtypes;
}

const std::map<std::string, DType>& scale_types_by_name() {
  static const std::map<std::string, DType> dtypes = {
      {"bf16", DType::bf16}, {"f16", DType::f16}, {"f32", DType::f32}, {"e8m0", DType::u8}};
  return dtypes;
}

std::string describe(const Summary& summary) { return summary.operation + " " + sizes_of(summary); }

std::string describe(const Verdict& verdict) {
  const char* metric = verdict.metric == Metric::row_norm ? "row error" : "difference";
  std::string text = fmt::format("{}: largest {} {:.2g} (limit {:.2g}) on {} of {} outputs",
                                 verdict.passed() ? "passed" : "FAILED", metric, verdict.error,
                                 verdict.tolerance, verdict.compared, verdict.elements);
  if (verdict.unwritten != 0) text += fmt::format("; {} never written", verdict.unwritten);
  return text;
}

void print_info(bool json) {
  Json objects = Json::array();
  if (!json) print_line("nybl", version());
  for (const BackendInfo& backend : backends()) {
    Texts devices;
    for (const Device device : backend.devices) devices.push_back(name_of(device));
    if (json) {
      objects.push_back({{"name", backend.name},
                         {"built", backend.built},
                         {"devices", devices},
                         {"description", backend.description}});
    } else {
      const std::string state = devices.empty() ? "built, no device" : "runs on " + join(devices);
      print_line(backend.name, (backend.built ? state : "not built") + ": " + backend.description);
    }
  }
  if (json) print_json({{"version", version()}, {"backends", objects}});
}

void print_measurement(const Summary& summary, const Settings& settings,
                       const Measurement& measurement, bool json) {
  const auto& [verdict, seconds, workspace_bytes, weight_copies] = measurement;
  if (json) {
    Json object = call_as_json(summary, settings, workspace_bytes);
    object["check"] = verdict ? as_json(*verdict) : Json();
    if (seconds > 0) {
      object.update({{"microseconds", seconds * 1e6},
                     {"tflops", tflops(summary, seconds)},
                     {"gigabytes_per_second", gigabytes_per_second(summary, seconds)},
                     {"weight_copies", weight_copies}});
    }
    return print_json(object);
  }
  print_call(summary, settings);
  print_line("check", verdict ? describe(*verdict) : "skipped");
  if (seconds == 0) return;
  print_line("time", fmt::format("{:.1f} us, median of {}, cycling through {:.0f} MB of weights",
                                 seconds * 1e6, settings.iterations,
                                 weight_copies * summary.weight_bytes * 1e-6));
  print_line("speed", fmt::format("{:.4g} TFLOP/s, {:.4g} GB/s", tflops(summary, seconds),
                                  gigabytes_per_second(summary, seconds)));
}

void print_steps(Workload& workload, const Settings& settings, bool json) {
  const std::vector<Step> steps = workload.explain(settings.options);
  const std::size_t workspace_bytes = workload.workspace_size(settings.options);
  if (json) {
    Json object = call_as_json(workload.summary(), settings, workspace_bytes);
    Json& objects = object["steps"] = Json::array();
    for (const Step& step : steps) {
      objects.push_back({{"kernel", step.kernel},
                         {"tier", step.tier},
                         {"reduction", step.reduction},
                         {"config", to_string(step.config)},
                         {"blocks", step.blocks},
                         {"is_conditional", step.is_conditional},
                         {"claims_tiles", step.claims_tiles},
                         {"has_head_start", step.has_head_start}});
    }
    return print_json(object);
  }
  print_call(workload.summary(), settings);
  print_line("workspace", fmt::format("{} bytes", workspace_bytes));
  for (int number = 0; const Step& step : steps) {
    print_line(fmt::format("step {}", ++number), describe(step));
  }
}

void print_tuning(const std::vector<TunedShape>& shapes, const std::string& file, bool json) {
  Json objects = Json::array();
  for (const auto& [summary, row, down, configs, default_seconds, best_seconds] : shapes) {
    const auto name = [](const Config& config) {
      return config == Config{} ? "default" : to_string(config);
    };
    const std::string best = name(row.config) + (down ? ", and for down " + name(*down) : "");
    if (json) {
      objects.push_back(as_json(summary));
      objects.back().update({{"configs", configs},
                             {"default_microseconds", default_seconds * 1e6},
                             {"best_microseconds", best_seconds * 1e6},
                             {"best", best}});
    } else {
      fmt::print("{}: {:.1f} -> {:.1f} us with {}\n", describe(summary), default_seconds * 1e6,
                 best_seconds * 1e6, best);
    }
  }
  if (json) return print_json({{"file", file}, {"shapes", objects}});
  fmt::print("Saved. Use it with NYBL_TUNING={}\n", file);
}

}  // namespace nybl::cli
