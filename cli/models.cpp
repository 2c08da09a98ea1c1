#include "cli/models.h"

namespace nybl::cli {
namespace {

Model gpt_oss(std::int64_t experts) {
  return {.hidden = 2880,
          .width = 2880,
          .experts = experts,
          .top_k = 4,
          .weights = DType::mxfp4,
          .biases = true,
          .activation = {.alpha = 1.702F, .limit = 7, .up_offset = 1}};
}

Model deepseek_v3() {
  return {.hidden = 7168,
          .width = 2048,
          .experts = 256,
          .top_k = 8,
          .routing = {.scoring = Scoring::sigmoid, .scale = 2.5F, .groups = 8, .top_groups = 4}};
}

Model deepseek_v4(std::int64_t hidden, std::int64_t width, std::int64_t experts, float scale) {
  return {.hidden = hidden,
          .width = width,
          .experts = experts,
          .top_k = 6,
          .weights = DType::mxfp4,
          .activation = {.limit = 10},
          .routing = {.scoring = Scoring::sqrt_softplus, .scale = scale}};
}

}  // namespace

const std::map<std::string, Model>& models() {
  static const std::map<std::string, Model> presets = {
      {"gpt-oss-20b", gpt_oss(32)},
      {"gpt-oss-120b", gpt_oss(128)},
      {"qwen3-30b-a3b", {.hidden = 2048, .width = 768, .experts = 128, .top_k = 8}},
      {"qwen3.5-0.8b", {.hidden = 1024, .width = 3584}},
      {"mixtral-8x7b", {.hidden = 4096, .width = 14336, .experts = 8, .top_k = 2}},
      {"deepseek-v3", deepseek_v3()},
      {"deepseek-v4-flash", deepseek_v4(4096, 2048, 256, 1.5F)},
      {"deepseek-v4-pro", deepseek_v4(7168, 3072, 384, 2.5F)},
  };
  return presets;
}

const std::map<std::string, Activation>& activations_by_name() {
  static const std::map<std::string, Activation> activations = {
      {"silu", {}},
      {"gelu", {.kind = ActivationKind::gelu}},
      {"gelu_tanh", {.kind = ActivationKind::gelu_tanh}},
      {"relu2", {.kind = ActivationKind::relu2}},
      {"situ", {.kind = ActivationKind::situ}},
      {"swiglustep", {.limit = 7, .kind = ActivationKind::swiglustep}},
  };
  return activations;
}

}  // namespace nybl::cli
