#include "support/models.h"

namespace nybl::support {
namespace {

using enum DType;

constexpr Activation kGptOss{.alpha = 1.702F, .limit = 7, .up_offset = 1};
constexpr Activation kSwigluStep{.limit = 7, .kind = ActivationKind::swiglustep};

Model gpt_oss(std::int64_t experts) {
  return {.hidden = 2880,
          .width = 2880,
          .experts = experts,
          .top_k = 4,
          .weights = mxfp4,
          .biases = true,
          .activation = kGptOss};
}

Model deepseek_v3(DType weights) {
  return {.hidden = 7168,
          .width = 2048,
          .experts = 256,
          .top_k = 8,
          .weights = weights,
          .routing = {.scoring = Scoring::sigmoid, .scale = 2.5F, .groups = 8, .top_groups = 4}};
}

Model deepseek_v4(std::int64_t hidden, std::int64_t width, std::int64_t experts, float scale) {
  return {.hidden = hidden,
          .width = width,
          .experts = experts,
          .top_k = 6,
          .weights = mxfp4,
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
      {"deepseek-v3", deepseek_v3(bf16)},
      {"deepseek-v3.2", deepseek_v3(fp8)},
      {"deepseek-v4-flash", deepseek_v4(4096, 2048, 256, 1.5F)},
      {"deepseek-v4-pro", deepseek_v4(7168, 3072, 384, 2.5F)},
      // Hidden, width, experts, top k, weights, and then whether it has a gate and biases.
      {"gemma-4-26b", {2816, 704, 128, 8, bf16, true, false, {.kind = ActivationKind::gelu_tanh}}},
      {"glm-5.2", {6144, 2048, 256, 8, fp8}},
      {"hy3", {4096, 1536, 192, 8, fp8}},
      {"inkling", {6144, 3072, 256, 6, nvfp4}},
      {"kimi-k2.6", {7168, 2048, 384, 8, int4}},
      {"kimi-k3", {3584, 3072, 896, 16, mxfp4, true, false, {.kind = ActivationKind::situ}}},
      {"mimo-v2.5", {4096, 2048, 256, 8, fp8}},
      {"minimax-m2.7", {3072, 1536, 256, 8, fp8}},
      {"minimax-m3", {6144, 3072, 128, 4, bf16, true, false, kGptOss}},
      {"mistral-small-4", {4096, 2048, 128, 4, fp8}},
      {"nemotron-3-super",
       {1024, 2688, 512, 22, nvfp4, false, false, {.kind = ActivationKind::relu2}}},
      {"qwen3-235b-a22b", {4096, 1536, 128, 8, fp8}},
      {"qwen3-next-80b", {2048, 512, 512, 10, fp8}},
      {"qwen3.5-35b", {2048, 512, 256, 8, fp8}},
      {"step-3.7-flash", {4096, 1280, 288, 8, fp8, true, false, kSwigluStep}},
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
      {"swiglustep", kSwigluStep},
  };
  return activations;
}

}  // namespace nybl::support
