// What the web page reads and changes. It is the page's own, and may change; programs use gRPC.
#pragma once

#include <map>
#include <string>

#include "server/api/coordinator_service.h"
#include "server/core/core.h"

namespace ballast {

struct Answer {
  std::string body;
  const char* type = "application/json";
};

// `path` is what follows /api/.
absl::StatusOr<Answer> AnswerApi(Core& core, std::string_view path,
                                 const std::multimap<std::string, std::string>& query);
// `body` is the gRPC call's request, as JSON. `caller` has the right to submit.
absl::StatusOr<Answer> AnswerChange(CoordinatorService& coordinator, const v1::Token& caller,
                                    std::string_view path, std::string_view body);

}  // namespace ballast
