#include "worker/trainer/checkpoint/writer.h"

#include <set>
#include <thread>

#include "common/base/proto_json.h"
#include "common/storage/job_folder.h"
#include "worker/trainer/sharding/shard_layout.h"

namespace ballast {
namespace {

// Unlike std::async's, this future does not wait when it is destroyed: a rank that
// fails must say so at once, however slow the disk.
template <typename Work>
auto InBackground(Work work) {
  std::packaged_task<std::invoke_result_t<Work>()> task(std::move(work));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

void Remove(const Path& folder) {
  std::error_code ignored;
  std::filesystem::remove_all(folder, ignored);
}

// Ranks on other nodes may not see the others' shards.
absl::Status ReadsBack(const Path& shard, const v1::FileRecord& record,
                       const std::vector<StateTensor>& written) {
  RETURN_IF_ERROR(VerifyFile(shard.parent_path(), record));
  ASSIGN_OR_RETURN(const SafetensorsReader reader, SafetensorsReader::Open(shard));
  for (const StateTensor& tensor : written) {
    const at::Tensor copy = at::zeros_like(tensor.data, at::device(at::kCPU));
    if (const SafetensorsReader::Entry* entry = reader.Find(tensor.name)) {
      RETURN_IF_ERROR(reader.Read(*entry, 0, copy.numel(), copy.data_ptr()));
    }
    if (!copy.equal(tensor.data.cpu())) {
      return absl::DataLossError(absl::StrCat(tensor.name, " came back changed."));
    }
  }
  return absl::OkStatus();
}

}  // namespace

CheckpointWriter::CheckpointWriter(Path folder, v1::Manifest draft,
                                   std::function<Shard()> write_shard, Publisher publish,
                                   Collectives& ranks)
    : folder_(std::move(folder)),
      manifest_(std::move(draft)),
      publish_(std::move(publish)),
      ranks_(ranks),
      shard_(InBackground(std::move(write_shard))) {}

bool CheckpointWriter::Busy(absl::Duration patience) const {
  const auto limit = absl::ToChronoMicroseconds(patience);
  return (writing_shards() ? shard_.wait_for(limit) : published_.wait_for(limit)) ==
         std::future_status::timeout;
}

std::optional<absl::Status> CheckpointWriter::Advance() {
  if (!writing_shards()) return ranks_.Agree(published_.get());
  const Shard mine = shard_.get();
  absl::Status status = ranks_.Agree(mine.status());
  if (status.ok()) {
    for (const std::string& record : ranks_.ExchangeText(ToJson(*mine))) {
      status.Update(FromJson(record, *manifest_.add_files()));
    }
  }
  published_ = InBackground([status, leads = ranks_.rank() == 0, folder = folder_,
                             manifest = manifest_, publish = publish_] {
    if (!leads) return status;
    const absl::Status result = status.ok() ? publish(manifest) : status;
    if (!result.ok()) Remove(folder);
    return result;
  });
  return std::nullopt;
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
  const Path file = ShardFile(folder, ranks.rank());
  const CheckpointWriter::Shard shard = WriteShard(file, ShardContents(samples));
  CheckpointWriter writer(
      folder, {}, [shard] { return CheckpointWriter::Shard(shard); },
      [folder](const v1::Manifest& manifest) {
        return PublishFile(folder / kManifestName, EncodeManifest(manifest));
      },
      ranks);
  std::optional<absl::Status> saved;
  while (!saved) saved = writer.Advance();
  RETURN_IF_ERROR(*saved);
  const absl::Status status = ranks.Agree(ReadsBack(file, *shard, samples));
  if (ranks.rank() == 0) Remove(folder);
  return status;
}

}  // namespace ballast
