#include "cli/report.h"

#include <fmt/format.h>

#include <cmath>
#include <string_view>
#include <vector>

#include "cli/devices.h"

namespace nybl::cli {
namespace {

using Texts = std::vector<std::string>;

std::string join(const Texts& texts) {
  std::string result;
  for (const std::string& text : texts) result += (result.empty() ? "" : ", ") + text;
  return result;
}

std::string json_string(std::string_view text) {
  std::string result = "\"";
  for (const unsigned char symbol : text) {
    if (symbol < ' ' || symbol == '"' || symbol == '\\') {
      result += fmt::format("\\u{:04x}", symbol);
    } else {
      result += static_cast<char>(symbol);
    }
  }
  return result + "\"";
}

class JsonObject {
 public:
  JsonObject& raw(std::string_view key, std::string_view json) {
    members_.push_back(fmt::format("{}: {}", json_string(key), json));
    return *this;
  }

  JsonObject& text(std::string_view key, std::string_view value) {
    return raw(key, json_string(value));
  }

  JsonObject& number(std::string_view key, double value) {
    return raw(key, std::isfinite(value) ? fmt::format("{}", value) : "null");
  }

  JsonObject& flag(std::string_view key, bool value) { return raw(key, value ? "true" : "false"); }
  std::string str() const { return "{" + join(members_) + "}"; }

 private:
  Texts members_;
};

std::string name_of(DType dtype) {
  for (const auto& [name, named] : dtypes_by_name()) {
    if (named == dtype) return name;
  }
  return "?";
}

const char* name_of(Precision precision) { return precision == Precision::full ? "full" : "fast"; }
const char* name_of(Metric metric) {
  return metric == Metric::row_norm ? "row_norm" : "difference";
}

double tflops(const Summary& summary, double seconds) { return summary.flops / seconds * 1e-12; }

double gigabytes_per_second(const Summary& summary, double seconds) {
  return (summary.activation_bytes + summary.weight_bytes) / seconds * 1e-9;
}

std::string as_json(const Verdict& verdict) {
  return JsonObject()
      .flag("passed", verdict.passed())
      .text("metric", name_of(verdict.metric))
      .number("error", verdict.error)
      .number("tolerance", verdict.tolerance)
      .number("compared", verdict.compared)
      .number("elements", verdict.elements)
      .number("unwritten", verdict.unwritten)
      .str();
}

JsonObject start_object(const Summary& summary) {
  JsonObject object;
  object.text("operation", summary.operation);
  for (const auto& [name, size] : summary.sizes) object.number(name, size);
  object.text("x", name_of(summary.types.x))
      .text("w", name_of(summary.types.w))
      .text("out", name_of(summary.types.out))
      .flag("packed", summary.packed);
  return object;
}

std::string sizes_of(const Summary& summary) {
  Texts sizes;
  for (const auto& [name, size] : summary.sizes) sizes.push_back(fmt::format("{} {}", name, size));
  return join(sizes);
}

void print_json(const Summary& summary, const Settings& settings, const Measurement& measurement) {
  JsonObject object = start_object(summary);
  object.text("precision", name_of(settings.options.precision))
      .flag("batch_invariant", settings.options.batch_invariant)
      .text("config", to_string(settings.options.config))
      .text("device", cli::name_of(settings.device))
      .text("hardware", backend_of(settings.device).description)
      .number("workspace_bytes", measurement.workspace_bytes)
      .raw("check", measurement.verdict ? as_json(*measurement.verdict) : "null");
  if (measurement.seconds > 0) {
    object.number("microseconds", measurement.seconds * 1e6)
        .number("tflops", tflops(summary, measurement.seconds))
        .number("gigabytes_per_second", gigabytes_per_second(summary, measurement.seconds))
        .number("weight_copies", measurement.weight_copies);
  }
  fmt::print("{}\n", object.str());
}

void print_line(std::string_view label, std::string_view text) {
  fmt::print("{:<13}{}\n", label, text);
}

void print_text(const Summary& summary, const Settings& settings, const Measurement& measurement) {
  print_line(summary.operation, sizes_of(summary));
  print_line("types", fmt::format("{} x {}{} -> {}, {} precision", name_of(summary.types.x),
                                  summary.packed ? "packed " : "", name_of(summary.types.w),
                                  name_of(summary.types.out), name_of(settings.options.precision)));
  if (settings.options.config != Config{}) print_line("config", to_string(settings.options.config));
  print_line("device", fmt::format("{} ({})", cli::name_of(settings.device),
                                   backend_of(settings.device).description));
  print_line("check", measurement.verdict ? describe(*measurement.verdict) : "skipped");
  if (measurement.seconds == 0) return;
  print_line("time", fmt::format("{:.1f} us, median of {}, cycling through {:.0f} MB of weights",
                                 measurement.seconds * 1e6, settings.iterations,
                                 measurement.weight_copies * summary.weight_bytes * 1e-6));
  print_line("speed",
             fmt::format("{:.4g} TFLOP/s, {:.4g} GB/s", tflops(summary, measurement.seconds),
                         gigabytes_per_second(summary, measurement.seconds)));
}

}  // namespace

const std::map<std::string, DType>& dtypes_by_name() {
  static const std::map<std::string, DType> dtypes = {
      {"bf16", DType::bf16}, {"f16", DType::f16}, {"f32", DType::f32}, {"mxfp4", DType::mxfp4}};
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
  Texts objects;
  if (!json) print_line("nybl", version());
  for (const BackendInfo& backend : backends()) {
    Texts devices;
    for (const Device device : backend.devices) {
      devices.push_back(json ? json_string(name_of(device)) : name_of(device));
    }
    if (json) {
      objects.push_back(JsonObject()
                            .text("name", backend.name)
                            .flag("built", backend.built)
                            .raw("devices", "[" + join(devices) + "]")
                            .text("description", backend.description)
                            .str());
    } else {
      const std::string state = devices.empty() ? "built, no device" : "runs on " + join(devices);
      print_line(backend.name, (backend.built ? state : "not built") + ": " + backend.description);
    }
  }
  if (!json) return;
  JsonObject object;
  object.text("version", version()).raw("backends", "[" + join(objects) + "]");
  fmt::print("{}\n", object.str());
}

void print_measurement(const Summary& summary, const Settings& settings,
                       const Measurement& measurement, bool json) {
  (json ? print_json : print_text)(summary, settings, measurement);
}

void print_tuning(const std::vector<TunedShape>& shapes, const std::string& file, bool json) {
  Texts objects;
  for (const auto& [summary, row, configs, default_seconds, best_seconds] : shapes) {
    const std::string best = row.config == Config{} ? "default" : to_string(row.config);
    if (json) {
      objects.push_back(start_object(summary)
                            .number("configs", configs)
                            .number("default_microseconds", default_seconds * 1e6)
                            .number("best_microseconds", best_seconds * 1e6)
                            .text("best", best)
                            .str());
    } else {
      fmt::print("{}: {:.1f} -> {:.1f} us with {}\n", describe(summary), default_seconds * 1e6,
                 best_seconds * 1e6, best);
    }
  }
  JsonObject object;
  object.text("file", file).raw("shapes", "[" + join(objects) + "]");
  fmt::print("{}\n", json ? object.str() : "Saved. Use it with NYBL_TUNING=" + file);
}

}  // namespace nybl::cli
