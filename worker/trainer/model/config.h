// A model's config.json, reduced to what decides the maths.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/trainer/format/safetensors.h"
#include "worker/trainer/model/rope.h"

namespace ballast {

enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh, kRelu };

struct ModelConfig {
  // Otherwise it is Llama-like.
  bool gpt2 = false;

  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int layers = 0;
  int64_t heads = 0;
  int64_t key_value_heads = 0;
  int64_t head_size = 0;
  // A hard limit only for GPT-2, whose positions are learned.
  int64_t max_positions = 0;

  bool tied = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  Activation activation = Activation::kSilu;
  double norm_epsilon = 0;
  double init_deviation = 0;
  // Its embedding gets no gradient from the input. -1 for none.
  int64_t padding_id = -1;
  Rope rope;
  // By layer: how many tokens back attention sees, its own included; 0 for all.
  std::vector<int64_t> windows;
  // By layer: what multiplies the attention scores.
  std::vector<double> score_scales;

  double attention_dropout = 0;
  double residual_dropout = 0;
  double embedding_dropout = 0;

  // What the config says its weights are stored as.
  DType declared_type = DType::kF32;
};

// Refuses, by key, anything that would make transformers compute something else.
absl::StatusOr<ModelConfig> ParseModelConfig(const std::string& json);

}  // namespace ballast
