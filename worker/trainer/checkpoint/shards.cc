#include "worker/trainer/checkpoint/shards.h"

#include <algorithm>
#include <set>

#include "common/proto_json.h"
#include "worker/trainer/format/scalar_type.h"
#include "worker/trainer/sharding/shard_layout.h"

namespace ballast {
namespace {

absl::StatusOr<v1::FileRecord> WriteShard(const Path& path, std::vector<StateTensor> state) {
  // Wide types first, so that every tensor is aligned in the file.
  std::ranges::stable_sort(state, std::greater(),
                           [](const StateTensor& tensor) { return tensor.data.element_size(); });
  std::vector<TensorInfo> infos;
  infos.reserve(state.size());
  for (const StateTensor& tensor : state) {
    infos.push_back({.name = tensor.name,
                     .type = ToDType(tensor.data.scalar_type()),
                     .shape = {tensor.data.numel()}});
  }
  RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  ASSIGN_OR_RETURN(SafetensorsWriter writer, SafetensorsWriter::Create(path, infos));
  for (const StateTensor& tensor : state) {
    for (const at::Tensor& chunk : tensor.data.split(kChunkElements)) {
      const at::Tensor host = chunk.cpu();
      RETURN_IF_ERROR(writer.Append(host.data_ptr(), host.numel() * host.element_size()));
    }
  }
  return writer.Finish();
}

// The first error that any rank has.
absl::Status Agree(const absl::Status& mine, Collectives& ranks) {
  for (const std::string& error : ranks.ExchangeText(std::string(mine.message()))) {
    if (!error.empty()) return absl::UnavailableError(error);
  }
  return absl::OkStatus();
}

// Collective, so that no rank writes there again before it is gone.
void Remove(const Path& folder, Collectives& ranks) {
  std::error_code ignored;
  if (ranks.rank() == 0) std::filesystem::remove_all(folder, ignored);
  Agree(absl::OkStatus(), ranks).IgnoreError();
}

absl::Status ReadsBack(const Path& folder, const std::vector<StateTensor>& written,
                       const Collectives& ranks) {
  ASSIGN_OR_RETURN(const CheckpointReader reader, CheckpointReader::Open(folder));
  RETURN_IF_ERROR(reader.Verify(ranks.rank(), ranks.size()));
  for (const StateTensor& tensor : written) {
    const StateTensor copy{.name = tensor.name, .data = at::zeros_like(tensor.data)};
    RETURN_IF_ERROR(LoadState(reader, {copy}));
    if (!copy.data.equal(tensor.data)) {
      return absl::DataLossError(absl::StrCat(tensor.name, " came back changed."));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Manifest> SaveCheckpoint(const Path& folder, v1::Manifest manifest,
                                            const std::vector<StateTensor>& state,
                                            Collectives& ranks) {
  const absl::StatusOr<v1::FileRecord> mine =
      WriteShard(folder / absl::StrCat("rank-", ranks.rank(), ".safetensors"), state);
  absl::Status status = Agree(mine.status(), ranks);
  if (status.ok()) {
    for (const std::string& record : ranks.ExchangeText(ToJson(*mine))) {
      status.Update(FromJson(record, *manifest.add_files()));
    }
    if (status.ok() && ranks.rank() == 0) {
      status = PublishFile(folder / kManifestName, EncodeManifest(manifest));
    }
    status = Agree(status, ranks);
  }
  if (status.ok()) return manifest;
  Remove(folder, ranks);
  return status;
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
    }
  }
  return absl::OkStatus();
}

absl::Status ProveSavable(const Path& folder, const std::vector<StateTensor>& state,
                          Collectives& ranks) {
  std::set<std::string> kinds;
  std::vector<StateTensor> samples;
  for (const StateTensor& tensor : state) {
    const std::string kind = tensor.name.substr(0, tensor.name.find('/'));
    if (!kinds.insert(kind).second) continue;
    // A pattern, since moments are all zero now and would prove nothing.
    samples.push_back({.name = StateName(kind, absl::StrCat("sample of rank ", ranks.rank())),
                       .data = at::arange(kBlock).to(tensor.data.options())});
  }
  RETURN_IF_ERROR(SaveCheckpoint(folder, {}, samples, ranks).status());
  const absl::Status status = Agree(ReadsBack(folder, samples, ranks), ranks);
  Remove(folder, ranks);
  return status;
}

}  // namespace ballast
