#include "server/api/rows.h"

#include "absl/strings/str_split.h"
#include "common/base/proto_json.h"
#include "common/data/batch_order.h"
#include "common/data/token_format.h"
#include "common/data/vocabulary.h"
#include "common/remote/file_tree.h"
#include "common/remote/s3_store.h"
#include "common/storage/job_folder.h"
#include "server/api/pages.h"

namespace ballast {

namespace {

constexpr int64_t kMostTokensShown = 16 << 10;

// A plan's files, whether they lie at their paths or were uploaded in chunks.
class PlanFiles {
 public:
  PlanFiles(const v1::Plan& plan, Path storage) : plan_(plan), storage_(std::move(storage)) {}

  // Fewer bytes at the file's end.
  absl::StatusOr<std::string> Read(const Path& file, int64_t offset, int64_t limit) {
    ASSIGN_OR_RETURN(const Chunks* found, Find(file));
    std::string bytes;
    const auto append = [&](std::string_view next) {
      bytes += next;
      return absl::OkStatus();
    };
    const int64_t end = std::min(found->bytes, offset + limit);
    for (int64_t at = offset; at < end; at = offset + std::ssize(bytes)) {
      const Path& address = found->addresses.at(at / found->each);
      const int64_t within = at % found->each;
      RETURN_IF_ERROR(
          StoreOf(address).Get(address, within, std::min(end - at, found->each - within), append));
    }
    return bytes;
  }

  template <typename Entry>
  absl::StatusOr<std::vector<Entry>> Entries(const Path& file, int64_t first, int64_t count) {
    constexpr int64_t kSize = sizeof(Entry);
    if (first < 0 || first > INT64_MAX / 2 / kSize || count < 0)
      return absl::DataLossError("The job's token files are damaged.");
    ASSIGN_OR_RETURN(const std::string bytes, Read(file, first * kSize, count * kSize));
    if (std::ssize(bytes) < count * kSize)
      return absl::DataLossError(file.native() + " ends too soon.");
    std::vector<Entry> entries(count);
    std::ranges::copy(bytes, reinterpret_cast<char*>(entries.data()));
    return entries;
  }

 private:
  struct Chunks {
    int64_t bytes = 0;
    int64_t each = INT64_MAX;
    std::vector<Path> addresses;
  };

  absl::StatusOr<const Chunks*> Find(const Path& file) {
    if (const auto known = files_.find(file); known != files_.end()) return &known->second;
    const v1::Upload* upload = UploadOf(plan_.uploads(), file.parent_path());
    if (upload == nullptr) {
      ASSIGN_OR_RETURN(const ObjectStore::Object object, StoreOf(file).Stat(file));
      return &(files_[file] = {.bytes = object.bytes, .addresses = {file}});
    }
    ASSIGN_OR_RETURN(const v1::FileTree tree,
                     ReadTree(StoreOf(storage_), storage_, upload->tree()));
    const auto entry =
        std::ranges::find(tree.entries(), file.lexically_relative(upload->folder()).native(),
                          &v1::FileTree::Entry::path);
    if (entry == tree.entries().end())
      return absl::NotFoundError(file.native() + " was not uploaded.");
    Chunks& chunks =
        files_[file] = {.bytes = entry->bytes(), .each = kTreeChunkBytes, .addresses = {}};
    for (const std::string& hash : entry->chunks())
      chunks.addresses.push_back(ChunkFolder(storage_) / hash);
    return &chunks;
  }

  const v1::Plan& plan_;
  Path storage_;
  std::map<Path, Chunks> files_;
};

class RowReader {
 public:
  RowReader(const v1::JobRecord& record, const Path& storage)
      : record_(record), set_(record.plan().train()), files_(record.plan(), storage) {}

  absl::Status Open() {
    const auto read = [&](const Path& file, int64_t limit) { return files_.Read(file, 0, limit); };
    ASSIGN_OR_RETURN(vocabulary_, Vocabulary::Of(record_.job().spec(), record_.plan(), read));
    const absl::StatusOr<std::string> names = read(set_.path() + ".files", 256 << 20);
    // Earlier releases did not record where rows came from.
    if (absl::IsNotFound(names.status())) return absl::OkStatus();
    RETURN_IF_ERROR(names.status());
    names_ = absl::StrSplit(*names, '\n');
    return absl::OkStatus();
  }

  absl::StatusOr<RowExtent> Locate(int64_t index) {
    ASSIGN_OR_RETURN(const auto extents,
                     files_.Entries<RowExtent>(set_.path() + ".rows", index, 1));
    return extents.front();
  }

  absl::StatusOr<v1::Row> Read(int64_t index) {
    v1::Row row;
    row.set_index(index);
    for (int64_t first = 0; const v1::TokenSet::Source& source : set_.sources()) {
      if (index >= std::exchange(first, first + source.rows())) row.set_source(source.name());
    }
    if (!names_.empty()) {
      ASSIGN_OR_RETURN(const auto places,
                       files_.Entries<RowPlace>(set_.path() + ".places", index, 1));
      if (const RowPlace& place = places.front();
          place.file >= 0 && place.file < std::ssize(names_)) {
        row.set_file(AsUtf8(names_[place.file]));
        row.set_line(place.line);
      }
    }
    ASSIGN_OR_RETURN(const RowExtent extent, Locate(index));
    const int64_t length = std::min(extent.length, kMostTokensShown);
    row.set_truncated(length < extent.length);
    ASSIGN_OR_RETURN(const auto ids,
                     files_.Entries<int32_t>(set_.path() + ".ids", extent.start, length));
    ASSIGN_OR_RETURN(const auto labels,
                     set_.has_labels()
                         ? files_.Entries<int32_t>(set_.path() + ".labels", extent.start, length)
                         : ids);
    const auto is_target = [&](int64_t at) { return at > 0 && labels[at] != kIgnoredLabel; };
    for (int64_t begin = 0, end = 1; begin < length; ++end) {
      // A character may span tokens, and belongs to the piece of its first.
      if (end < length &&
          (is_target(end) == is_target(begin) || vocabulary_.IsWithinCharacter(ids[end])))
        continue;
      v1::SamplePiece& piece = *row.add_pieces();
      piece.set_text(vocabulary_.Decode(std::span(ids).subspan(begin, end - begin)));
      piece.set_target(is_target(std::exchange(begin, end)));
    }
    return row;
  }

 private:
  const v1::JobRecord& record_;
  const v1::TokenSet& set_;
  PlanFiles files_;
  Vocabulary vocabulary_;
  std::vector<std::string> names_;
};

// For a step of an earlier release, which did not record them.
absl::StatusOr<std::vector<int64_t>> GuessRows(const BatchOrder& order, const v1::Step& step,
                                               RowReader& reader) {
  const int64_t per_epoch = CeilDiv(order.rows, order.batch_size);
  const int64_t done = step.step() - 1;
  std::vector<int64_t> rows =
      order.BatchAfter((done / per_epoch * order.rows) + (done % per_epoch * order.batch_size));
  int64_t targets = 0;
  for (const int64_t row : rows) {
    ASSIGN_OR_RETURN(const RowExtent extent, reader.Locate(row));
    targets += extent.targets;
  }
  if (targets == step.target_tokens()) return rows;
  return absl::FailedPreconditionError(
      "An earlier release made that step, and its rows cannot be worked out.");
}

}  // namespace

absl::Status PageOfRows(Core& core, const v1::ListRowsRequest& request,
                        v1::ListRowsResponse& response) {
  v1::JobRecord record;
  std::vector<v1::Step> found;
  RETURN_IF_ERROR(ReadJob(core, request.job_id(), [&](Store& store, const v1::JobRecord& each) {
    record = each;
    found = store.ListSteps(each.job().id(), int64_t{request.step()} - 1, 1);
    return absl::OkStatus();
  }));
  const v1::Job& job = record.job();
  const auto cannot = [&](std::string_view why) {
    return absl::FailedPreconditionError(absl::StrCat(job.id(), " ", why));
  };
  if (!AbilitiesOf(job.spec()).has_fixed_inputs)
    return cannot("runs a command, and only that knows its rows.");
  if (!record.closed_reason().empty()) return cannot("has no files any more.");
  if (!record.has_plan()) return cannot("has not been prepared.");
  if (found.empty() || found.front().step() != request.step()) {
    return Invalid("step is ", request.step(), ", which ", job.id(),
                   " has no record of. It is at step ", job.step(), ".");
  }
  const v1::Step& step = found.front();
  RowReader reader(record, core.storage());
  RETURN_IF_ERROR(reader.Open());
  BatchOrder order = BatchOrder::Of(job.spec(), record.plan().train());
  if (step.rows() > 0) order.batch_size = step.rows();
  if (step.rows() == 0 && job.skipped_steps() > 0)
    return cannot("skipped batches under an earlier release, so its rows cannot be worked out.");
  ASSIGN_OR_RETURN(const std::vector<int64_t> batch,
                   step.rows() > 0 ? order.BatchAfter(step.rows_seen() - step.rows())
                                   : GuessRows(order, step, reader));

  absl::Status status;
  int64_t place = 0;
  const auto fetch = [&](int64_t key, int limit) {
    std::vector<v1::Row> rows;
    size_t bytes = 0;
    for (int64_t next = place = key;
         next < std::ssize(batch) && std::ssize(rows) < limit && status.ok(); ++next) {
      absl::StatusOr<v1::Row> row = reader.Read(batch[next]);
      status = row.status();
      // One more than fits tells that there is another page.
      const bool is_full =
          std::exchange(
              bytes,
              bytes + rows.emplace_back(std::move(row).value_or(v1::Row())).ByteSizeLong()) >=
          kFullPageBytes;
      if (is_full) break;
    }
    return rows;
  };
  RETURN_IF_ERROR(FillPage(request, response, fetch, [&](const v1::Row& row) {
    *response.add_rows() = row;
    return ++place;
  }));
  return status;
}

}  // namespace ballast
