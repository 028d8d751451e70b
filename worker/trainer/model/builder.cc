#include "worker/trainer/model/builder.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace ballast {

using Role = Parameter::Role;

UnitBuilder::UnitBuilder(Model& model, const std::string& name, std::string prefix)
    : model_(model), prefix_(std::move(prefix)) {
  model.graph.push_back({.name = name, .nodes = {}});
  Append(op::Input{}, {}, model.config.hidden);
}

void UnitBuilder::AddEmbedding(Model& model, const std::string& name, Body body) {
  UnitBuilder builder(model, name, "");
  builder.unit().output = body(builder, 0);
}

void UnitBuilder::AddBlock(Model& model, const std::string& name, Body body) {
  UnitBuilder builder(model, name, name + ".");
  builder.unit().output = body(builder, 0);
}

void UnitBuilder::AddHead(Model& model, Body body) {
  UnitBuilder builder(model, kHead, "");
  const Value x = body(builder, builder.Append(op::SelectTargets{}, {0}, model.config.hidden));
  if (!model.config.tied) {
    builder.AddParameter(kHead, ".weight", {model.config.vocabulary, builder.WidthOf(x)},
                         Role::kEmbedding);
  }
  builder.unit().output = builder.Append(op::Loss{}, {x}, 1);
}

Value UnitBuilder::Append(Op op, std::vector<Value> inputs, int64_t width) {
  const auto index = static_cast<Value>(unit().nodes.size());
  for (const Value input : inputs) unit().nodes[input].last_use = index;
  unit().nodes.push_back({.op = std::move(op), .inputs = std::move(inputs), .width = width});
  return index;
}

Parameter& UnitBuilder::AddParameter(const std::string& module, std::string_view leaf, Shape shape,
                                     Role role) {
  const bool random = role == Role::kLinear || role == Role::kEmbedding;
  model_.parameters.push_back({.name = absl::StrCat(prefix_, module, leaf),
                               .shape = std::move(shape),
                               .role = role,
                               .unit = model_.units() - 1,
                               .init_deviation = random ? model_.config.init_deviation : 0});
  return model_.parameters.back();
}

Value UnitBuilder::Embedding(op::Embedding embedding, int64_t rows) {
  AddParameter(embedding.module, ".weight", {rows, model_.config.hidden}, Role::kEmbedding);
  embedding.module = prefix_ + embedding.module;
  if (embedding.by_position) model_.config.learns_positions = true;
  return Append(std::move(embedding), {}, model_.config.hidden);
}

Value UnitBuilder::Linear(const std::vector<LinearLayer>& layers, Value x,
                          const LinearOptions& options) {
  op::Linear linear{.modules = {}, .transposed = options.transposed};
  int64_t total = 0;
  for (const auto& [module, width] : layers) {
    Parameter& weight = AddParameter(
        module, ".weight", options.transposed ? Shape{WidthOf(x), width} : Shape{width, WidthOf(x)},
        Role::kLinear);
    weight.transposed = options.transposed;
    weight.init_deviation /= options.init_divisor;
    if (options.bias) AddParameter(module, ".bias", {width}, Role::kBias);
    linear.modules.push_back(prefix_ + module);
    total += width;
  }
  return Append(std::move(linear), {x}, total);
}

Value UnitBuilder::RmsNorm(const std::string& module, Value x, const NormOptions& options) {
  AddParameter(module, ".weight", {WidthOf(x)}, Role::kNorm).init_value = 1 - options.offset;
  return Append(op::RmsNorm{.module = prefix_ + module, .options = options}, {x}, WidthOf(x));
}

Value UnitBuilder::LayerNorm(const std::string& module, Value x, double epsilon) {
  AddParameter(module, ".weight", {WidthOf(x)}, Role::kNorm).init_value = 1;
  AddParameter(module, ".bias", {WidthOf(x)}, Role::kBias);
  return Append(op::LayerNorm{.module = prefix_ + module, .epsilon = epsilon}, {x}, WidthOf(x));
}

Value UnitBuilder::GroupRmsNorm(op::GroupRmsNorm norm, Value x) {
  AddParameter(norm.module, ".weight", {norm.size}, Role::kNorm).init_value =
      1 - norm.options.offset;
  norm.module = prefix_ + norm.module;
  return Append(std::move(norm), {x}, WidthOf(x));
}

Value UnitBuilder::Rotate(Value x, const Heads& heads, const Rope& rope) {
  std::vector<Rope>& ropes = model_.ropes;
  const auto index = static_cast<int>(std::ranges::find(ropes, rope) - ropes.begin());
  if (index == std::ssize(ropes)) ropes.push_back(rope);
  return Append(op::Rotate{.heads = heads, .rope = index}, {x}, WidthOf(x));
}

Value UnitBuilder::Attention(Value x, const op::Attention& attention) {
  return Append(attention, {x}, attention.heads.query_width());
}

Value UnitBuilder::Activate(Value x, Activation activation) {
  return Append(op::Activate{activation}, {x}, WidthOf(x));
}

Value UnitBuilder::Gate(Value x, Activation activation) {
  return Append(op::Gate{activation}, {x}, WidthOf(x) / 2);
}

Value UnitBuilder::Dropout(Value x, double probability) {
  return probability == 0 ? x : Append(op::Dropout{probability}, {x}, WidthOf(x));
}

Value UnitBuilder::Scale(Value x, double factor) {
  return Append(op::Scale{factor}, {x}, WidthOf(x));
}

Value UnitBuilder::Add(Value x, Value residual) {
  return Append(op::Add{}, {x, residual}, WidthOf(x));
}

}  // namespace ballast
