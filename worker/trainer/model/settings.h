#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "common/base/status.h"

namespace ballast {

// Typed access to a JSON object from a model folder. A wrong value yields a
// harmless one and records an error that names the key, so that callers read
// straight through and check status() once. Null counts as absent.
class Settings {
 public:
  static absl::StatusOr<Settings> Parse(const std::string& text);
  // The object under `key`, empty if absent. It shares this one's status.
  Settings Child(const std::string& key) const;

  bool Has(const std::string& key) const { return !Raw(key).is_null(); }
  bool IsExplicitNull(const std::string& key) const { return values_.contains(key) && !Has(key); }
  // Whether it is anything but null, false or empty.
  bool IsOn(const std::string& key) const;
  const nlohmann::json& Raw(const std::string& key) const;

  // With no fallback the key is required.
  int64_t Integer(const std::string& key, int64_t least, int64_t most,
                  std::optional<int64_t> fallback = std::nullopt) const;
  double Positive(const std::string& key, std::optional<double> fallback = std::nullopt) const;
  // At least 0 and below 1.
  double Share(const std::string& key, double fallback) const;
  bool Flag(const std::string& key, bool fallback) const;
  std::string Text(const std::string& key, const std::string& fallback) const;
  std::vector<std::string> Texts(const std::string& key) const;

  // Records "`key` is VALUE; `why`".
  void Refuse(const std::string& key, std::string_view why) const;
  const absl::Status& status() const { return *status_; }

 private:
  nlohmann::json values_ = nlohmann::json::object();
  std::string prefix_;
  std::shared_ptr<absl::Status> status_ = std::make_shared<absl::Status>();
};

}  // namespace ballast
