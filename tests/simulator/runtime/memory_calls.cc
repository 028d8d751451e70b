// The runtime's entry points for memory and copies.
#include <cuda_runtime_api.h>

#include <cstring>

#include "tests/simulator/runtime/launches.h"
#include "tests/simulator/runtime/machine.h"
#include "tests/simulator/runtime/memory.h"

namespace ballast::simulator {
namespace {

bool IsSkipped(size_t bytes) { return TheMachine().dry && bytes > kMostDryBytes; }

cudaError_t Take(void** begin, int device, size_t bytes) {
  *begin = Allocate(device, bytes);
  return *begin != nullptr ? cudaSuccess : Refuse(cudaErrorMemoryAllocation);
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** begin, size_t bytes) { return Take(begin, CurrentDevice(), bytes); }

cudaError_t cudaHostAlloc(void** begin, size_t bytes, unsigned /*flags*/) {
  return Take(begin, kPinned, bytes);
}

cudaError_t cudaFree(void* begin) {
  if (!Reserve(CurrentDevice(), 0)) return Refuse(cudaErrorMemoryAllocation);
  if (begin == nullptr) return cudaSuccess;
  AwaitDevice();
  return Free(begin) ? cudaSuccess : Refuse(cudaErrorInvalidValue);
}

cudaError_t cudaFreeHost(void* begin) { return cudaFree(begin); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  if (!Reserve(CurrentDevice(), 0)) return Refuse(cudaErrorMemoryAllocation);
  *free = FreeBytes(CurrentDevice());
  *total = TheMachine().card(CurrentDevice()).memory_bytes;
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* begin, size_t bytes, unsigned /*flags*/) {
  if (!Pin(begin, bytes)) return Refuse(cudaErrorHostMemoryAlreadyRegistered);
  Count("pin", {.kind = Cost::Kind::kPinning, .bytes = static_cast<double>(bytes)},
        TheMachine().card(CurrentDevice()));
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* begin) {
  return Unpin(begin) ? cudaSuccess : Refuse(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned /*flags*/) {
  *on_device = on_host;
  return AllocationAt(on_host) ? cudaSuccess : Refuse(cudaErrorInvalidValue);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  attributes->device = cudaInvalidDeviceId;
  if (const std::optional<Allocation> within = AllocationAt(address)) {
    const bool pinned = within->device == kPinned;
    attributes->type = pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = pinned ? CurrentDevice() : within->device;
    attributes->devicePointer = const_cast<void*>(address);
    attributes->hostPointer = pinned ? attributes->devicePointer : nullptr;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const std::optional<Allocation> source = AllocationAt(from);
  const std::optional<Allocation> target = AllocationAt(to);
  const bool from_card = source && source->device != kPinned;
  const bool to_card = target && target->device != kPinned;
  // Pageable memory is done with by the time that the call returns.
  std::vector<Use> uses;
  if (source) uses.push_back({from, bytes, false});
  if (target) uses.push_back({to, bytes, true});
  const auto size = static_cast<double>(bytes);
  if (from_card && to_card) {
    Enqueue(stream, "copy", uses, {.bytes = 2 * size});
  } else {
    Enqueue(stream, to_card ? "copy to device" : "copy to host", uses,
            {.kind = Cost::Kind::kTransfer, .bytes = size});
  }
  if (!target) Await(stream);
  if (IsSkipped(bytes)) {
    if (!target) std::memset(to, 0, bytes);
  } else if (target && !to_card) {
    CopyWhenAwaited(stream, to, from, bytes);
  } else {
    std::memmove(to, from, bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  Await(cudaStream_t{});
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int /*to_device*/, const void* from, int /*from_device*/,
                                size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* begin, int value, size_t bytes, cudaStream_t stream) {
  Enqueue(stream, "memset", {{begin, bytes, true}}, {.bytes = static_cast<double>(bytes)});
  if (!IsSkipped(bytes)) std::memset(begin, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* begin, int value, size_t bytes) {
  return cudaMemsetAsync(begin, value, bytes, nullptr);
}

}  // extern "C"
}  // namespace ballast::simulator
