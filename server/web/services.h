#pragma once

#include "server/api/coordinator_service.h"
#include "server/api/storage_service.h"

namespace ballast {

// What the page shares with gRPC.
struct Services {
  Core& core;
  Tokens& tokens;
  CoordinatorService& coordinator;
  StorageService& storage;
};

}  // namespace ballast
