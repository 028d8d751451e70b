// From a GPU to the host. One engine does all such copies in turn, whatever their streams.
#include <c10/core/Event.h>
#include <c10/cuda/CUDAGuard.h>

#include <thread>

#include "common/base/log.h"
#include "worker/trainer/base/activity.h"
#include "worker/trainer/device/cuda.h"

namespace ballast {
namespace {

// The driver holds up every launch while it pins, so it gets a few milliseconds' worth at a time.
constexpr uintptr_t kPinnedBytes = 32 << 20;
constexpr std::chrono::microseconds kPause(500);

// The pieces are cut where addresses are round, so that no two share a page.
size_t RestOfPiece(const char* at, size_t most) {
  return std::min<size_t>(most, kPinnedBytes - (reinterpret_cast<uintptr_t>(at) % kPinnedBytes));
}

class CudaCopy final : public HostCopy {
 public:
  CudaCopy(std::vector<at::Tensor> tensors, std::span<char> out)
      : tensors_(std::move(tensors)), out_(out) {}

  void Begin() override {
    written_.record(c10::cuda::getCurrentCUDAStream());
    written_.block(stream_);
  }

  void Run() override {
    const c10::cuda::CUDAGuard device(stream_.device_index());
    if (!std::exchange(pinned_, true)) Pin();
    char* next = out_.data();
    for (const at::Tensor& tensor : tensors_) {
      const auto* from = static_cast<const char*>(tensor.const_data_ptr());
      // A copy may not cross from one pinned piece into another.
      for (size_t done = 0; done < tensor.nbytes();) {
        const size_t bytes = RestOfPiece(next, tensor.nbytes() - done);
        C10_CUDA_CHECK(cudaMemcpyAsync(next, from + done, bytes, cudaMemcpyDeviceToHost, stream_));
        next += bytes;
        done += bytes;
      }
    }
    copied_.record(stream_);
    // CUDA's own wait would spin, on a core that the training thread may need.
    while (!copied_.query()) std::this_thread::sleep_for(kPause);
  }

  void End() override { copied_.block(c10::cuda::getCurrentCUDAStream()); }

 private:
  void Pin() const {
    for (std::span<char> rest = out_; !rest.empty();) {
      const size_t bytes = RestOfPiece(rest.data(), rest.size());
      if (cudaHostRegister(rest.data(), bytes, cudaHostRegisterPortable) != cudaSuccess) {
        // Reading the error also clears it.
        return Log("Snapshots go to unpinned memory: ", cudaGetErrorString(cudaGetLastError()));
      }
      rest = rest.subspan(bytes);
      NoteMove();
      if (!rest.empty()) std::this_thread::sleep_for(kPause);
    }
  }

  std::vector<at::Tensor> tensors_;
  std::span<char> out_;
  bool pinned_ = false;
  c10::cuda::CUDAStream stream_ = c10::cuda::getStreamFromPool();
  c10::Event written_{c10::kCUDA};
  c10::Event copied_{c10::kCUDA};
};

}  // namespace

std::unique_ptr<HostCopy> MakeCudaCopy(const std::vector<at::Tensor>& tensors,
                                       std::span<char> out) {
  return std::make_unique<CudaCopy>(tensors, out);
}

at::Tensor ReadFromCuda(const at::Tensor& values) {
  at::Tensor host = at::empty(values.sizes(), at::dtype(values.scalar_type()).pinned_memory(true));
  void* mapped = nullptr;
  C10_CUDA_CHECK(cudaHostGetDevicePointer(&mapped, host.data_ptr(), 0));
  at::Tensor window = at::for_blob(mapped, values.sizes())
                          .options(values.options())
                          .target_device(values.device())
                          .make_tensor();
  // A kernel writes them. A copy would queue behind the gigabytes of a snapshot.
  at::mul_out(window, values, at::scalar_tensor(1));
  c10::cuda::getCurrentCUDAStream().synchronize();
  return host;
}

}  // namespace ballast
