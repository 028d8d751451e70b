// What the web page reads. It is the page's own, and may change; programs use gRPC.
#pragma once

#include <map>
#include <string>

#include "server/core/core.h"

namespace ballast {

struct Answer {
  std::string body;
  const char* type = "application/json";
};

// `path` is what follows /api/.
absl::StatusOr<Answer> AnswerApi(Core& core, std::string_view path,
                                 const std::multimap<std::string, std::string>& query);

}  // namespace ballast
