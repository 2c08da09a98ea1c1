// What the subcommands share. Only arguments.cpp includes this, as CLI11 is slow to compile.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cli/arguments.h"
#include "cli/devices.h"
#include "cli/report.h"

namespace nybl::cli {

template <class T>
using Names = std::map<std::string, T>;

inline constexpr std::int64_t kMaxExtent = (std::int64_t{1} << 31) - 1;
inline constexpr std::int64_t kMaxExperts = 4096;
inline constexpr std::int64_t kMaxRuns = 1'000'000;

/// An option that takes one of `names`, in any case, and sets `target` to its value.
template <class Target, class T>
CLI::Option* add_choice(CLI::App& app, const std::string& flags, Target& target,
                        const Names<T>& names, const std::string& help) {
  std::vector<std::string> keys;
  keys.reserve(names.size());
  for (const auto& entry : names) keys.push_back(entry.first);
  const auto assign = [&target, names](const std::string& name) { target = names.at(name); };
  return app.add_option_function<std::string>(flags, assign, help)
      ->transform(CLI::IsMember(keys, CLI::ignore_case))
      ->option_text(CLI::detail::join(keys, "|"));
}

template <class Target>
CLI::Option* add_sizes(CLI::App& app, const std::string& flags, Target& target,
                       const std::string& help, std::int64_t low = 0,
                       std::int64_t high = kMaxExtent) {
  return app.add_option(flags, target, help)->check(CLI::Range(low, high).description(""));
}

inline Names<DType> float_types() {
  Names<DType> types = dtypes_by_name();
  std::erase_if(types, [](const auto& entry) { return Format(entry.second).is_quantized(); });
  return types;
}

inline Names<DType> activation_types() {
  Names<DType> types = float_types();
  types.insert({{"mxfp4", DType::mxfp4}, {"fp8", DType::fp8}});
  return types;
}

/// How FP8 and INT4 weights are scaled.
class ScalingFlags {
 public:
  void add_to(CLI::App& app) {
    add_sizes(app, "--block", block_, "FP8 weights that share a scale (128,128); 0 is a whole side")
        ->expected(2)
        ->delimiter(',')
        ->option_text("N,K");
    add_sizes(app, "--group", group_, "INT4 weights that share a scale (32); 0 is a whole row");
    add_choice(app, "--scale-type", type_, scale_types_by_name(),
               "f32 or e8m0 for FP8 (f32); bf16 or f16 for INT4 (bf16)");
    app.add_flag("--zeros", zeros_, "Give each group of INT4 a zero point");
  }

  Format applied_to(Format w) const {
    const auto expect = [](bool applies, const std::string& flag, const char* format) {
      if (!applies) throw Error(flag + ": expected --w " + format);
    };
    const bool is_fp8 = w.dtype == DType::fp8;
    const bool is_int4 = w.dtype == DType::int4;
    if (!block_.empty()) {
      expect(is_fp8, "--block", "fp8");
      w.scaling.block = {block_[0], block_[1]};
    }
    if (group_) {
      expect(is_int4, "--group", "int4");
      w.scaling.block.cols = *group_;
    }
    if (type_) {
      const bool is_half = type_ == DType::bf16 || type_ == DType::f16;
      expect(is_half ? is_int4 : is_fp8, "--scale-type", is_half ? "int4" : "fp8");
      w.scaling.dtype = *type_;
    }
    if (zeros_) {
      expect(is_int4, "--zeros", "int4");
      w.scaling.has_zeros = true;
    }
    return w;
  }

 private:
  std::vector<int> block_;
  std::optional<int> group_;
  std::optional<DType> type_;
  bool zeros_ = false;
};

/// A preset layer, any of whose sizes may be overridden.
class ModelFlags {
 public:
  void add_to(CLI::App& app, bool routed) {
    const std::string usual = routed ? "gpt-oss-20b" : "qwen3.5-0.8b";
    const auto name_of_entry = [](const auto& entry) { return entry.first; };
    preset_ = support::models().at(usual);
    add_choice(
        app, "--model", preset_, support::models(),
        "The layer (" + usual + "): " + CLI::detail::join(support::models(), name_of_entry, ", "))
        ->option_text("NAME");
    add_sizes(app, "--hidden", hidden_, "Features of the input and output");
    add_sizes(app, "--width", width_, "Features between the two products");
    add_choice(app, "--activation", activation_, support::activations_by_name(),
               "In place of the model's");
    app.add_flag("--no-gate", no_gate_, "Apply the activation to up, and have no gate");
    if (!routed) return;
    add_sizes(app, "--experts", experts_, "Experts", 1, kMaxExperts);
    add_sizes(app, "--top-k", top_k_, "Experts that each token goes to", 1, kMaxExperts);
  }

  const Model& preset() const { return preset_; }

  Model model(bool routed) const {
    Model model = preset_;
    model.hidden = hidden_.value_or(model.hidden);
    model.width = width_.value_or(model.width);
    model.activation = activation_.value_or(model.activation);
    if (no_gate_) {
      model.gated = false;
      model.activation.up_offset = 0;
    }
    model.experts = routed ? experts_.value_or(model.experts) : 0;
    model.top_k = routed ? top_k_.value_or(model.top_k) : 0;
    if (model.experts != preset_.experts) model.routing.groups = model.routing.top_groups = 1;
    if (routed && (model.experts == 0 || model.top_k == 0)) {
      throw Error("--model: this one is dense, so give --experts and --top-k too");
    }
    if (model.top_k > model.experts) {
      throw Error("--top-k: expected at most the " + std::to_string(model.experts) +
                  " experts, got " + std::to_string(model.top_k));
    }
    return model;
  }

 private:
  Model preset_;
  std::optional<Activation> activation_;
  bool no_gate_ = false;
  std::optional<std::int64_t> hidden_;
  std::optional<std::int64_t> width_;
  std::optional<std::int64_t> experts_;
  std::optional<std::int64_t> top_k_;
};

/// The flags of one subcommand. They give an invocation once the command line has been read.
class Command {
 public:
  Command(CLI::App& parent, const std::string& name, const std::string& help)
      : app_(*parent.add_subcommand(name, help)) {}
  virtual ~Command() = default;

  bool was_chosen() const { return app_.parsed(); }
  virtual Invocation invocation() = 0;

 protected:
  CLI::App& app_;
};

/// The flags that every operation takes.
class OperationCommand : public Command {
 public:
  using Command::Command;

  Invocation invocation() final {
    settings_.device = settings_.explain ? find_back_end(device_) : find_device(device_);
    const Action chosen = action();  // It may change the settings.
    return {.action = chosen, .settings = settings_, .json = json_};
  }

 protected:
  virtual Action action() = 0;

  void add_type_flags(const Names<DType>& x_types) {
    add_choice(app_, "--x", x_, x_types, "Type of the activations");
    add_choice(app_, "--w", w_, dtypes_by_name(), "Type of the weights");
    add_choice(app_, "--out", out_, float_types(), "Type of the output");
    scaling_.add_to(app_);
  }

  void add_layer_flags(bool routed) {
    model_.add_to(app_, routed);
    add_sizes(app_, "--tokens", tokens_, "Rows of the input (32)");
  }

  GemmRequest projection(const Model& model, std::int64_t tokens, bool down) const {
    return {.extents = down ? Extents{tokens, model.hidden, model.width}
                            : Extents{tokens, (model.gated ? 2 : 1) * model.width, model.hidden},
            .types = types(DType::bf16, model.weights),
            .routed = support::RouterSpec{model.experts, model.top_k, model.routing}};
  }

  /// Fills in the types that no flag gave, so that they go with those that one did.
  Types types(DType usual_x, const Format& usual_w) const {
    if (w_ && w_ != DType::mxfp4) usual_x = Format(*w_).is_quantized() ? DType::bf16 : *w_;
    const DType x_type = x_.value_or(usual_x);
    const Format x = x_type == DType::fp8 ? support::kFp8Activations : x_type;
    const bool keeps_usual = usual_w.is_quantized() && !x.is_quantized();
    const DType w = w_.value_or(keeps_usual ? usual_w.dtype : x_type);
    return {.x = x,
            .w = scaling_.applied_to(w == usual_w.dtype ? usual_w : w),
            .out = out_.value_or(x.is_quantized() ? DType::bf16 : x_type)};
  }

  void add_run_flags(int fewest_iterations = 0) {
    app_.option_defaults()->group("How to run");
    app_.add_option("--device", device_, "auto (a GPU if there is one), cpu, cuda[:N] or rocm[:N]");
    add_choice(app_, "--precision", settings_.options.precision,
               Names<Precision>{{"full", Precision::full}, {"fast", Precision::fast}},
               "fast also allows FP8 and 8-bit activations");
    app_.add_flag("--pack,!--no-pack", settings_.pack, "Pack the weights first (default)");
    app_.add_flag("!--no-check,!--skip_ref_check", settings_.check, "Only measure");
    app_.add_flag("--use_cold_l2,!--warm", settings_.cold,
                  "Cycle through copies of the weights (default), or keep to one");
    add_sizes(app_, "--iterations", settings_.iterations,
              "Timed runs (" + std::to_string(settings_.iterations) + ")", fewest_iterations,
              kMaxRuns);
    add_sizes(app_, "--warmup,--warmup_iterations", settings_.warmup, "Untimed runs (2)", 0,
              kMaxRuns);
    app_.add_option("--seed", settings_.seed, "Seed of the random data");
    app_.add_flag("--json", json_, "Print one JSON object");
  }

  void add_config_flags() {
    app_.add_flag("--explain", settings_.explain, "Say what would be launched, and run nothing");
    app_.option_defaults()->group("What the library would otherwise choose");
    Config& config = settings_.options.config;
    app_.add_flag("--batch-invariant", settings_.options.batch_invariant,
                  "Make rows independent of M");
    add_sizes(app_, "--tile-m", config.tile_m, "Tokens of a tile", 1);
    add_sizes(app_, "--tile-n", config.tile_n, "Output features of a tile", 1);
    add_sizes(app_, "--tile-k", config.tile_k, "Reduction steps of a tile", 1);
    add_sizes(app_, "--split-k", config.split_k, "Parts that K is split into", 1);
    add_pair("--cluster,--cluster_shape_mn", "Thread blocks that share loads",
             [&config](int m, int n) {
               config.cluster = Cluster{m, n};
             });
  }

  /// Empty if the command line has no flag of that group of the help.
  std::string first_flag_given(const std::string& group) const {
    for (const CLI::Option* option : app_.parse_order()) {
      if (option->get_group() == group) return option->get_name();
    }
    return "";
  }

  void add_pair(const std::string& flags, const std::string& help,
                const std::function<void(int, int)>& take) {
    const auto assign = [take](const std::vector<int>& pair) { take(pair.at(0), pair.at(1)); };
    app_.add_option_function<std::vector<int>>(flags, assign, help)
        ->expected(2)
        ->delimiter(',')
        ->option_text("M,N");
  }

  Settings settings_;
  ModelFlags model_;
  std::int64_t tokens_ = 32;

 private:
  std::string device_ = "auto";
  std::optional<DType> x_;
  std::optional<DType> w_;
  std::optional<DType> out_;
  ScalingFlags scaling_;
  bool json_ = false;
};

}  // namespace nybl::cli
