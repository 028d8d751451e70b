// The one table of a model's tensors: their names, shapes and units.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ballast/v1/plan.pb.h"
#include "worker/trainer/model/config.h"

namespace ballast {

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

  int units() const { return config.layers + 2; }
  int head_unit() const { return config.layers + 1; }
  // "model.layers.3", for messages and as the start of its parameters' names.
  std::string UnitName(int unit) const;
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

// From the configs in `source` alone; it opens no file.
absl::StatusOr<Model> DescribeModel(const v1::ModelSpec& spec, const v1::ModelSource& source);

}  // namespace ballast
