// A model as the engine knows it: its tensors, and the graph that uses them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ballast/v1/plan.pb.h"
#include "worker/trainer/format/nf4.h"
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
    kOther,
    kLoraA,
    kLoraB,
    // Of an embedding, and rows that replace some of a table's.
    kEmbeddingA,
    kEmbeddingB,
    kTokenRows,
    // DoRA's.
    kMagnitude,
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
  // Any unit may use it, so it stays gathered for the whole pass. It is reduced with unit 0.
  bool shared = false;
  // For an adapter: the weight that it changes, and what its change is multiplied by.
  std::string adapts = {};
  double scale = 1;
  // For a frozen linear layer, ranks keep it so instead of in its `type`.
  Quantization quantization = Quantization::kNone;

  bool quantized() const { return quantization != Quantization::kNone; }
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
  bool dora = false;
  // Pairs of a regular expression for the end of a name, and a value. The first that fits counts.
  std::vector<std::pair<std::string, int64_t>> ranks = {};
  std::vector<std::pair<std::string, double>> alphas = {};
  // As the user named them.
  std::vector<std::string> modules_to_save = {};
  // Those whose rows are trained.
  std::vector<int64_t> tokens = {};
};

struct Model {
  ModelConfig config;
  std::optional<Lora> lora;
  // In the order in which the forward pass uses them. A tied head has no entry.
  std::vector<Parameter> parameters;
  // The embedding, each block, and the head.
  std::vector<Unit> graph;
  std::vector<Rope> ropes;
  // For the transformers engine, whose units have no nodes.
  std::optional<v1::ModuleDescription> module;

  int units() const { return static_cast<int>(graph.size()); }
  int head_unit() const { return units() - 1; }
  const std::string& UnitName(int unit) const { return graph[unit].name; }
  const std::string& head() const { return graph.back().name; }
  std::string head_weight() const { return head() + ".weight"; }
  const Parameter& embedding() const { return parameters.front(); }
  // Null if there is none.
  const Parameter* Find(std::string_view name) const;
  // A frozen embedding has no backward pass.
  int FirstTrainedUnit() const;
  bool TrainsHead() const;
  bool IsQuantized() const;
  int64_t CountParameters(bool trainable_only) const;
};

// In the native families.
inline constexpr char kHead[] = "lm_head";
inline constexpr char kHeadWeight[] = "lm_head.weight";

// What follows a module's name in the names of its adapters, as in PEFT.
inline constexpr char kLoraA[] = ".lora_A.weight";
inline constexpr char kLoraB[] = ".lora_B.weight";
inline constexpr char kEmbeddingA[] = ".lora_embedding_A";
inline constexpr char kEmbeddingB[] = ".lora_embedding_B";
inline constexpr char kMagnitude[] = ".lora_magnitude_vector";
inline constexpr char kTokenRows[] = ".token_adapter.trainable_tokens_delta";

}  // namespace ballast
