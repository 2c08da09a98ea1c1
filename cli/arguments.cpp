#include "cli/arguments.h"

#include <algorithm>
#include <array>
#include <memory>

#include "cli/command.h"

namespace nybl::cli {
namespace {

class InfoCommand final : public Command {
 public:
  explicit InfoCommand(CLI::App& parent)
      : Command(parent, "info", "Show the back ends and their devices") {
    app_.add_flag("--json", json_, "Print one JSON object");
  }

  Invocation invocation() override { return {.action = Info{}, .json = json_}; }

 private:
  bool json_ = false;
};

class GemmCommand final : public OperationCommand {
 public:
  explicit GemmCommand(CLI::App& parent)
      : OperationCommand(parent, "gemm", "Check and time one matrix product") {
    add_sizes(app_, "--shape", shape_, "Tokens, output features and reduction length")
        ->expected(3)
        ->option_text("M N K");
    add_type_flags(activation_types());
    constexpr Order kRows = Order::row_major;
    constexpr Order kColumns = Order::column_major;
    add_choice(app_, "--layout", layout_,
               Names<Layout>{{"TN", {kRows, kRows}},
                             {"TT", {kRows, kColumns}},
                             {"NN", {kColumns, kRows}},
                             {"NT", {kColumns, kColumns}}},
               "TN has K contiguous on both sides; implies --no-pack");
    add_sizes(app_, "--scales", scales_, "Range of the MXFP4 scale bytes (124 127)", 96, 158)
        ->expected(2)
        ->option_text("LOW HIGH");
    app_.add_flag("--bias", bias_, "Add a bias");
    add_run_flags();
    add_config_flags();
  }

 private:
  using Layout = std::array<Order, 2>;

  Action action() override {
    if (scales_[0] > scales_[1]) throw Error("--scales: expected the lower byte first");
    const bool on_cpu = settings_.device.type == DeviceType::cpu;
    GemmRequest request{.extents = on_cpu ? Extents{512, 5760, 2880} : Extents{8192, 8192, 8192},
                        .types = types(DType::mxfp4, DType::mxfp4),
                        .distribution = {.scales = {scales_[0], scales_[1]}},
                        .bias = bias_};
    if (!shape_.empty()) request.extents = {shape_[0], shape_[1], shape_[2]};
    if (layout_) {
      request.x_order = layout_->front();
      request.w_order = layout_->back();
      if (app_.count("--pack") == 0) settings_.pack = false;
    }
    return request;
  }

  std::vector<std::int64_t> shape_;
  std::optional<Layout> layout_;
  std::vector<int> scales_{124, 127};
  bool bias_ = false;
};

class GroupedCommand final : public OperationCommand {
 public:
  explicit GroupedCommand(CLI::App& parent)
      : OperationCommand(parent, "grouped", "Check and time many products in one call") {
    app_.option_defaults()->group(kListGroup);
    add_list_flags();
    app_.option_defaults()->group(kRoutedGroup);
    add_layer_flags(true);
    add_choice(app_, "--projection", down_, Names<bool>{{"gate_up", false}, {"down", true}},
               "Which of the layer's products");
    add_type_flags(activation_types());
    add_run_flags();
    add_config_flags();
    Config& config = settings_.options.config;
    add_pair("--tile_shape_mn", "--tile-m and --tile-n together", [&config](int m, int n) {
      config.tile_m = m;
      config.tile_n = n;
    });
    add_choice(
        app_, "--tensormap_update_mode", config.tensormap_update,
        Names<TensormapUpdate>{{"SMEM", TensormapUpdate::smem}, {"GMEM", TensormapUpdate::gmem}},
        "Where the kernel updates its tensor maps");
  }

 private:
  static constexpr const char* kListGroup = "A list of problems, for gemm_list";
  static constexpr const char* kRoutedGroup = "A routed layer, for grouped_gemm";

  /// Spelt as in CUTLASS's example of grouped GEMM on Hopper.
  void add_list_flags() {
    const Names<DType> inputs{{"BFloat16", DType::bf16}, {"Float16", DType::f16}};
    Names<DType> outputs = inputs;
    outputs["Float32"] = DType::f32;
    const auto orders = [](const char* rows, const char* columns) {
      return Names<Order>{{rows, Order::row_major}, {columns, Order::column_major}};
    };
    app_.add_option("--problem_sizes_mnkl", problems_, "The problems")
        ->option_text("(M,N,K,1),...");
    add_sizes(app_, "--num_groups", count_, "Must equal the number of problems");
    add_choice(app_, "--ab_dtype", list_.in, inputs, "Type of both inputs");
    add_choice(app_, "--a_dtype", a_dtype_, inputs, "As --ab_dtype");
    add_choice(app_, "--b_dtype", b_dtype_, inputs, "As --ab_dtype");
    add_choice(app_, "--c_dtype", list_.out, outputs, "Type of the outputs");
    app_.add_option("--acc_dtype", "Type of the sums")->check(CLI::IsMember({"Float32"}));
    add_choice(app_, "--a_major", list_.x_order, orders("k", "m"), "Contiguous side of A");
    add_choice(app_, "--b_major", list_.w_order, orders("k", "n"), "Contiguous side of B");
    add_choice(app_, "--c_major", list_.out_order, orders("n", "m"), "Contiguous side of C");
    app_.add_option("--alpha", list_.alpha, "Factor of each product (1)");
    app_.add_option("--beta", list_.beta, "Factor of each output's old value (0)");
    app_.add_option("--tolerance", list_.tolerance, "Largest difference from the exact result (0)");
    app_.add_flag("--device_list,!--host_problem_shape_available", list_.on_device,
                  "Keep the list in device memory, or on the host (default)");
  }

  Action action() override {
    const std::string list_flag = first_flag_given(kListGroup);
    const std::string routed_flag = first_flag_given(kRoutedGroup);
    if (routed_flag.empty()) return list_request();
    if (list_flag.empty()) return projection(model_.model(true), tokens_, down_);
    throw Error(list_flag + " is for a list of problems, but " + routed_flag +
                " for a routed layer");
  }

  Request list_request() {
    list_.problems = parse_problem_list(problems_);
    if (count_ && *count_ != std::ssize(list_.problems)) {
      throw Error("--num_groups is " + std::to_string(*count_) + ", but the list has " +
                  std::to_string(list_.problems.size()) + " problems");
    }
    if (a_dtype_ && b_dtype_ && a_dtype_ != b_dtype_) {
      throw Error("--a_dtype and --b_dtype must be the same");
    }
    list_.in = a_dtype_.value_or(b_dtype_.value_or(list_.in));
    return list_;
  }

  ListRequest list_;
  std::string problems_ = "(128,128,128,1),(512,128,128,1),(128,256,128,1)";
  std::optional<std::int64_t> count_;
  std::optional<DType> a_dtype_;
  std::optional<DType> b_dtype_;
  bool down_ = false;
};

class FeedForwardCommand final : public OperationCommand {
 public:
  FeedForwardCommand(CLI::App& parent, bool routed)
      : OperationCommand(parent, routed ? "moe" : "swiglu",
                         routed ? "Check and time a mixture-of-experts layer, with its routing"
                                : "Check and time a SwiGLU block"),
        routed_(routed) {
    add_layer_flags(routed);
    add_type_flags(float_types());
    add_run_flags();
    add_config_flags();
  }

 private:
  Action action() override {
    const Model model = model_.model(routed_);
    return FeedForwardRequest{model, tokens_, types(DType::bf16, model.weights)};
  }

  bool routed_;
};

class TuneCommand final : public OperationCommand {
 public:
  explicit TuneCommand(CLI::App& parent)
      : OperationCommand(parent, "tune", "Find the fastest Configs, and save them in a file") {
    app_.add_option("--file", file_, "The tuning file to write or add to (" + file_ + ")");
    add_sizes(app_, "--shape", shapes_, "A gemm to tune; may be repeated", 1)->option_text("N K");
    add_sizes(app_, "--tokens", token_counts_, "Powers of 2 up to 4096, or to 512 on a CPU", 1)
        ->delimiter(',')
        ->option_text("M,...");
    add_type_flags(activation_types());
    app_.option_defaults()->group(kLayerGroup);
    model_.add_to(app_, true);
    app_.add_flag("--grouped", grouped_, "Tune its two products as grouped_gemm");
    settings_.iterations = 7;
    add_run_flags(1);
  }

 private:
  static constexpr const char* kLayerGroup = "A layer to tune, as moe or swiglu";

  Action action() override {
    const bool has_layer = !first_flag_given(kLayerGroup).empty();
    if (shapes_.empty() && !has_layer) throw Error("tune: give --shape N K or --model");
    if (shapes_.size() % 2 != 0) throw Error("--shape: expected N and K; --tokens gives M");
    if (token_counts_.empty()) {
      const int most = settings_.device.type == DeviceType::cpu ? 512 : 4096;
      for (int tokens = 1; tokens <= most; tokens *= 2) token_counts_.push_back(tokens);
    }
    Tune tune{.shapes = {}, .file = file_};
    for (std::size_t i = 0; i < shapes_.size(); i += 2) {
      for (const std::int64_t tokens : token_counts_) {
        tune.shapes.emplace_back(GemmRequest{.extents = {tokens, shapes_[i], shapes_[i + 1]},
                                             .types = types(DType::bf16, DType::mxfp4)});
      }
    }
    if (has_layer) add_layer(tune.shapes);
    return tune;
  }

  void add_layer(std::vector<Request>& shapes) const {
    const bool routed = grouped_ || model_.preset().experts > 0 || app_.count("--experts") > 0;
    const Model model = model_.model(routed);
    for (const std::int64_t tokens : token_counts_) {
      if (grouped_) {
        for (const bool down : {false, true}) shapes.emplace_back(projection(model, tokens, down));
      } else {
        shapes.emplace_back(FeedForwardRequest{model, tokens, types(DType::bf16, model.weights)});
      }
    }
  }

  std::string file_ = "nybl-tuning.csv";
  std::vector<std::int64_t> shapes_;
  std::vector<std::int64_t> token_counts_;
  bool grouped_ = false;
};

/// CLI11 would show a flag that turns something off as `--flag{false}`.
class HelpFormatter final : public CLI::Formatter {
 public:
  HelpFormatter() { column_width(44); }

  std::string make_option_name(const CLI::Option* option, bool positional) const override {
    return CLI::detail::find_and_replace(Formatter::make_option_name(option, positional), "{false}",
                                         "");
  }
};

}  // namespace

Invocation parse_arguments(int argc, const char* const* argv) {
  CLI::App app("Checks and times nybl's kernels on random data.", "nybl");
  app.set_version_flag("--version", version());
  app.require_subcommand(0, 1);
  app.formatter(std::make_shared<HelpFormatter>());
  InfoCommand info(app);
  GemmCommand gemm(app);
  GroupedCommand grouped(app);
  FeedForwardCommand swiglu(app, false);
  FeedForwardCommand moe(app, true);
  TuneCommand tune(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return {.action = Exit{app.exit(error) == 0 ? 0 : kExitError}};
  }
  for (Command* command :
       std::initializer_list<Command*>{&info, &gemm, &grouped, &swiglu, &moe, &tune}) {
    if (command->was_chosen()) return command->invocation();
  }
  throw Error("expected a subcommand\n\n" + app.help());
}

}  // namespace nybl::cli
