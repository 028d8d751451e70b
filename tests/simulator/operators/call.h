#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <string_view>
#include <vector>

namespace ballast::simulator {

// One call of an ATen operator, once its CUDA version has checked it and allocated its results.
struct Call {
  const c10::OperatorHandle& op;
  c10::Stack arguments;
  c10::Stack results = {};
  // Stands for the CUDA generator's seed and offset when the call began.
  uint64_t seed = 0;

  // Without the namespace and the overload.
  std::string_view name() const;
  bool IsAny(std::initializer_list<std::string_view> names) const;
  bool Changes(size_t argument) const;
  // Whether the result is one of the arguments.
  bool IsArgument(size_t result) const {
    return op.schema().returns()[result].alias_info() != nullptr;
  }

  // None if the operator has no such argument.
  c10::IValue operator[](std::string_view argument) const;
  // Undefined for none.
  at::Tensor tensor(std::string_view argument) const;
  at::Tensor result(size_t index) const { return results[index].toTensor(); }
};

// Those that are defined, in a tensor or a list.
std::vector<at::Tensor> TensorsIn(const c10::IValue& value);

template <typename Function>
c10::IValue MapTensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList()) return value;
  const c10::impl::GenericList mapped(value.toList().elementType());
  for (const c10::IValue& each : value.toListRef()) mapped.push_back(MapTensors(each, function));
  return mapped;
}

// A CPU tensor on the same memory.
at::Tensor OnHost(const at::Tensor& tensor);

}  // namespace ballast::simulator
