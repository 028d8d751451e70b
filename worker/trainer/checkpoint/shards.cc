#include "worker/trainer/checkpoint/shards.h"

#include <algorithm>

#include "common/checkpoint/finite.h"
#include "worker/trainer/base/activity.h"
#include "worker/trainer/format/scalar_type.h"

namespace ballast {

ShardContents::ShardContents(std::vector<StateTensor> state) {
  // Wide types first, so that every tensor is aligned in the file.
  std::ranges::stable_sort(state, std::greater(),
                           [](const StateTensor& tensor) { return tensor.data.element_size(); });
  for (const StateTensor& tensor : state) {
    infos.push_back({.name = tensor.name,
                     .type = ToDType(tensor.data.scalar_type()),
                     .shape = {tensor.data.numel()}});
    tensors.push_back(tensor.data);
  }
}

absl::StatusOr<v1::FileRecord> WriteShard(const Path& path, const ShardContents& contents) {
  ASSIGN_OR_RETURN(SafetensorsWriter writer, SafetensorsWriter::Create(path, contents.infos));
  for (size_t index = 0; index < contents.tensors.size(); ++index) {
    const TensorInfo& info = contents.infos[index];
    for (const at::Tensor& chunk : contents.tensors[index].split(kChunkElements)) {
      const at::Tensor host = chunk.cpu();
      const std::span bytes(static_cast<const char*>(host.data_ptr()), host.nbytes());
      if (info.type == DType::kF32) RETURN_IF_ERROR(CheckFinite(info.name, bytes));
      RETURN_IF_ERROR(writer.Append(bytes.data(), std::ssize(bytes)));
      NoteMove();
    }
  }
  return writer.Finish();
}

absl::Status LoadState(const CheckpointReader& checkpoint, const std::vector<StateTensor>& state) {
  for (const StateTensor& tensor : state) {
    int64_t begin = tensor.begin;
    for (const at::Tensor& chunk : tensor.data.split(kChunkElements)) {
      const at::Tensor host = chunk.is_cpu() ? chunk : at::empty_like(chunk, at::device(at::kCPU));
      RETURN_IF_ERROR(checkpoint.Read(tensor.name, ToDType(host.scalar_type()), begin, host.numel(),
                                      host.data_ptr()));
      chunk.copy_(host);
      begin += host.numel();
      NoteMove();
    }
  }
  return absl::OkStatus();
}

}  // namespace ballast
