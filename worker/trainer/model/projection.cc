#include "worker/trainer/model/projection.h"

#include <algorithm>

namespace ballast {

Projection::Projection(const Model& model, const Weights& weights, const Kernels& kernels,
                       const std::vector<std::string>& modules)
    : model_(model), kernels_(kernels) {
  int64_t columns = 0;
  for (const std::string& module : modules) {
    const auto optional = [&](const char* leaf) {
      const auto found = weights.find(module + leaf);
      return found == weights.end() ? nullptr : found->second;
    };
    Layer& layer = layers_.emplace_back();
    layer.weight = weights.at(module + ".weight");
    layer.bias = optional(".bias");
    layer.down = optional(".lora_A.weight");
    layer.up = optional(".lora_B.weight");
    layer.begin = columns;
    layer.width = layer.weight->value.size(model.config.gpt2 ? 1 : 0);
    columns += layer.width;
  }
}

std::vector<at::Tensor> Projection::Matrices(at::Tensor Weight::* part) const {
  std::vector<at::Tensor> each;
  each.reserve(layers_.size());
  for (const Layer& layer : layers_) {
    // GPT-2 stores them transposed, and joined already.
    each.push_back(model_.config.gpt2 ? (layer.weight->*part).t() : layer.weight->*part);
  }
  const auto apart = [](const at::Tensor& a, const at::Tensor& b) {
    return !a.is_alias_of(b) || a.storage_offset() + a.numel() != b.storage_offset();
  };
  if (std::ranges::adjacent_find(each, apart) != each.end()) return each;
  return {each[0].as_strided({layers_.back().begin + layers_.back().width, each[0].size(1)},
                             each[0].strides())};
}

at::Tensor Projection::Forward(const at::Tensor& x, bool drops) {
  at::Tensor y = at::empty({x.size(0), layers_.back().begin + layers_.back().width}, x.options());
  for (size_t i = 0; const at::Tensor& matrix : Matrices(&Weight::value)) {
    kernels_.Multiply(y.narrow(1, layers_[i++].begin, matrix.size(0)), x, matrix.t(), {});
  }
  if (layers_.front().weight->trainable) x_ = x;
  for (Layer& layer : layers_) {
    if (layer.bias != nullptr) layer.Columns(y).add_(layer.bias->value);
    if (layer.down == nullptr) continue;
    layer.input = x;
    if (drops && model_.lora->dropout > 0) {
      std::tie(layer.input, layer.mask) = at::native_dropout(x, model_.lora->dropout, true);
    }
    layer.narrow = kernels_.Product(layer.input, layer.down->value.t());
    kernels_.Multiply(layer.Columns(y), layer.narrow, layer.up->value.t(),
                      {.adds = true, .factor = model_.lora->scale()});
  }
  return y;
}

at::Tensor Projection::Backward(const at::Tensor& gradient) const {
  const auto columns = [&](size_t layer, const at::Tensor& matrix) {
    return gradient.narrow(1, layers_[layer].begin, matrix.size(0));
  };
  if (x_.defined()) {
    bool adds = false;
    for (const Layer& layer : layers_) adds = layer.weight->NoteWrite();
    for (size_t i = 0; const at::Tensor& matrix : Matrices(&Weight::gradient)) {
      kernels_.Multiply(matrix, columns(i++, matrix).t(), x_, {.adds = adds});
    }
  }
  const std::vector<at::Tensor> matrices = Matrices(&Weight::value);
  at::Tensor sum = at::empty({gradient.size(0), matrices[0].size(1)}, gradient.options());
  for (size_t i = 0; i < matrices.size(); ++i) {
    kernels_.Multiply(sum, columns(i, matrices[i]), matrices[i], {.adds = i > 0});
  }
  for (const Layer& layer : layers_) {
    if (layer.bias != nullptr && layer.bias->trainable) {
      layer.bias->AddToGradient(layer.Columns(gradient).sum(0, false, at::kFloat));
    }
    if (layer.down != nullptr) AdapterBackward(layer, layer.Columns(gradient), sum);
  }
  return sum;
}

void Projection::AdapterBackward(const Layer& layer, const at::Tensor& gradient,
                                 const at::Tensor& sum) const {
  const Lora& lora = *model_.lora;
  kernels_.Multiply(layer.up->gradient, gradient.t(), layer.narrow,
                    {.adds = layer.up->NoteWrite(), .factor = lora.scale()});
  const at::Tensor narrow = kernels_.Product(gradient, layer.up->value, lora.scale());
  kernels_.Multiply(layer.down->gradient, narrow.t(), layer.input,
                    {.adds = layer.down->NoteWrite()});
  if (layer.mask.defined()) {
    sum.add_(at::native_dropout_backward(kernels_.Product(narrow, layer.down->value), layer.mask,
                                         1 / (1 - lora.dropout)));
  } else {
    kernels_.Multiply(sum, narrow, layer.down->value, {.adds = true});
  }
}

}  // namespace ballast
