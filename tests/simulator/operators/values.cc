#include "tests/simulator/operators/values.h"

#include <ATen/CPUGeneratorImpl.h>

#include <cfloat>
#include <format>

#include "tests/simulator/operators/attention.h"
#include "tests/simulator/runtime/machine.h"

namespace ballast::simulator {
namespace {

at::Tensor Widened(const at::Tensor& x) {
  return x.is_floating_point() && x.element_size() == 2 ? x.to(at::kFloat) : x;
}

// Sums in fp32 and rounds once, as tensor cores do.
void Multiply(const Call& call) {
  const auto [left, right] = FactorsOf(call);
  const at::Tensor product = at::matmul(Widened(left), Widened(right));
  if (!call["beta"].isNone()) {
    product.mul_(call["alpha"].toScalar());
    const at::Scalar beta = call["beta"].toScalar();
    if (!beta.equal(0)) product.add_(call.tensor("self"), beta);
  }
  call.result(0).copy_(product);
}

c10::Stack Drop(const Call& call) {
  const at::Tensor x = call.tensor("input");
  const double share = call["p"].toDouble();
  const at::Tensor kept = at::rand(x.sizes(), at::detail::createCPUGenerator(call.seed)).ge(share);
  return {Widened(x) * kept / (1 - share), kept};
}

at::Tensor Rows(const Call& call, std::string_view argument) {
  const int64_t width = c10::multiply_integers(call["normalized_shape"].toIntVector());
  return Widened(call.tensor(argument)).reshape({-1, width});
}

c10::Stack RmsNorm(const Call& call) {
  const at::Tensor x = Rows(call, "input");
  const double epsilon = call["eps"].toOptional<double>().value_or(FLT_EPSILON);
  const at::Tensor inverse = (x.square().mean(1, true) + epsilon).rsqrt();
  return {call.tensor("weight").defined() ? x * inverse * Rows(call, "weight") : x * inverse,
          inverse};
}

c10::Stack RmsNormBackward(const Call& call) {
  const at::Tensor inverse = call.tensor("rstd").reshape({-1, 1});
  const at::Tensor normed = Rows(call, "input") * inverse;
  const at::Tensor gradient = Rows(call, "grad_out");
  const at::Tensor weighted =
      call.tensor("weight").defined() ? gradient * Rows(call, "weight") : gradient;
  return {(weighted - (normed * (weighted * normed).mean(1, true))) * inverse,
          (gradient * normed).sum(0)};
}

c10::Stack DepthwiseConvolution(const Call& call) {
  const at::Tensor x = Widened(call.tensor("self"));
  const at::Tensor bias = call.tensor("bias");
  return {at::conv2d(x, Widened(call.tensor("weight")), bias.defined() ? Widened(bias) : bias,
                     call["stride"].toIntVector(), call["padding"].toIntVector(),
                     call["dilation"].toIntVector(), x.size(1))};
}

c10::Stack RunOnCpu(const Call& call) {
  // Only CUDA's versions of these mix types, and keep their statistics in fp32.
  const bool widens =
      call.IsAny({"_softmax", "_log_softmax", "_softmax_backward_data", "native_layer_norm",
                  "_log_softmax_backward_data", "native_layer_norm_backward", "sum", "mean"});
  c10::Stack stack;
  for (size_t i = 0; const c10::Argument& argument : call.op.schema().arguments()) {
    c10::IValue value = call.arguments[i];
    if (argument.name() == "generator") value = at::detail::createCPUGenerator(call.seed);
    if (argument.name() == "half_to_float") value = false;
    if (widens && argument.name() == "input_dtype") value = stack[0].toTensor().scalar_type();
    if (widens && !call.op.schema().is_mutable()) value = MapTensors(value, Widened);
    stack.push_back(std::move(value));
    ++i;
  }
  call.op.callBoxed(stack);
  return stack;
}

c10::Stack Compute(const Call& call) {
  if (IsMatmul(call) || IsAttention(call)) {
    IsMatmul(call) ? Multiply(call) : Attend(call);
    return {};
  }
  if (call.name() == "native_dropout") return Drop(call);
  if (call.name() == "_fused_rms_norm") return RmsNorm(call);
  if (call.name() == "_fused_rms_norm_backward") return RmsNormBackward(call);
  if (call.name() == "_conv_depthwise2d") return DepthwiseConvolution(call);
  // Only CUDA's counts integers.
  if (call.name() == "histc") {
    return {call.tensor("self")
                .to(at::kDouble)
                .histc(call["bins"].toInt(), call["min"].toScalar(), call["max"].toScalar())};
  }
  return RunOnCpu(call);
}

}  // namespace

bool IsMatmul(const Call& call) {
  return call.IsAny({"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"});
}

std::array<at::Tensor, 2> FactorsOf(const Call& call) {
  const size_t first = call["beta"].isNone() ? 0 : 1;
  return {call.arguments[first].toTensor(), call.arguments[first + 1].toTensor()};
}

c10::Stack ComputeValues(const Call& call) {
  Call host = call;
  for (c10::Stack* values : {&host.arguments, &host.results}) {
    for (c10::IValue& value : *values) value = MapTensors(value, OnHost);
  }
  c10::Stack made;
  try {
    made = Compute(host);
  } catch (const c10::Error& error) {
    Fault(std::format("the values of {} cannot be computed: {}", call.name(), error.msg()));
  }
  for (size_t i = 0; i < std::min(made.size(), host.results.size()); ++i) {
    if (call.IsArgument(i)) continue;
    const std::vector<at::Tensor> from = TensorsIn(made[i]);
    for (size_t k = 0; const at::Tensor& to : TensorsIn(host.results[i])) {
      to.copy_(from.at(k++).reshape(to.sizes()));
    }
  }
  return made;
}

}  // namespace ballast::simulator
