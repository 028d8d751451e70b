#include "worker/trainer/model/projection.h"

#include <algorithm>

namespace ballast {

Projection::Projection(const Model& model, const Weights& weights, const Kernels& kernels,
                       const op::Linear& linear)
    : model_(model), kernels_(kernels), transposed_(linear.transposed) {
  int64_t columns = 0;
  for (const std::string& module : linear.modules) {
    Layer& layer = layers_.emplace_back();
    layer.weight = weights.at(module + ".weight");
    layer.bias = FindWeight(weights, module + ".bias");
    layer.down = FindWeight(weights, module + kLoraA);
    layer.up = FindWeight(weights, module + kLoraB);
    layer.begin = columns;
    layer.width = layer.weight->parameter->shape[transposed_ ? 1 : 0];
    columns += layer.width;
  }
}

std::vector<at::Tensor> Projection::Joined(Weight* Layer::* which,
                                           at::Tensor Weight::* part) const {
  std::vector<at::Tensor> each;
  for (const Layer& layer : layers_) {
    if (layer.*which == nullptr) return {};
    // A frozen layer has no gradient.
    const at::Tensor& tensor = (layer.*which)->*part;
    each.push_back(transposed_ && tensor.defined() ? tensor.t() : tensor);
  }
  const auto apart = [](const at::Tensor& a, const at::Tensor& b) {
    return !a.defined() || !b.defined() || !a.is_alias_of(b) ||
           a.storage_offset() + a.numel() != b.storage_offset();
  };
  if (each.size() == 1 || transposed_ || std::ranges::adjacent_find(each, apart) != each.end()) {
    return each;
  }
  std::vector<int64_t> shape = each[0].sizes().vec();
  shape[0] = layers_.back().begin + layers_.back().width;
  return {each[0].as_strided(shape, each[0].strides())};
}

void Projection::EachMatrix(absl::FunctionRef<void(size_t, const at::Tensor&)> use) const {
  const auto is_quantized = [](const Layer& each) { return each.weight->parameter->quantized(); };
  size_t index = 0;
  if (std::ranges::none_of(layers_, is_quantized)) {
    for (const at::Tensor& matrix : Joined(&Layer::weight, &Weight::value)) use(index++, matrix);
    return;
  }
  for (const Layer& layer : layers_) {
    const at::Tensor matrix = layer.weight->Values(kernels_);
    use(index++, transposed_ ? matrix.t() : matrix);
  }
}

bool Projection::NoteWrite(Weight* Layer::* which) const {
  bool adds = false;
  for (const Layer& layer : layers_) {
    if (layer.*which != nullptr && (layer.*which)->trainable()) adds = (layer.*which)->NoteWrite();
  }
  return adds;
}

bool Projection::NeedsInput() const {
  return std::ranges::any_of(layers_, [](const Layer& layer) {
    return layer.weight->trainable() || (layer.down != nullptr && !layer.dropped.defined());
  });
}

at::Tensor Projection::Forward(const at::Tensor& x, bool drops) {
  at::Tensor y = at::empty({x.size(0), layers_.back().begin + layers_.back().width}, x.options());
  EachMatrix([&](size_t index, const at::Tensor& matrix) {
    kernels_.Multiply(Columns(y, index, matrix), x, matrix.t(), {});
  });
  for (size_t i = 0; const at::Tensor& bias : Joined(&Layer::bias, &Weight::value)) {
    Columns(y, i++, bias).add_(bias);
  }
  for (Layer& layer : layers_) {
    if (layer.down == nullptr) continue;
    if (drops && model_.lora->dropout > 0) {
      std::tie(layer.dropped, layer.mask) = at::native_dropout(x, model_.lora->dropout, true);
    }
    layer.narrow = kernels_.Matmul(layer.Seen(x), layer.down->value.t());
    kernels_.Multiply(layer.Columns(y), layer.narrow, layer.up->value.t(),
                      {.adds = true, .factor = layer.down->scale()});
  }
  return y;
}

at::Tensor Projection::Backward(const at::Tensor& gradient) {
  const int64_t inputs = layers_[0].weight->parameter->shape[transposed_ ? 0 : 1];
  at::Tensor sum = at::empty({gradient.size(0), inputs}, gradient.options());
  EachMatrix([&](size_t index, const at::Tensor& matrix) {
    kernels_.Multiply(sum, Columns(gradient, index, matrix), matrix, {.adds = index > 0});
  });
  for (Layer& layer : layers_) {
    if (layer.down == nullptr) continue;
    const Lora& lora = *model_.lora;
    layer.of_narrow =
        kernels_.Matmul(layer.Columns(gradient), layer.up->value, layer.down->scale());
    if (layer.mask.defined()) {
      sum.add_(at::native_dropout_backward(kernels_.Matmul(layer.of_narrow, layer.down->value),
                                           layer.mask, 1 / (1 - lora.dropout)));
    } else {
      kernels_.Multiply(sum, layer.of_narrow, layer.down->value, {.adds = true});
    }
  }
  return sum;
}

void Projection::WriteGradients(const at::Tensor& gradient, const at::Tensor& x) const {
  bool adds = NoteWrite(&Layer::weight);
  const std::vector<at::Tensor> matrices = Joined(&Layer::weight, &Weight::gradient);
  for (size_t i = 0; i < matrices.size(); ++i) {
    if (!matrices[i].defined()) continue;
    kernels_.Multiply(matrices[i], Columns(gradient, i, matrices[i]).t(), x, {.adds = adds});
  }
  adds = NoteWrite(&Layer::bias);
  const std::vector<at::Tensor> biases = Joined(&Layer::bias, &Weight::gradient);
  for (size_t i = 0; i < biases.size(); ++i) {
    if (!biases[i].defined()) continue;
    const at::Tensor sum = Columns(gradient, i, biases[i]).sum(0, false, at::kFloat);
    adds ? biases[i].add_(sum) : biases[i].copy_(sum);
  }
  for (const Layer& layer : layers_) {
    if (layer.down == nullptr) continue;
    kernels_.Multiply(layer.up->gradient, layer.Columns(gradient).t(), layer.narrow,
                      {.adds = layer.up->NoteWrite(), .factor = layer.down->scale()});
    kernels_.Multiply(layer.down->gradient, layer.of_narrow.t(), layer.Seen(x),
                      {.adds = layer.down->NoteWrite()});
  }
}

}  // namespace ballast
