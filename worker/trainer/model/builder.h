// What a family describes its model with. Each layer adds its parameters and its node.
#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "worker/trainer/model/model.h"

namespace ballast {

struct LinearLayer {
  std::string module;
  int64_t width = 0;
};

struct LinearOptions {
  bool bias = false;
  // Whether the matrix is stored as [in, out].
  bool transposed = false;
  // Divides the deviation of random weights.
  double init_divisor = 1;
};

// The names of modules follow the unit's own in a block, and are whole elsewhere.
class UnitBuilder {
 public:
  // Returns the unit's output, given its input.
  using Body = absl::FunctionRef<Value(UnitBuilder& unit, Value x)>;

  // A model is an embedding, whose first table is the tokens', then blocks that differ in no size,
  // then a head, whose body ends before lm_head.
  static void AddEmbedding(Model& model, const std::string& name, Body body);
  static void AddBlock(Model& model, const std::string& name, Body body);
  static void AddHead(Model& model, Body body);

  Value Embedding(op::Embedding embedding, int64_t rows);
  Value Linear(const std::vector<LinearLayer>& layers, Value x, const LinearOptions& options = {});
  Value RmsNorm(const std::string& module, Value x, const NormOptions& options);
  Value LayerNorm(const std::string& module, Value x, double epsilon);
  Value GroupRmsNorm(op::GroupRmsNorm norm, Value x);
  Value Rotate(Value x, const Heads& heads, const Rope& rope);
  Value Attention(Value x, const op::Attention& attention);
  Value Activate(Value x, Activation activation);
  Value Gate(Value x, Activation activation);
  Value Dropout(Value x, double probability);
  Value Scale(Value x, double factor);
  // Fastest with the residual second.
  Value Add(Value x, Value residual);

 private:
  UnitBuilder(Model& model, const std::string& name, std::string prefix);

  Value Append(Op op, std::vector<Value> inputs, int64_t width);
  Parameter& AddParameter(const std::string& module, std::string_view leaf, Shape shape,
                          Parameter::Role role);
  Unit& unit() { return model_.graph.back(); }
  int64_t WidthOf(Value x) { return unit().nodes[x].width; }

  Model& model_;
  std::string prefix_;
};

}  // namespace ballast
