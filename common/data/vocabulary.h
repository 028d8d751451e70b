// Turns tokens back into text with no tokenizer, by the table that ballast-prepare writes.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ballast/v1/plan.pb.h"
#include "common/base/files.h"

namespace ballast {

class Vocabulary {
 public:
  using Reader = std::function<absl::StatusOr<std::string>(const Path&, int64_t limit)>;

  // It is empty if the job used no tokenizer.
  static absl::StatusOr<Vocabulary> Of(const v1::JobSpec& spec, const v1::Plan& plan,
                                       const Reader& read);

  // As UTF-8. A token that it lacks is written as its id, in angle brackets.
  std::string Decode(std::span<const int32_t> ids) const;
  // Whether the token begins with the later bytes of a character.
  bool IsWithinCharacter(int32_t id) const;

 private:
  std::vector<std::string> tokens_;
};

}  // namespace ballast
