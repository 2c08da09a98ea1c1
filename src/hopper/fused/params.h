// The arguments of a fused layer's two kernels.
#pragma once

#include <cuda.h>

#include "core/problem.h"
#include "hopper/fused/layout.h"

namespace nybl::hopper {

inline constexpr int kGateMatrix = 0, kUpMatrix = 1, kDownMatrix = 2;

struct FusedMatrix {
  const std::byte* tiles;  ///< Packed ones; 16-bit weights have a tensor map.
  std::int64_t expert_bytes;
  std::int64_t slab_bytes;
  std::int64_t factors;  ///< Where an expert's row factors start.
  Int4Layout int4;
};

/// Where the two kernels meet.
struct PartialSums {
  float* rows;
  PairRows* of_pair;
  int row_floats;  ///< D, padded to whole slabs.
  int pairs;
  int group_tokens;  ///< The most that a group has.
};

struct FusedParams {
  CUtensorMap maps[3];  ///< Like `matrices`.
  core::Choices choices;
  PartialSums partials;
  FusedMatrix matrices[3];
  core::Array x;
  int d;
  int h;
  int cluster;
  FusedMemory memory;
  bool weighs_input;
  bool has_biases;
  core::Array biases[2];
  Activation activation;
};

struct AddParams {
  PartialSums partials;
  core::Choices choices;
  bool weighs_input;
  core::Array bias;
  core::MutableArray out;
  int d;
  int log_warps = 0;  ///< Of those that share a token's rows.
};

}  // namespace nybl::hopper
