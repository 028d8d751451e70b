#pragma once

#include <memory>

#include "common/storage/object_store.h"

namespace ballast {

// $AWS_ENDPOINT_URL_S3, else $AWS_ENDPOINT_URL. Empty for Amazon's own.
std::string S3Endpoint();
// Whether the SDK finds any, in its usual places.
bool HasS3Credentials();
// Its errors hold none of what the endpoint sends but their names, since that may quote a key.
std::unique_ptr<ObjectStore> OpenS3Store(const std::string& endpoint);

// This process's own way to an address: its disks, or S3Endpoint.
ObjectStore& StoreOf(const Path& address);

}  // namespace ballast
