// A model as the engine knows it: its tensors, and the graph that uses them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ballast/v1/plan.pb.h"
#include "worker/trainer/format/safetensors.h"
#include "worker/trainer/model/graph.h"
#include "worker/trainer/model/rope.h"

namespace ballast {

struct ModelConfig {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  // A hard limit only if it `learns_positions`.
  int64_t max_positions = 0;
  bool learns_positions = false;
  bool tied = false;
  double init_deviation = 0;
  // What the config says its weights are stored as.
  DType declared_type = DType::kF32;
};

struct Parameter {
  enum class Role : uint8_t {
    kLinear,
    kEmbedding,
    kNorm,
    kBias,
    kLoraA,
    kLoraB,
    // Of an embedding, and rows that replace some of a table's.
    kEmbeddingA,
    kEmbeddingB,
    kTokenRows
  };

  // As transformers names it; for an adapter, MODULE.lora_A.weight.
  std::string name;
  Shape shape;
  Role role = Role::kLinear;
  // 0 is the embedding, then one for each block, then the head.
  int unit = 0;
  bool trainable = true;
  // How ranks keep it: fp32 if trainable, else as its file does.
  DType type = DType::kF32;
  // For a matrix that is stored as [in, out].
  bool transposed = false;
  // A base that starts at random draws it from N(0, init_deviation), or else sets it to init_value.
  double init_deviation = 0;
  double init_value = 0;

  int64_t elements() const { return Elements(shape); }
  bool decays() const { return role != Role::kNorm && role != Role::kBias; }
  bool is_adapter() const { return role >= Role::kLoraA; }
  // The name less ".weight" or ".bias".
  std::string module() const { return name.substr(0, name.rfind('.')); }
};

struct Lora {
  int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
  // Divides alpha by the root of the rank instead of the rank.
  bool rank_stabilized = false;
  // As the user named them.
  std::vector<std::string> modules_to_save = {};
  // Those whose rows are trained.
  std::vector<int64_t> tokens = {};

  double scale() const;
};

struct Model {
  ModelConfig config;
  std::optional<Lora> lora;
  // In the order in which the forward pass uses them. A tied head has no entry.
  std::vector<Parameter> parameters;
  // The embedding, each block, and the head.
  std::vector<Unit> graph;
  std::vector<Rope> ropes;

  int units() const { return static_cast<int>(graph.size()); }
  int head_unit() const { return units() - 1; }
  const std::string& UnitName(int unit) const { return graph[unit].name; }
  const Parameter& embedding() const { return parameters.front(); }
  // Null if there is none.
  const Parameter* Find(std::string_view name) const;
  int64_t CountParameters(bool trainable_only) const;
};

inline constexpr char kHead[] = "lm_head";
inline constexpr char kHeadWeight[] = "lm_head.weight";

// What follows a module's name in the names of its adapters, as in PEFT.
inline constexpr char kLoraA[] = ".lora_A.weight";
inline constexpr char kLoraB[] = ".lora_B.weight";
inline constexpr char kEmbeddingA[] = ".lora_embedding_A";
inline constexpr char kEmbeddingB[] = ".lora_embedding_B";
inline constexpr char kTokenRows[] = ".token_adapter.trainable_tokens_delta";

}  // namespace ballast
