#include "tests/simulator/operators/call.h"

#include <algorithm>

namespace ballast::simulator {

std::string_view Call::name() const {
  return std::string_view(op.schema().name()).substr(std::string_view("aten::").size());
}

bool Call::IsAny(std::initializer_list<std::string_view> names) const {
  return std::ranges::find(names, name()) != names.end();
}

bool Call::Changes(size_t argument) const {
  const c10::AliasInfo* alias = op.schema().arguments()[argument].alias_info();
  return alias != nullptr && alias->isWrite();
}

c10::IValue Call::operator[](std::string_view argument) const {
  const std::optional<int> index = op.schema().argumentIndexWithName(argument);
  return index ? arguments[*index] : c10::IValue();
}

at::Tensor Call::tensor(std::string_view argument) const {
  return (*this)[argument].toOptional<at::Tensor>().value_or(at::Tensor());
}

std::vector<at::Tensor> TensorsIn(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& each : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
    if (each.isTensor() && each.toTensor().defined()) tensors.push_back(each.toTensor());
  }
  return tensors;
}

at::Tensor OnHost(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
  return at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                       tensor.scalar_type());
}

}  // namespace ballast::simulator
