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
  types.erase("mxfp4");
  return types;
}

/// A preset layer, any of whose sizes may be overridden.
class ModelFlags {
 public:
  void add_to(CLI::App& app, bool routed) {
    const std::string usual = routed ? "gpt-oss-20b" : "qwen3.5-0.8b";
    preset_ = models().at(usual);
    add_choice(app, "--model", preset_, models(), "The layer (" + usual + ")");
    add_sizes(app, "--hidden", hidden_, "Features of the input and output");
    add_sizes(app, "--width", width_, "Features between the two products");
    add_choice(app, "--activation", activation_, activations_by_name(), "In place of the model's");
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
  Types types(DType usual_x, DType usual_w) const {
    const bool float_w = w_ && w_ != DType::mxfp4;
    const DType x = x_.value_or(float_w ? *w_ : usual_x);
    return {.x = x,
            .w = w_.value_or(usual_w == DType::mxfp4 ? usual_w : x),
            .out = out_.value_or(x == DType::mxfp4 ? DType::bf16 : x)};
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
  bool json_ = false;
};

}  // namespace nybl::cli
