#include "common/remote/s3_store.h"

#include <aws/core/Aws.h>
#include <aws/core/auth/AWSCredentialsProviderChain.h>
#include <aws/core/client/DefaultRetryStrategy.h>
#include <aws/core/utils/HashingUtils.h>
#include <aws/core/utils/stream/PreallocatedStreamBuf.h>
#include <aws/s3/S3Client.h>
#include <aws/s3/model/AbortMultipartUploadRequest.h>
#include <aws/s3/model/CompleteMultipartUploadRequest.h>
#include <aws/s3/model/CreateMultipartUploadRequest.h>
#include <aws/s3/model/DeleteObjectRequest.h>
#include <aws/s3/model/GetObjectRequest.h>
#include <aws/s3/model/HeadObjectRequest.h>
#include <aws/s3/model/ListMultipartUploadsRequest.h>
#include <aws/s3/model/ListObjectsV2Request.h>
#include <aws/s3/model/PutObjectRequest.h>
#include <aws/s3/model/UploadPartRequest.h>
#include <malloc.h>
#include <openssl/evp.h>

#include <deque>
#include <future>
#include <semaphore>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "common/base/parallel.h"
#include "common/base/units.h"
#include "common/storage/folder_store.h"

namespace ballast {
namespace {

namespace model = Aws::S3::Model;

constexpr int64_t kPartBytes = 8 << 20;
constexpr int64_t kMostParts = 10'000;
// A transfer can always have one, so that slow ones starve no other. These bound the memory.
constexpr size_t kPartsAtOnce = 4;
constexpr int kSpareParts = 6;

void StartSdk() {
  static const auto* const kOptions = new Aws::SDKOptions();
  static std::once_flag once;
  std::call_once(once, [] {
    // Or glibc learns to take parts from each thread's own heap, where they stay once freed.
    mallopt(M_MMAP_THRESHOLD, kPartBytes / 4);
    Aws::InitAPI(*kOptions);
  });
}

template <typename Request>
Request RequestFor(const Path& address) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(address.native().substr(kS3Scheme.size()), absl::MaxSplits('/', 1));
  Request request;
  request.SetBucket(parts.first);
  if constexpr (requires { request.SetKey(""); }) {
    request.SetKey(parts.second);
  } else {
    request.SetPrefix(parts.second.empty() ? "" : parts.second + "/");
  }
  return request;
}

template <typename Outcome>
absl::Status StatusOf(const Outcome& outcome, const Path& address) {
  if (outcome.IsSuccess()) return absl::OkStatus();
  const auto& error = outcome.GetError();
  const int code = static_cast<int>(error.GetResponseCode());
  const std::string& name = error.GetExceptionName();
  if (code == 404 && name != "NoSuchBucket" && name != "NoSuchUpload") {
    return absl::NotFoundError(address.native() + ": No such object");
  }
  if (code == 416) return absl::DataLossError(address.native() + " is cut short.");
  // Without an answer, the message is the HTTP library's.
  const std::string why =
      code < 300 ? error.GetMessage() : absl::StrCat("HTTP ", code, name.empty() ? "" : " ", name);
  return absl::UnavailableError(absl::StrCat(address.native(), ": ", why));
}

// Memory for one part.
class Part {
 public:
  // Null if it would be a spare, and there is none.
  static std::shared_ptr<Part> Take(int64_t bytes, bool spare) {
    return !spare || Spares().try_acquire() ? std::make_shared<Part>(bytes, spare) : nullptr;
  }
  Part(int64_t bytes, bool spare) : data_(new char[bytes]), bytes_(bytes), spare_(spare) {}
  ~Part() {
    if (spare_) Spares().release();
  }

  std::span<char> data() { return {data_.get(), bytes_}; }

  // Sends it as the request's body, which the store checks against its MD5.
  template <typename Request, typename Call>
  auto Send(Request& request, const Call& call) {
    std::string md5(16, '\0');
    EVP_Digest(data_.get(), bytes_, reinterpret_cast<unsigned char*>(md5.data()), nullptr,
               EVP_md5(), nullptr);
    Aws::Utils::Stream::PreallocatedStreamBuf buffer(reinterpret_cast<unsigned char*>(data_.get()),
                                                     bytes_);
    request.SetBody(std::make_shared<Aws::IOStream>(&buffer));
    request.SetContentLength(static_cast<int64_t>(bytes_));
    request.SetContentMD5(absl::Base64Escape(md5));
    return call();
  }

 private:
  static std::counting_semaphore<>& Spares() {
    static std::counting_semaphore<> spares(kSpareParts);
    return spares;
  }

  std::unique_ptr<char[]> data_;
  size_t bytes_;
  bool spare_;
};

// Moves `bytes` in parts. `begin` and `end` run on this thread, in order, and `move` on others.
absl::Status InParts(int64_t bytes, int64_t part_bytes,
                     const std::function<absl::Status(Part&)>& begin,
                     const std::function<absl::Status(int64_t index, Part&)>& move,
                     const std::function<absl::Status(Part&)>& end) {
  std::deque<std::pair<std::shared_ptr<Part>, std::future<absl::Status>>> moving;
  for (int64_t index = 0; index * part_bytes < bytes || !moving.empty();) {
    const int64_t size = std::min(part_bytes, bytes - (index * part_bytes));
    const std::shared_ptr<Part> part =
        size > 0 && moving.size() < kPartsAtOnce ? Part::Take(size, !moving.empty()) : nullptr;
    if (part) {
      RETURN_IF_ERROR(begin(*part));
      moving.emplace_back(part, std::async(std::launch::async, move, index++, std::ref(*part)));
      continue;
    }
    RETURN_IF_ERROR(moving.front().second.get());
    RETURN_IF_ERROR(end(*moving.front().first));
    moving.pop_front();
  }
  return absl::OkStatus();
}

absl::Status Nothing(Part& /*part*/) { return absl::OkStatus(); }

Aws::S3::S3ClientConfiguration Configure(const std::string& endpoint) {
  StartSdk();
  // Another maker's store has no use for a region from Amazon's metadata service.
  Aws::S3::S3ClientConfiguration settings(
      Aws::Client::ClientConfigurationInitValues{.shouldDisableIMDS = !endpoint.empty()});
  settings.endpointOverride = endpoint;
  settings.useVirtualAddressing = endpoint.empty();
  settings.connectTimeoutMs = 3'000;
  // Of silence, not of a whole request.
  settings.requestTimeoutMs = 20'000;
  settings.maxConnections = 64;
  // Within a second. Our callers know how long an outage is worth waiting for.
  settings.retryStrategy = std::make_shared<Aws::Client::DefaultRetryStrategy>(/*maxRetries=*/5);
  // Not every store knows the newer checksums.
  settings.checksumConfig.requestChecksumCalculation =
      Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED;
  settings.checksumConfig.responseChecksumValidation =
      Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED;
  settings.payloadSigningPolicy = Aws::Client::AWSAuthV4Signer::PayloadSigningPolicy::Never;
  return settings;
}

class S3Store final : public ObjectStore {
 public:
  explicit S3Store(const std::string& endpoint) : client_(Configure(endpoint)) {}

  absl::Status Put(const Path& address, int64_t bytes, const Source& source) override {
    if (bytes > kPartBytes) return PutInParts(address, bytes, source);
    const std::shared_ptr<Part> part = Part::Take(bytes, /*spare=*/false);
    if (bytes > 0) RETURN_IF_ERROR(source(part->data()));
    auto request = RequestFor<model::PutObjectRequest>(address);
    return StatusOf(part->Send(request, [&] { return client_.PutObject(request); }), address);
  }

  absl::Status Get(const Path& address, int64_t offset, int64_t bytes, const Sink& sink) override {
    const auto get = [&](int64_t index, Part& part) {
      const int64_t first = offset + (index * kPartBytes);
      const int64_t size = std::ssize(part.data());
      auto request = RequestFor<model::GetObjectRequest>(address);
      request.SetRange(absl::StrCat("bytes=", first, "-", first + size - 1));
      auto outcome = client_.GetObject(request);
      RETURN_IF_ERROR(StatusOf(outcome, address));
      if (outcome.GetResult().GetContentLength() < size) {
        return absl::DataLossError(address.native() + " is cut short.");
      }
      if (outcome.GetResult().GetBody().read(part.data().data(), size)) return absl::OkStatus();
      return absl::UnavailableError(address.native() + ": the download broke off");
    };
    return InParts(bytes, kPartBytes, Nothing, get,
                   [&](Part& part) { return sink({part.data().data(), part.data().size()}); });
  }

  absl::StatusOr<Object> Stat(const Path& address) override {
    const auto outcome = client_.HeadObject(RequestFor<model::HeadObjectRequest>(address));
    RETURN_IF_ERROR(StatusOf(outcome, address));
    return Object{.path = address.filename(),
                  .bytes = outcome.GetResult().GetContentLength(),
                  .modified = absl::FromUnixMillis(outcome.GetResult().GetLastModified().Millis())};
  }

  absl::StatusOr<std::vector<std::string>> Names(const Path& folder) override {
    ASSIGN_OR_RETURN(const std::vector<Object> objects, List(folder, /*deep=*/false));
    std::vector<std::string> names;
    names.reserve(objects.size());
    for (const Object& object : objects) names.push_back(object.path);
    return names;
  }

  absl::StatusOr<std::vector<Object>> Walk(const Path& folder) override {
    return List(folder, /*deep=*/true);
  }

  absl::Status Delete(const Path& address) override {
    const auto remove = [&](const Path& key) {
      const absl::Status status =
          StatusOf(client_.DeleteObject(RequestFor<model::DeleteObjectRequest>(key)), key);
      return absl::IsNotFound(status) ? absl::OkStatus() : status;
    };
    const absl::StatusOr<std::vector<Object>> below = Walk(address);
    if (below.ok()) {
      RETURN_IF_ERROR(
          InParallel(*below, [&](const Object& each) { return remove(address / each.path); }));
    } else if (!absl::IsNotFound(below.status())) {
      return below.status();
    }
    return remove(address);
  }

  // One page is enough, since it is called again and again.
  absl::Status AbortUploads(const Path& folder, absl::Time before) override {
    const auto listing = RequestFor<model::ListMultipartUploadsRequest>(folder);
    const auto outcome = client_.ListMultipartUploads(listing);
    RETURN_IF_ERROR(StatusOf(outcome, folder));
    for (const model::MultipartUpload& upload : outcome.GetResult().GetUploads()) {
      if (absl::FromUnixMillis(upload.GetInitiated().Millis()) >= before) continue;
      Abort(absl::StrCat(kS3Scheme, listing.GetBucket(), "/", upload.GetKey()),
            upload.GetUploadId());
    }
    return absl::OkStatus();
  }

 private:
  void Abort(const Path& address, const std::string& upload) {
    client_.AbortMultipartUpload(
        RequestFor<model::AbortMultipartUploadRequest>(address).WithUploadId(upload));
  }

  absl::Status PutInParts(const Path& address, int64_t bytes, const Source& source) {
    const auto created =
        client_.CreateMultipartUpload(RequestFor<model::CreateMultipartUploadRequest>(address));
    RETURN_IF_ERROR(StatusOf(created, address));
    const std::string& upload = created.GetResult().GetUploadId();
    absl::Cleanup abort = [&] { Abort(address, upload); };
    const int64_t part_bytes = std::max(kPartBytes, CeilDiv(bytes, kMostParts));
    Aws::Vector<model::CompletedPart> parts(CeilDiv(bytes, part_bytes));
    const auto put = [&](int64_t index, Part& part) {
      auto request = RequestFor<model::UploadPartRequest>(address);
      request.WithUploadId(upload).SetPartNumber(static_cast<int>(index + 1));
      const auto outcome = part.Send(request, [&] { return client_.UploadPart(request); });
      parts[index].WithPartNumber(request.GetPartNumber()).SetETag(outcome.GetResult().GetETag());
      return StatusOf(outcome, address);
    };
    RETURN_IF_ERROR(
        InParts(bytes, part_bytes, [&](Part& part) { return source(part.data()); }, put, Nothing));
    auto request = RequestFor<model::CompleteMultipartUploadRequest>(address);
    request.WithUploadId(upload).SetMultipartUpload(
        model::CompletedMultipartUpload().WithParts(std::move(parts)));
    RETURN_IF_ERROR(StatusOf(client_.CompleteMultipartUpload(request), address));
    std::move(abort).Cancel();
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Object>> List(const Path& folder, bool deep) {
    auto request = RequestFor<model::ListObjectsV2Request>(folder);
    if (!deep) request.SetDelimiter("/");
    const size_t start = request.GetPrefix().size();
    std::vector<Object> objects;
    do {
      const auto outcome = client_.ListObjectsV2(request);
      RETURN_IF_ERROR(StatusOf(outcome, folder));
      for (const model::Object& each : outcome.GetResult().GetContents()) {
        if (each.GetKey().ends_with('/')) continue;  // How consoles make an empty folder.
        objects.emplace_back(each.GetKey().substr(start), each.GetSize(),
                             absl::FromUnixMillis(each.GetLastModified().Millis()));
      }
      for (const model::CommonPrefix& each : outcome.GetResult().GetCommonPrefixes()) {
        const std::string& key = each.GetPrefix();
        objects.emplace_back(key.substr(start, key.size() - start - 1), 0, absl::UnixEpoch());
      }
      request.SetContinuationToken(outcome.GetResult().GetNextContinuationToken());
    } while (!request.GetContinuationToken().empty());
    if (objects.empty()) return absl::NotFoundError(folder.native() + ": No such folder");
    return objects;
  }

  Aws::S3::S3Client client_;
};

}  // namespace

std::string S3Endpoint() {
  for (const char* name : {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return "";
}

bool HasS3Credentials() {
  StartSdk();
  return !Aws::Auth::DefaultAWSCredentialsProviderChain().GetAWSCredentials().IsEmpty();
}

std::unique_ptr<ObjectStore> OpenS3Store(const std::string& endpoint) {
  return std::make_unique<S3Store>(endpoint);
}

ObjectStore& StoreOf(const Path& address) {
  if (!IsS3(address)) return LocalStore();
  static ObjectStore& store = *OpenS3Store(S3Endpoint()).release();
  return store;
}

}  // namespace ballast
