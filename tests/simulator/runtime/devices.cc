// The entry points of CUDA's runtime and driver that tell of devices.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdio>
#include <filesystem>
#include <mutex>

#include "tests/simulator/runtime/launches.h"
#include "tests/simulator/runtime/machine.h"
#include "tests/simulator/runtime/memory.h"

namespace ballast::simulator {
namespace {

// Only now: most programs have no LibTorch, and Python loads it late.
void LoadOperators() {
  static std::once_flag once;
  if (dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) == nullptr) return;
  std::call_once(once, [] {
    Dl_info self{};
    dladdr(reinterpret_cast<void*>(&LoadOperators), &self);
    const auto path = std::filesystem::path(self.dli_fname).replace_filename("liboperators.so");
    if (dlopen(path.c_str(), RTLD_NOW) == nullptr) Fault(dlerror());
  });
}

cudaError_t Initialize() {
  if (TheMachine().driver / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  return TheMachine().visible.empty() ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t CheckDevice(int device) {
  if (const cudaError_t error = Initialize()) return Refuse(error);
  const bool exists = device >= 0 && device < std::ssize(TheMachine().visible);
  return exists ? cudaSuccess : Refuse(cudaErrorInvalidDevice);
}

}  // namespace

extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  *version = TheMachine().driver;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (const cudaError_t error = Initialize()) return Refuse(error);
  LoadOperators();
  *count = static_cast<int>(TheMachine().visible.size());
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = CurrentDevice();
  return CheckDevice(*device);
}

cudaError_t cudaSetDevice(int device) {
  if (const cudaError_t error = CheckDevice(device)) return error;
  CurrentDevice() = device;
  return Reserve(device, 0) ? cudaSuccess : Refuse(cudaErrorMemoryAllocation);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (const cudaError_t error = CheckDevice(device)) return error;
  const Card& card = TheMachine().card(device);
  cudaDeviceProp& p = *properties = {};
  card.name.copy(p.name, sizeof p.name - 1);
  p.pciBusID = TheMachine().visible[device];
  p.uuid.bytes[0] = static_cast<char>(p.pciBusID + 1);
  p.major = card.capability / 10;
  p.minor = card.capability % 10;
  p.totalGlobalMem = card.memory_bytes;
  p.multiProcessorCount = card.multiprocessors;
  p.maxThreadsPerMultiProcessor = card.threads_per_multiprocessor;
  p.maxBlocksPerMultiProcessor = 16;
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = UINT16_MAX;
  p.regsPerBlock = p.regsPerMultiprocessor = 64 << 10;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = card.most_shared_bytes;
  p.unifiedAddressing = p.canMapHostMemory = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp p;
  if (const cudaError_t error = cudaGetDeviceProperties(&p, device)) return error;
  for (const auto& [known, its] : std::initializer_list<std::pair<cudaDeviceAttr, size_t>>{
           {cudaDevAttrComputeCapabilityMajor, p.major},
           {cudaDevAttrComputeCapabilityMinor, p.minor},
           {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
           {cudaDevAttrMaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor},
           {cudaDevAttrMaxThreadsPerBlock, p.maxThreadsPerBlock},
           {cudaDevAttrMaxGridDimX, p.maxGridSize[0]},
           {cudaDevAttrWarpSize, p.warpSize},
           {cudaDevAttrMaxSharedMemoryPerBlock, p.sharedMemPerBlock},
           {cudaDevAttrMaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin},
           {cudaDevAttrMaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor}}) {
    if (known != attribute) continue;
    *value = static_cast<int>(its);
    return cudaSuccess;
  }
  Fault("the device attribute " + std::to_string(attribute) + " is not simulated");
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  std::snprintf(id, size, "0000:%02x:00.0", TheMachine().visible.at(device));
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) {
  *can = 0;
  return cudaSuccess;
}

// LibTorch opens the driver by this library's name, for its context and for the kernels that it
// compiles as it runs.
CUresult cuInit(unsigned /*flags*/) { return static_cast<CUresult>(Initialize()); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = HasContext(device) ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&CurrentDevice());
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* /*image*/) {
  *module = reinterpret_cast<CUmodule>(new char);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule /*module*/, const char* name) {
  *function = reinterpret_cast<CUfunction>(new std::string(name));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void**, void**) {
  OperatorScope::NoteLaunch(*reinterpret_cast<std::string*>(function), stream);
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace ballast::simulator
