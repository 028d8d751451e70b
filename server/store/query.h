// How the files that make up Store bind and read values.
#pragma once

#include "common/base/units.h"
#include "server/store/store.h"

namespace ballast {

template <typename Value>
void Bind(SQLite::Statement& query, int index, const Value& value) {
  if constexpr (std::is_same_v<Value, google::protobuf::Timestamp>) {
    query.bind(index, absl::ToUnixMicros(FromProto(value)));
  } else if constexpr (std::is_base_of_v<google::protobuf::Message, Value>) {
    const std::string bytes = value.SerializeAsString();
    query.bind(index, bytes.data(), static_cast<int>(bytes.size()));
  } else if constexpr (requires { value.has_value(); }) {
    value ? Bind(query, index, *value) : query.bind(index);
  } else {
    query.bind(index, value);
  }
}

template <typename Value>
std::optional<Value> NullUnless(bool present, const Value& value) {
  return present ? std::optional(value) : std::nullopt;
}

template <typename Message>
Message Parse(const SQLite::Column& blob) {
  Message message;
  if (!message.ParseFromString(blob.getString())) throw SQLite::Exception("a record is corrupt");
  return message;
}

// The first column of each row.
template <typename Message>
std::vector<Message> ParseAll(SQLite::Statement& query) {
  std::vector<Message> all;
  while (query.executeStep()) all.push_back(Parse<Message>(query.getColumn(0)));
  return all;
}

inline std::vector<std::string> TextsFrom(SQLite::Statement& query) {
  std::vector<std::string> all;
  while (query.executeStep()) all.push_back(query.getColumn(0).getString());
  return all;
}

// The first column of the last row, or 0.
inline int64_t NumberFrom(SQLite::Statement& query) {
  int64_t number = 0;
  while (query.executeStep()) number = query.getColumn(0).getInt64();
  return number;
}

template <typename Value>
std::optional<Value> FirstOf(std::vector<Value> all) {
  return all.empty() ? std::nullopt : std::optional(std::move(all.front()));
}

inline google::protobuf::Timestamp TimeIn(const SQLite::Column& column) {
  return ToProto(absl::FromUnixMicros(column.getInt64()));
}

template <typename... Values>
SQLite::Statement& Store::Query(const std::string& sql, const Values&... values) {
  SQLite::Statement& query = statements_.try_emplace(sql, *db_, sql).first->second;
  query.tryReset();  // It would repeat the last run's error.
  if constexpr (sizeof...(values) > 0) {
    int index = 0;
    (Bind(query, ++index, values), ...);
  }
  return query;
}

}  // namespace ballast
