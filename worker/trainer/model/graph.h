// What a model computes, as data. The forward pass, the backward pass and the memory estimate are
// all read from it. Every value is a matrix with a row for each token.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "worker/trainer/kernels/norm_options.h"

namespace ballast {

enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh, kRelu };

// A row for attention holds a token's queries, keys and values, side by side.
struct Heads {
  int64_t queries = 0;
  int64_t key_values = 0;
  int64_t size = 0;

  int64_t query_width() const { return queries * size; }
  int64_t key_width() const { return key_values * size; }
};

namespace op {

struct Input {};

struct Embedding {
  std::string module;
  // Otherwise by token id.
  bool by_position = false;
  // Its row gets no gradient from here. -1 for none.
  int64_t padding_id = -1;
};

// Layers that share an input. Their results lie side by side.
struct Linear {
  std::vector<std::string> modules;
  bool transposed = false;
};

struct RmsNorm {
  std::string module;
  NormOptions options;
};

struct LayerNorm {
  std::string module;
  double epsilon = 0;
};

// An RMSNorm of each of `groups` runs of `size` columns, from `first_column`. Others pass through.
struct GroupRmsNorm {
  std::string module;
  int64_t first_column = 0;
  int64_t groups = 0;
  int64_t size = 0;
  NormOptions options;
};

// RoPE, on the queries and keys.
struct Rotate {
  Heads heads;
  // In Model::ropes.
  int rope = 0;
};

struct Attention {
  Heads heads;
  // Multiplies the scores.
  double scale = 1;
  // How many tokens back each sees, its own included; 0 for all.
  int64_t window = 0;
  double dropout = 0;
};

struct Activate {
  Activation activation;
};

// The activated first half of each row, times the second.
struct Gate {
  Activation activation;
};

struct Dropout {
  double probability = 0;
};

struct Scale {
  double factor = 1;
};

struct Add {};

// The rows that predict a target. Prompts need no logits.
struct SelectTargets {};

// The head, and the sum of the targets' cross-entropies.
struct Loss {};

}  // namespace op

using Op = std::variant<op::Input, op::Embedding, op::Linear, op::RmsNorm, op::LayerNorm,
                        op::GroupRmsNorm, op::Rotate, op::Attention, op::Activate, op::Gate,
                        op::Dropout, op::Scale, op::Add, op::SelectTargets, op::Loss>;

// The index of the node that computes it.
using Value = int;

struct Node {
  Op op;
  std::vector<Value> inputs;
  int64_t width = 0;
  // The last node that reads it, or -1.
  int last_use = -1;

  template <typename... Kinds>
  bool Is() const {
    return (std::holds_alternative<Kinds>(op) || ...);
  }

  // Whether its backward pass yields its result again, so that a later layer need not keep that.
  bool recomputes() const {
    const auto* gate = std::get_if<op::Gate>(&op);
    return gate != nullptr ? gate->activation == Activation::kSilu
                           : std::holds_alternative<op::RmsNorm>(op);
  }
};

// What is all-gathered, run and released together, as FSDP's units are.
struct Unit {
  // Its module, such as "model.layers.3".
  std::string name;
  // In the order in which they run. The first is the output of the unit before.
  std::vector<Node> nodes;
  Value output = 0;

  // Whether that node and the next two are an MLP, whose inner values nothing else reads.
  bool BeginsMlp(Value first) const {
    const auto feeds_only_next = [&](Value index) {
      return nodes[index].last_use == index + 1 && index != output;
    };
    return first + 2 < std::ssize(nodes) && nodes[first].Is<op::Linear>() &&
           nodes[first + 1].Is<op::Gate, op::Activate>() && nodes[first + 2].Is<op::Linear>() &&
           feeds_only_next(first) && feeds_only_next(first + 1);
  }
};

}  // namespace ballast
