#include "tests/simulator/runtime/launches.h"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

#include "tests/simulator/runtime/machine.h"
#include "tests/simulator/runtime/memory.h"

namespace ballast::simulator {
namespace {

constexpr int kUsualSharedBytes = 48 << 10;

using Body = std::function<void(const Launch&)>;

struct Kernel {
  const char* symbol = nullptr;
  const char* fat_binary = nullptr;
  int most_shared_bytes = kUsualSharedBytes;
  // From the first launch on.
  std::string name = {};
  const Body* body = nullptr;
};

struct Registry {
  std::mutex mutex;
  std::unordered_map<const void*, Kernel> kernels;
  std::map<std::string, Body> bodies;
};

Registry& TheRegistry() {
  static Registry& registry = *new Registry;
  return registry;
}

template <typename T>
T At(const char* bytes, size_t offset) {
  T value;
  std::memcpy(static_cast<void*>(&value), bytes + offset, sizeof value);
  return value;
}

// The newest architecture that the card can run among those in a fat binary; 0 for none. Machine
// code runs within its major version, and PTX on anything later.
int ArchitectureFor(const char* fat_binary, int capability) {
  constexpr uint16_t kPtx = 1;
  const char* entry = fat_binary + At<uint16_t>(fat_binary, 6);
  const char* end = entry + At<uint64_t>(fat_binary, 8);
  int best = 0;
  for (; entry < end; entry += At<uint32_t>(entry, 4) + At<uint64_t>(entry, 8)) {
    const int built_for = At<int32_t>(entry, 28);
    if (built_for <= capability &&
        (At<uint16_t>(entry, 0) == kPtx || built_for / 10 == capability / 10)) {
      best = std::max(best, built_for);
    }
  }
  return best;
}

Kernel* Find(const void* function) {
  Registry& registry = TheRegistry();
  const std::scoped_lock lock(registry.mutex);
  const auto found = registry.kernels.find(function);
  if (found == registry.kernels.end()) return nullptr;
  Kernel& kernel = found->second;
  if (kernel.name.empty()) {
    const std::unique_ptr<char, void (*)(void*)> plain(
        abi::__cxa_demangle(kernel.symbol, nullptr, nullptr, nullptr), std::free);
    kernel.name = plain ? plain.get() : kernel.symbol;
    for (const auto& [part, body] : registry.bodies) {
      if (kernel.name.find(part) != std::string::npos) kernel.body = &body;
    }
  }
  return &kernel;
}

const Card& CurrentCard() { return TheMachine().card(CurrentDevice()); }

cudaError_t WhyNot(const Kernel* kernel, const Launch& launch, size_t shared_bytes) {
  const auto& [grid, block, arguments, stream] = launch;
  if (kernel == nullptr) return cudaErrorInvalidDeviceFunction;
  if (!Reserve(CurrentDevice(), 0)) return cudaErrorMemoryAllocation;
  if (ArchitectureFor(kernel->fat_binary, CurrentCard().capability) == 0) {
    return cudaErrorNoKernelImageForDevice;
  }
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  if (threads == 0 || threads > 1024 || block.z > 64 || std::min({grid.x, grid.y, grid.z}) == 0 ||
      grid.x >= 1U << 31 || std::max(grid.y, grid.z) >= 1U << 16) {
    return cudaErrorInvalidConfiguration;
  }
  if (std::cmp_greater(shared_bytes, kernel->most_shared_bytes)) return cudaErrorInvalidValue;
  return StreamOf(stream).device == CurrentDevice() ? cudaSuccess : cudaErrorInvalidResourceHandle;
}

thread_local OperatorScope* innermost = nullptr;
thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaLaunchConfig_t pushed;

}  // namespace

OperatorScope::OperatorScope() : outer_(std::exchange(innermost, this)) {}

OperatorScope::~OperatorScope() { innermost = outer_; }

void OperatorScope::NoteLaunch(const std::string& kernel, cudaStream_t stream) {
  if (innermost == nullptr) Fault("nothing here can compute the values of the kernel " + kernel);
  ++innermost->launches_;
  innermost->stream_ = stream;
}

void AddKernelBody(const std::string& name_part, Body run) {
  const std::scoped_lock lock(TheRegistry().mutex);
  TheRegistry().bodies[name_part] = std::move(run);
}

cudaError_t Refuse(cudaError_t error) { return last_error = error; }

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

// nvcc's code calls these as a library is loaded. The handle is the wrapper that it passes.
void** __cudaRegisterFatBinary(void* wrapper) { return static_cast<void**>(wrapper); }
void __cudaRegisterFatBinaryEnd(void** /*handle*/) {}
void __cudaUnregisterFatBinary(void** /*handle*/) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void** /*handle*/) { return 1; }

void __cudaRegisterFunction(void** handle, const void* function, char* /*device_function*/,
                            const char* symbol) {
  const std::scoped_lock lock(TheRegistry().mutex);
  TheRegistry().kernels[function] = {.symbol = symbol,
                                     .fat_binary = static_cast<const char*>(handle[1])};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  pushed = {grid, block, shared_bytes, stream, nullptr, 0};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* stream) {
  std::tie(*grid, *block, *shared_bytes, *stream) =
      std::tie(pushed.gridDim, pushed.blockDim, pushed.dynamicSmemBytes, pushed.stream);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  const Kernel* kernel = Find(function);
  const Launch launch{grid, block, arguments, stream};
  if (const cudaError_t error = WhyNot(kernel, launch, shared_bytes)) return Refuse(error);
  kernel->body != nullptr ? (*kernel->body)(launch)
                          : OperatorScope::NoteLaunch(kernel->name, stream);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments,
                          config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  Kernel* kernel = Find(function);
  if (kernel == nullptr) return Refuse(cudaErrorInvalidDeviceFunction);
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (value > CurrentCard().most_shared_bytes) return Refuse(cudaErrorInvalidValue);
  kernel->most_shared_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  const Kernel* kernel = Find(function);
  if (kernel == nullptr) return Refuse(cudaErrorInvalidDeviceFunction);
  const int architecture = ArchitectureFor(kernel->fat_binary, CurrentCard().capability);
  if (architecture == 0) return Refuse(cudaErrorNoKernelImageForDevice);
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = architecture;
  attributes->maxDynamicSharedSizeBytes = kernel->most_shared_bytes;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks,
                                                                   const void* /*function*/,
                                                                   int threads, size_t /*shared*/,
                                                                   unsigned /*flags*/) {
  *blocks = std::clamp(CurrentCard().threads_per_multiprocessor / threads, 1, 16);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace ballast::simulator
