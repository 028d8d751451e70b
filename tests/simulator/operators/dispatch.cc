// Stands in front of every ATen operator that has a CUDA version. That version runs first: it
// checks its arguments, allocates, and launches kernels, which do nothing. If it launched any
// itself, and not only through other operators, its values are then computed on the CPU in the same
// memory.
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <algorithm>

#include "tests/simulator/operators/costs.h"
#include "tests/simulator/operators/values.h"
#include "tests/simulator/runtime/launches.h"
#include "tests/simulator/runtime/memory.h"

namespace ballast::simulator {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

// The CPU's own work, on tensors that only look like the host's.
thread_local bool computing = false;

class Computing {
 public:
  Computing() { computing = true; }
  ~Computing() { computing = false; }

 private:
  at::AutoDispatchBelowADInplaceOrView below_autograd_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

// An operator that works in place may pass its argument on to another that writes it, and must
// still be computed from the values that it was called with.
class Running {
 public:
  explicit Running(const Call& call) : call_(call), outer_(std::exchange(innermost_, this)) {
    if (outer_ != nullptr && !TheMachine().dry) outer_->KeepFrom(call);
  }
  ~Running() { innermost_ = outer_; }

  void Restore() const {
    for (const auto& [tensor, values] : kept_) tensor.copy_(values);
  }

 private:
  static std::vector<at::Tensor> ChangedBy(const Call& call) {
    const bool in_place = !call.arguments.empty() && call.Changes(0);
    return in_place ? TensorsIn(call.arguments[0]) : std::vector<at::Tensor>();
  }

  void KeepFrom(const Call& inner) {
    if (!kept_.empty()) return;
    for (const at::Tensor& ours : ChangedBy(call_)) {
      const auto is_ours = [&](const at::Tensor& theirs) { return theirs.is_alias_of(ours); };
      if (!std::ranges::any_of(ChangedBy(inner), is_ours)) continue;
      const Computing guard;
      kept_.emplace_back(OnHost(ours), OnHost(ours).clone());
    }
  }

  static inline thread_local Running* innermost_ = nullptr;
  const Call& call_;
  Running* outer_;
  std::vector<std::pair<at::Tensor, at::Tensor>> kept_;
};

uint64_t SeedOf(const Call& call, c10::Device device) {
  const at::Generator generator = call["generator"].toOptional<at::Generator>().value_or(
      at::cuda::detail::getDefaultCUDAGenerator(device.index()));
  // The CPU's generator takes only the low half.
  return ((generator.current_seed() * 0x9E3779B97F4A7C15) + generator.get_offset()) *
             0xD1B54A32D192ED03 >>
         32;
}

c10::Device DeviceOf(const Call& call) {
  for (const c10::IValue& argument : call.arguments) {
    for (const at::Tensor& tensor : TensorsIn(argument)) {
      if (tensor.is_cuda()) return tensor.device();
    }
  }
  return {c10::kCUDA, c10::cuda::current_device()};
}

// Small integers and flags decide shapes and branches, so even a dry run computes those. Other
// small results become zeros, and large ones stay untouched.
c10::Stack ComputeDry(const Call& call) {
  const std::vector<Use> uses = UsesOf(call);
  const auto is_small = [](const Use& use) { return use.bytes <= kMostDryBytes; };
  const auto is_discrete = [](const c10::IValue& result) {
    const std::vector<at::Tensor> tensors = TensorsIn(result);
    return result.isBool() || (!tensors.empty() && !tensors[0].is_floating_point());
  };
  if (std::ranges::all_of(uses, is_small) && !call.results.empty() &&
      is_discrete(call.results[0])) {
    return ComputeValues(call);
  }
  for (const Use& use : uses) {
    if (use.writes && is_small(use)) std::memset(const_cast<void*>(use.begin), 0, use.bytes);
  }
  return {};
}

// Its CUDA version would read the size of its result from a kernel that did nothing.
void RunWithUnknownShape(Call& call, c10::Stack& stack) {
  const c10::Device device = DeviceOf(call);
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device.index());
  Enqueue(stream, std::string(call.name()), UsesOf(call), CostOf(call, 1));
  Await(stream);
  c10::Stack made;
  {
    const Computing guard;
    made = ComputeValues(call);
  }
  torch::jit::drop(stack, call.arguments.size());
  for (const c10::IValue& result : made) {
    stack.push_back(MapTensors(result, [&](const at::Tensor& x) { return x.to(device); }));
  }
}

void CheckHostUses(const Call& call) {
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    for (const at::Tensor& tensor : TensorsIn(call.arguments[i])) {
      if (tensor.is_cpu() && tensor.has_storage() && tensor.numel() > 0 &&
          AllocationAt(tensor.const_data_ptr())) {
        UseOnHost(std::string(call.name()), UseOf(tensor, call.Changes(i)));
      }
    }
  }
}

void Simulate(const c10::OperatorHandle& op, DispatchKeySet keys, c10::Stack* stack) {
  const DispatchKeySet rest =
      keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  if (computing) return op.redispatchBoxed(rest, stack);
  Call call{op, torch::jit::last(*stack, op.schema().arguments().size()).vec()};
  if (rest.highestPriorityTypeId() != DispatchKey::CUDA) {
    if (rest.highestPriorityTypeId() == DispatchKey::CPU) CheckHostUses(call);
    return op.redispatchBoxed(rest, stack);
  }
  if (!op.schema().is_mutable() &&
      call.IsAny({"nonzero", "_unique", "_unique2", "unique_dim", "unique_consecutive"})) {
    return RunWithUnknownShape(call, *stack);
  }
  if (op.hasTag(at::Tag::nondeterministic_seeded)) call.seed = SeedOf(call, DeviceOf(call));
  const Running running(call);
  const OperatorScope scope;
  op.redispatchBoxed(rest, stack);
  if (scope.launches() == 0) return;

  call.results = torch::jit::last(*stack, op.schema().returns().size()).vec();
  const c10::DeviceGuard on_its_device(DeviceOf(call));
  const Computing guard;
  Enqueue(scope.stream(), std::string(call.name()), UsesOf(call), CostOf(call, scope.launches()));
  running.Restore();
  const c10::Stack made = TheMachine().dry ? ComputeDry(call) : ComputeValues(call);
  for (size_t i = 0; i < made.size(); ++i) {
    if (made[i].isScalar()) torch::jit::peek(*stack, i, made.size()) = made[i];
  }
}

bool MayLaunch(const c10::OperatorHandle& op) {
  if (!op.hasSchema() || op.operator_name().getNamespace() != "aten") return false;
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  };
  // The factories have a kernel at this key already. They allocate, and call others.
  if (op.hasKernelForDispatchKey(DispatchKey::BackendSelect) || op.hasTag(at::Tag::inplace_view) ||
      std::ranges::any_of(op.schema().returns(), is_view) ||
      op.schema().name() == "aten::record_stream" || op.schema().name() == "aten::resize_") {
    return false;
  }
  return op.hasKernelForDispatchKey(DispatchKey::CUDA) || op.schema().name() == "aten::copy_";
}

[[gnu::constructor]] void Register() {
  // Never destroyed, since threads may dispatch while the process ends.
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten",
                                             DispatchKey::BackendSelect, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findOp(name);
    if (!op || !MayLaunch(*op)) continue;
    library.impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<Simulate>());
  }
}

}  // namespace
}  // namespace ballast::simulator
