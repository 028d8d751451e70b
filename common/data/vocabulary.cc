#include "common/data/vocabulary.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "common/base/proto_json.h"
#include "common/base/status.h"

namespace ballast {

absl::StatusOr<Vocabulary> Vocabulary::Of(const v1::JobSpec& spec, const v1::Plan& plan,
                                          const Reader& read) {
  constexpr int64_t kMostBytes = 256 << 20;
  Vocabulary vocabulary;
  if (spec.data().tokenizer() == "bytes") {
    for (int byte = 0; byte < 256; ++byte)
      vocabulary.tokens_.emplace_back(1, static_cast<char>(byte));
  }
  if (plan.tokenizer_folder().empty()) return vocabulary;
  const Path file = Path(plan.tokenizer_folder()).parent_path() / "vocabulary";
  const absl::StatusOr<std::string> table = read(file, kMostBytes);
  if (absl::IsNotFound(table.status())) return vocabulary;
  RETURN_IF_ERROR(table.status());
  for (const std::string_view line : absl::StrSplit(*table, '\n')) {
    if (!absl::HexStringToBytes(line, &vocabulary.tokens_.emplace_back())) {
      return Invalid(file.native(), " is damaged.");
    }
  }
  return vocabulary;
}

std::string Vocabulary::Decode(std::span<const int32_t> ids) const {
  std::string text;
  for (const int32_t id : ids) {
    text += id >= 0 && id < std::ssize(tokens_) ? tokens_[id] : absl::StrCat("<", id, ">");
  }
  return AsUtf8(text);
}

bool Vocabulary::IsWithinCharacter(int32_t id) const {
  return id >= 0 && id < std::ssize(tokens_) && (tokens_[id][0] & 0xC0) == 0x80;
}

}  // namespace ballast
